"""What a run does with a project's quota, a job's own settings and each kind of staging bucket."""

import pytest

from batchmap.errors import ConfigError, Throttled
from batchmap.host import Host
from batchmap.model import Item
from batchmap.runners.invocation import Launch

LAUNCH = Launch("token", "manifest.json", [Item("a.mp4", "1", 1)])


def test_launches_keep_to_the_rate_that_is_set(world):
    world.add(3)
    world.launch(world.pipeline(runner=world.runner(launches_per_minute=" 2 "), files_per_job=1))
    assert world.cloud_run.count("run") == 2


@pytest.mark.parametrize("rate", [0, -1, "fast", None, 1.5, True])
def test_a_rate_that_would_launch_nothing_is_refused(world, rate):
    with pytest.raises(ConfigError, match=r"launches_per_minute= is .* whole number from 1"):
        world.runner(launches_per_minute=rate)


def test_a_launch_over_quota_names_the_rate(world):
    world.cloud_run.runs_per_minute = 0
    with pytest.raises(Throttled, match="launches_per_minute="):
        world.runner().on(Host()).launch(LAUNCH)


@pytest.mark.parametrize(
    ("job", "runner", "words"),
    [
        ({}, {"region": "us-centrl1"}, "misspelt region="),
        ({"task_count": 4, "parallelism": 4}, {}, "parallelism"),
        ({"gpu": True}, {"timeout": "2h"}, "at most 3600 seconds"),
    ],
)
def test_a_refused_launch_says_why(world, job, runner, words):
    world.deploy(**job)
    with pytest.raises(ConfigError, match=words):
        world.runner(**runner).on(Host()).launch(LAUNCH)


def test_a_secret_attached_to_the_job_is_masked_whatever_its_variable_is_called(world):
    command = ["batchmap", "exec", "--", "sh", "-c", 'echo "bad $STRIPE in $MODE" >&2; exit 1']
    world.deploy(command=command, secrets={"STRIPE": "hunter2", "OTHER": "swordfish"})
    world.add()
    report = world.pipeline(runner=world.runner(env={"MODE": "sandbox"})).run()
    assert report.failures[0].error.endswith("bad *** in sandbox")


@pytest.mark.parametrize(
    ("content", "said", "stored"),
    [
        ("hunter2\n", "bad hunter2", "bad ***"),
        ('{"user": "robot", "password": "hunter2"}', "robot has hunter2", "robot has ***"),
        ('DB_USER=robot\r\nexport DB_PASSWORD="hunter2"\r\n', "robot has hunter2", "robot has ***"),
    ],
)
def test_a_secret_mounted_as_a_file_is_masked(world, tmp_path, content, said, stored):
    command = ["batchmap", "exec", "--", "sh", "-c", f"echo {said} >&2; exit 1"]
    world.deploy(command=command, secrets={str(tmp_path / "db, eu"): content})
    world.add()
    assert world.pipeline().run().failures[0].error.endswith(stored)


def test_a_launch_waits_until_the_jobs_secrets_are_known(world):
    world.cloud_run.fail("get_job", status=503)
    runner = world.runner().on(Host())
    with pytest.raises(Throttled, match="Cannot read the Cloud Run job"):
        runner.launch(LAUNCH)
    assert world.cloud_run.count("run") == 0


def test_a_role_that_may_not_read_the_job_still_launches(world):
    world.cloud_run.deny("run.jobs.get")
    world.add()
    assert world.pipeline().run().ok


@pytest.mark.parametrize("hierarchical", [True, False])
def test_a_launch_leaves_no_folder_in_staging(world, gcs, hierarchical):
    gcs.create_bucket("work", hierarchical=hierarchical)
    world.cloud_run.container_env |= gcs.env
    world.add()
    world.pipeline(runner=world.runner(staging="gs://work/batchmap")).run()
    assert (world.counts(), gcs.names("gs://work/"), gcs.count("delete_folder")) == ({"done": 1}, [], 1)
    assert gcs.folders("work") == ["batchmap/"] * hierarchical


def test_zonal_staging_launches_nothing_and_says_why(world, gcs):
    gcs.create_bucket("work", zonal=True)
    world.add()
    report = world.pipeline(runner=world.runner(staging="gs://work/batchmap")).run()
    assert "gs://work is a zonal bucket" in str(report)
    assert (world.counts(), world.cloud_run.count("run")) == ({"pending": 1}, 0)
