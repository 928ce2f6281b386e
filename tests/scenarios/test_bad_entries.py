"""One bad entry harms only itself, and what is no finished file is no item."""

import json
import os
from pathlib import Path

import pytest

from batchmap import Files, Local, Pipeline
from tests.support.unprivileged import run_python

pytestmark = pytest.mark.long

RUN = """
import json, sys
from batchmap import Files, Local, Pipeline
folder, exclude, staging, ledger = sys.argv[1:]
source = Files(folder, exclude=json.loads(exclude))
report = Pipeline("clips", source=source, runner=Local(["true"], staging=staging), ledger=ledger).run()
print(json.dumps([report.ok, report.done, str(report)]))
"""


def copying(world, source):
    """A pipeline whose job appends each file's content to the world's record."""
    command = ["sh", "-c", 'cat "$0" >> "$1"', "{path}", world.record]
    return Pipeline(
        "clips", source=source, runner=Local(command, staging=world.staging), ledger=world.ledger_url
    )


def test_an_unreadable_folder_is_named_and_the_rest_runs(world):
    def run(*exclude):
        return json.loads(run_python(RUN, world.folder, json.dumps(exclude), world.staging, world.ledger_url))

    world.add(3)
    (world.folder / "lost+found").mkdir(mode=0)
    ok, done, text = run()
    assert (ok, done) == (False, 3)
    assert f"{world.folder}/lost+found" in text
    assert "exclude=" in text
    assert run("lost+found")[:2] == [True, 0]


def test_a_path_too_long_for_the_system_is_named_and_the_rest_runs(world):
    world.add(2)
    folder = os.open(world.folder, os.O_RDONLY)
    for _ in range(25):
        os.mkdir("x" * 200, dir_fd=folder)
        above, folder = folder, os.open("x" * 200, os.O_RDONLY, dir_fd=folder)
        os.close(above)
    os.close(folder)
    report = world.pipeline().run()
    assert (report.ok, report.done) == (False, 2)
    assert "xxxxx" in str(report)
    assert "exclude=" in str(report)


def test_an_empty_folder_is_green_when_the_grant_covers_only_that_folder(world, aws):
    aws.put("s3://shared/theirs/a.mp4")
    aws.deny_listing_outside("s3://shared/ours/")
    assert copying(world, Files("s3://shared/ours/*.mp4")).run().ok


def test_folders_that_link_to_each_other_give_each_file_once(world):
    keys = [world.add(name=f"{number}/a.mp4")[0] for number in range(4)]
    for one in range(4):
        for other in range(4):
            (world.folder / f"{one}/to-{other}").symlink_to(f"../{other}")
    report = world.pipeline().run()
    assert (report.ok, report.new) == (True, 4)
    (world.folder / "0-latest").symlink_to("3")
    assert world.pipeline().run().new == 0
    assert world.handled() == dict.fromkeys(keys, 1)


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_markers_and_scraps_are_never_items(world, request, scheme):
    fake = request.getfixturevalue({"gs": "gcs", "s3": "aws"}[scheme])
    fake.put(f"{scheme}://uploads/day/a.mp4", "video")
    fake.put(f"{scheme}://uploads/day_$folder$", "marker")
    fake.put(
        f"{scheme}://uploads/gcloud/tmp/parallel_composite_uploads/see_gcloud_storage_cp_help/1_0", "part"
    )
    report = copying(world, Files(f"{scheme}://uploads")).run()
    assert (report.ok, report.new, world.record.read_text()) == (True, 1, "video")


def test_an_object_in_a_zonal_bucket_waits_until_it_is_finalized(world, gcs):
    pipeline = copying(world, Files("gs://zonal"))
    gcs.append("gs://zonal/a.log", "first half, ")
    report = pipeline.run()
    assert (report.ok, report.done) == (True, 0)
    gcs.append("gs://zonal/a.log", "second half")
    gcs.finalize("gs://zonal/a.log")
    assert pipeline.run().done == 1
    assert world.record.read_text() == "first half, second half"


@pytest.mark.parametrize("exclude", ["", ["", " "], None], ids=repr)
def test_a_blank_exclusion_excludes_nothing(world, exclude):
    world.add(2)
    assert world.pipeline(source=Files(world.folder, exclude=exclude)).run().done == 2


def test_a_path_can_be_excluded(world):
    kept = world.add()
    world.add(name="[old]/a.mp4")
    world.add(name="tmp/a.mp4")
    world.pipeline(source=Files(world.folder, exclude=[world.folder / "[old]", Path("tmp")])).run()
    assert list(world.handled()) == kept
