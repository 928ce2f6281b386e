"""dags/start_on_upload.py on a whole deployment. `python -m benchmarks wake` times it."""

import re
from collections import Counter

import pytest

from benchmarks.uploads import NAME, SUBSCRIPTION, WAKER, deployed

pytestmark = [pytest.mark.service, pytest.mark.slow, pytest.mark.timeout(1200)]

BURST, FILES_PER_JOB, JOBS = 1000, 100, 4


@pytest.fixture(scope="module")
def uploads(tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("home"), time_scale=0.1) as made:
        made.airflow.set_variable("FILES_PER_JOB", FILES_PER_JOB)
        made.airflow.set_variable("MAX_JOBS_LIMIT", JOBS)
        yield made


def test_an_upload_starts_one_run_also_beside_a_long_job(uploads):
    runs, done = len(uploads.woken_runs()), uploads.done()
    uploads.seconds_to_launch("slow.mp4")
    uploads.seconds_to_launch("quick.mp4")
    uploads.until(lambda: uploads.done() == done + 1)
    uploads.release()
    uploads.wait_until_idle()
    assert [run["state"] for run in uploads.woken_runs()[runs:]] == ["success"] * 2
    assert uploads.done() == done + 2


def test_a_burst_stays_inside_the_caps_with_few_runs(uploads):
    runs, done, jobs = len(uploads.woken_runs()), uploads.done(), len(uploads.cloud_run.executions)
    for number in range(BURST):
        uploads.upload(f"burst/{number}.mp4")
    uploads.until(lambda: uploads.done() == done + BURST)
    uploads.wait_until_idle()
    worked = [re.findall(r"worked (\S+)", each.output) for each in uploads.cloud_run.executions[jobs:]]
    states = [run["state"] for run in uploads.woken_runs()[runs:]]
    print(f"{len(states)} runs, {len(worked)} jobs, at most {uploads.cloud_run.peak_live} at once")
    assert Counter(Counter(key for keys in worked for key in keys).values()) == {1: BURST}
    assert max(map(len, worked)) <= FILES_PER_JOB
    assert uploads.cloud_run.peak_live <= JOBS
    assert set(states) == {"success"}
    # The caps need three. A run may also find only some slots free.
    assert len(states) <= 7
    assert uploads.pubsub.unacknowledged(SUBSCRIPTION) == []


def test_an_idle_pipeline_holds_no_worker_and_starts_no_run(uploads):
    uploads.wait_until_idle()
    runs, pulls = uploads.woken_runs(), uploads.pubsub.count("pull")
    uploads.upload("notes.txt")
    states = set()
    uploads.until(lambda: states.update(uploads.waker_states()) or uploads.pubsub.count("pull") > pulls + 4)
    assert states == {"deferred"}
    assert uploads.woken_runs() == runs
    assert len(uploads.airflow.runs(WAKER)) == 1


def test_a_paused_dag_gets_one_queued_run_that_takes_every_upload(uploads):
    runs, done = len(uploads.woken_runs()), uploads.done()
    uploads.airflow.request("PATCH", f"/dags/{NAME}", json={"is_paused": True})
    uploads.upload("paused/1.mp4")
    uploads.until(lambda: uploads.woken_runs()[runs:] and uploads.waker_states() == ["deferred"])
    uploads.upload("paused/2.mp4")
    uploads.airflow.start("triggerer")
    uploads.airflow.unpause(NAME)
    uploads.until(lambda: uploads.done() == done + 2)
    uploads.wait_until_idle()
    assert [run["state"] for run in uploads.woken_runs()[runs:]] == ["success"]
