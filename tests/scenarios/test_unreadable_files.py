"""A file that can never be read ends as failed, with the true cause, and holds up no other."""

from pathlib import Path

import pytest

import batchmap
from batchmap import Files, Local, Pipeline
from tests.support.unprivileged import unprivileged

pytestmark = pytest.mark.long

# A container inherits no variables, and must still run the package under test.
EXEC = ["env", f"PYTHONPATH={Path(batchmap.__file__).parents[1]}", "batchmap", "exec", "--"]


def pipeline_on(world, source, command=("cat", "{path}")):
    runner = Local(list(command), staging=world.staging)
    return Pipeline(
        "clips", source=Files(source), runner=runner, ledger=world.ledger_url, retry_delay=0, max_attempts=2
    )


def assert_one_fails_for_good(world, pipeline, cause):
    first = pipeline.run()
    assert not first.ok
    assert cause in str(first)
    assert "permission denied. " not in str(first)
    pipeline.run()
    assert world.counts() == {"done": 1, "failed": 1}
    last = pipeline.run()
    assert (last.ok, last.claimed) == (True, 0)


@pytest.mark.parametrize(
    ("scheme", "spoil", "cause"),
    [
        ("s3", "archive", "archived"),
        ("s3", "encrypt", "customer-supplied"),
        ("gs", "encrypt", "customer-supplied"),
    ],
)
def test_an_object_that_storage_will_never_give(world, request, scheme, spoil, cause):
    fake = request.getfixturevalue({"gs": "gcs", "s3": "aws"}[scheme])
    for name in ("bad", "good"):
        fake.put(f"{scheme}://uploads/{name}", "video")
    getattr(fake, spoil)(f"{scheme}://uploads/bad")
    assert_one_fails_for_good(world, pipeline_on(world, f"{scheme}://uploads"), cause)


def test_an_object_too_large_for_the_jobs_disk(world, gcs):
    gcs.put("gs://uploads/large", bytes(1_000_000))
    gcs.put("gs://uploads/small", "video")
    limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", "env", f"STORAGE_EMULATOR_HOST={gcs.endpoint}"]
    world.deploy(command=[*limited, *EXEC, "cat", "{path}"])
    pipeline = world.pipeline(source=Files("gs://uploads"), max_attempts=2)
    assert_one_fails_for_good(world, pipeline, "does not fit")


def test_a_local_file_that_its_mode_hides_is_not_done_by_a_forgiving_command(world):
    Path(world.add(2)[0]).chmod(0)
    world.deploy(command=unprivileged(*EXEC, "sh", "-c", 'cat "$0" | wc -c', "{path}"))
    assert_one_fails_for_good(world, world.pipeline(max_attempts=2), "Let the job's user read it")


def test_a_file_that_becomes_a_link_to_itself_does_not_hold_up_the_retry(world):
    keys = world.add(4)
    world.deploy(command=[*EXEC, "false"])
    assert not world.pipeline().run().ok
    Path(keys[0]).unlink()
    Path(keys[0]).symlink_to(keys[0])
    world.deploy()
    for _ in range(3):
        report = world.pipeline().run()
    assert report.ok
    assert world.counts() == {"done": 3, "gone": 1}
