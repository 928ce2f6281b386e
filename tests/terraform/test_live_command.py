"""`python -m tests.live`, on the fakes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.terraform.cloud import Cloud

pytestmark = pytest.mark.long

SOME = "cancelling_a_finished or not_expanded or create_only_write_to"


def live(folder, env, selection):
    command = [sys.executable, "-m", "tests.live", folder, "-k", selection]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True)


def test_it_tests_a_copy_of_the_job_and_leaves_nothing_behind(folder):
    with Cloud(folder) as cloud:
        done = live(folder, cloud.gcs.env | cloud.cloud_run.env, SOME)
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith("tests/live on the fakes: 3 passed\n")
        assert [each.job.short_name[:14] for each in cloud.cloud_run.executions] == ["batchmap-test-"] * 2
        assert all(each.deleted for each in cloud.cloud_run.executions)
        assert cloud.gcs.names("gs://scratch/") == []


def test_a_bucket_alone_is_tested_at_its_endpoint(gcs):
    gcs.create_bucket("mine")
    done = live("gs://mine", gcs.env, "create_only_write_to or a_backlog")
    assert done.stdout.startswith(
        "tests/live on another endpoint, with fakes of Cloud Run and Pub/Sub: 2 passed"
    )
    assert "pulls: 775 in" in done.stdout and gcs.count("upload")


def test_the_summary_of_a_failure_names_nothing_of_the_project(folder):
    with Cloud(folder) as cloud:
        cloud.gcs.fail("upload", status=403, times=None)
        done = live(folder, cloud.gcs.env | cloud.cloud_run.env, "create_only_write_to")
        assert cloud.cloud_run.count("delete_job") == 1
    assert done.returncode == 1
    assert "test_a_create_only_write_to_a_taken_name_is_a_412: failed in call (Denied)" in done.stdout
    assert "scratch" in done.stderr
    assert [name for name in cloud.names.values() if str(name) in done.stdout] == []
