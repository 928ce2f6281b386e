"""The release that an attempt gets from its job's image."""

import hashlib
import sqlite3
import time
from contextlib import closing

import pytest

from batchmap import Ledger
from batchmap.core.driver import drive
from batchmap.errors import ConfigError
from batchmap.model import Run
from batchmap.selection import Selection
from tests.runners.harnesses import JOB
from tests.support.world import wait_until


def releases(harness):
    with Ledger(harness.ledger_url) as ledger:
        return {item.key.rpartition("/")[2]: item.release for item in ledger.export("clips")}


@pytest.mark.parametrize(("kind", "image"), [("cloud_run", "/work@sha256:"), ("cloud_batch", "work:1")])
def test_the_image_is_recorded_however_the_launch_is_found(request, kind, image):
    harness = request.getfixturevalue(f"on_{kind}")
    harness.add("by its owner")
    (driver,) = harness.start(harness.pipeline())
    with closing(sqlite3.connect(harness.ledger_url.removeprefix("sqlite:///"))) as database, database:
        database.execute('UPDATE batchmap_executions SET handle = NULL, "release" = NULL')
    wait_until(harness.handled)
    drive([driver])
    harness.add("by a search")
    harness.service.fail(harness.launch_operation, drop=True, after=True)
    assert harness.pipeline().run().ok
    harness.add("launched")
    assert harness.pipeline().run().ok
    (release,) = set(releases(harness).values())
    assert image in release


def test_a_new_image_is_a_new_release_and_a_given_one_beats_it(on_cloud_run):
    for name, release in {"old": None, "new": None, "named": "v3"}.items():
        on_cloud_run.service.add_job("work", JOB, max_retries=0, sidecars=["proxy"])
        on_cloud_run.add(name)
        assert on_cloud_run.pipeline(on_cloud_run.runner(container="main"), release=release).run().ok
    found = releases(on_cloud_run)
    assert found["old"] != found["new"]
    assert "/work" in found["new"]
    assert found["named"] == "v3"


@pytest.mark.parametrize(
    ("release", "problem"),
    [(" ", "empty"), (2, "Give text"), ("v" * 501, "Shorten it to 500"), ("a\0", "not text")],
)
def test_a_bad_release_is_refused_at_once(on_local, release, problem):
    with pytest.raises(ConfigError, match=problem):
        on_local.pipeline(release=release)


def left_running(harness):
    """For the image of the first execution, which the ledger must know."""
    tag = harness.service.executions[0].template.image
    selection = Selection(release=hashlib.sha256(tag.encode()).hexdigest())
    with Ledger(harness.ledger_url) as ledger:
        return ledger.requeue("clips", selection, actor="me", dry_run=True).left_running


def test_a_waiting_task_records_the_image_that_is_still_running(on_cloud_run):
    def sleep(seconds):
        if (polls := on_cloud_run.service.count("get_execution")) == 1:
            wait_until(on_cloud_run.handled)
        elif polls == 3:
            counted.append(left_running(on_cloud_run))
            on_cloud_run.release()
        time.sleep(seconds)

    counted = []
    on_cloud_run.add("slow", "hang")
    on_cloud_run.service.start_delay = 0.5
    steps, run = on_cloud_run.pipeline().steps(), Run("first")
    steps.discover(run)
    assert steps.see_through(steps.claim(run), sleep) == []
    assert counted == [1]


def test_a_later_run_records_it_for_a_task_that_is_deferred(on_cloud_run):
    on_cloud_run.add("slow", "hang")
    on_cloud_run.start(pipeline := on_cloud_run.pipeline())
    wait_until(on_cloud_run.handled)
    pipeline.discover()
    assert left_running(on_cloud_run) == 1


def test_a_job_whose_image_is_not_known_yet_may_be_of_any_release(on_cloud_run):
    on_cloud_run.add("earlier")
    assert on_cloud_run.pipeline().run().ok
    on_cloud_run.add("slow", "hang")
    on_cloud_run.start(on_cloud_run.pipeline())
    assert left_running(on_cloud_run) == 1
