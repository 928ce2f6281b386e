"""A rate limit fails no good file, and a handler's verdicts are no sign of a broken job."""

import sys
import threading
from collections import Counter
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from batchmap import InTask
from batchmap.cli.run_loop import RunLoop
from batchmap.ledger.queries.outlook import outlook_of
from batchmap.model import Run
from batchmap.worker import Reject, RetryLater, Skip
from tests.scenarios import vendor_job
from tests.scenarios.jobs import attempts, rows, status
from tests.support.ageing import age

pytestmark = pytest.mark.long


class Vendor(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.asked[self.path] += 1
        server.allowed -= 1
        self.send_response(200 if server.allowed >= 0 else 429)
        self.send_header("Retry-After", "600")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def vendor(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Vendor) as server:
        server.allowed, server.asked, server.url = 4, Counter(), f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("VENDOR", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def container(world, vendor, max_retries=0, **env):
    command = [sys.executable, vendor_job.__file__]
    world.cloud_run.add_job("work", command, env={"VENDOR": vendor.url} | env, max_retries=max_retries)
    return world.runner()


def wait(world, **span):
    age(world.ledger_url, timedelta(**span))


def findings(world):
    return [each.code for each in status(world).health]


@pytest.mark.parametrize(
    "runner",
    [
        pytest.param(lambda *_: InTask(vendor_job.ask), id="in task"),
        pytest.param(container, id="container", marks=pytest.mark.long),
        pytest.param(lambda *both: container(*both, BATCH="8"), id="groups", marks=pytest.mark.long),
    ],
)
def test_four_calls_a_run_get_all_of_25_files_done(world, vendor, runner):
    world.add(25)
    pipeline = world.pipeline(runner=runner(world, vendor), files_per_job=25)
    for left in (21, 17, 13, 9, 5, 1, 0):
        vendor.allowed = 4
        report = pipeline.run()
        assert (report.ok, report.put_off, report.gone, report.waiting) == (True, left, 0, left)
        assert len(report.batch_sizes) == 1
        assert findings(world) == []
        wait(world, minutes=10)
    assert (world.counts(), attempts(world)) == ({"done": 25}, {0})


def test_nothing_launches_a_file_before_its_time(world, vendor, ledger):
    world.add(6)
    pipeline = world.pipeline(runner=InTask(vendor_job.ask), files_per_job=2, max_jobs_limit=1)
    loop = RunLoop(pipeline, drain=True)
    loop.work()
    assert (loop.ok, world.counts()) == (True, {"done": 4, "pending": 2})
    wait(world, minutes=5)
    assert pipeline.run().claimed == 0
    assert not ledger.read(outlook_of, "clips", (), None).has_ready
    assert set(vendor.asked.values()) == {1}
    wait(world, minutes=5)
    assert ledger.read(outlook_of, "clips", (), None).has_ready


def test_a_tasks_retry_takes_only_the_file_that_failed(world):
    (bad,), (later,), calls = world.add(), world.add(), []

    def handle(item):
        calls.append(item.key)
        raise ValueError("bad") if item.key == bad else RetryLater("1h")

    pipeline = world.pipeline(runner=InTask(handle))
    steps, run = pipeline.steps(), Run("first")
    steps.discover(run)
    batches = steps.claim(run)
    for _ in range(2):
        steps.see_through(batches)
    assert calls == [bad, later, bad]
    assert "1 unfinished, 1 put off" in steps.report(run).headline


@pytest.mark.parametrize(
    ("verdict", "state", "words"),
    [
        (RetryLater("1h"), "pending", "12 put off"),
        (Skip("silent"), "skipped", "12 skipped"),
        (Reject("not a video"), "failed", "12 unfinished"),
    ],
)
@pytest.mark.parametrize("batch", [False, True])
def test_many_in_a_row_are_no_outage(world, verdict, state, words, batch):
    world.add(12)
    report = world.pipeline(runner=InTask(lambda work: verdict, batch=batch), files_per_job=12).run()
    assert (report.ok, words in report.headline) == (state != "failed", True)
    assert world.counts() == {state: 12}
    assert findings(world) == (["failed"] if state == "failed" else [])


def test_a_job_that_breaks_while_files_are_put_off_is_still_noticed(world):
    world.add(12)
    world.pipeline(runner=InTask(lambda item: RetryLater("1m")), files_per_job=12).run()
    wait(world, minutes=1)
    world.pipeline(runner=InTask(lambda items: 1 / 0, batch=True), files_per_job=2, max_jobs_limit=6).run()
    assert "broken" in findings(world)


@pytest.mark.parametrize("max_wait", [None, "20h"])
def test_a_day_of_being_put_off_is_a_finding_and_counts_for_max_wait(world, max_wait):
    (key,) = world.add()
    pipeline = world.pipeline(runner=InTask(lambda item: RetryLater("1h")), max_wait=max_wait)
    for _ in range(2):
        assert pipeline.run().ok
        assert findings(world) == []
        wait(world, hours=13)
    report = pipeline.run()
    assert (report.put_off, report.ok, key in str(report)) == (1, not max_wait, True)
    assert findings(world) == (["overdue", "put-off"] if max_wait else ["put-off"])
    wait(world, hours=1)
    assert world.pipeline(runner=InTask(lambda item: None), max_wait=max_wait).run().ok
    assert findings(world) == []


def test_a_container_with_a_wrong_batch_does_no_file(world, vendor):
    world.add(2)
    report = world.pipeline(runner=container(world, vendor, BATCH="0")).run()
    assert (report.ok, "batch= is '0'" in str(report), attempts(world)) == (False, True, {0})


DAG = """
import os
from airflow.providers.common.compat.sdk import DAG
from batchmap import Files, InTask, Pipeline, tasks
from batchmap.worker import RetryLater, Skip

def load(items):
    return [{"later": RetryLater("1h"), "skip": Skip("silent")}.get(item.path.read_text()) for item in items]

with DAG("verdicts", schedule=None):
    tasks.process(Pipeline("clips", source=Files(os.environ["FOLDER"]), runner=InTask(load, batch=2)))
"""


def test_a_dags_run_stays_green(world, airflow):
    for script in ("later", "skip", "ok"):
        world.add(script=script)
    (dag := world.root / "dag.py").write_text(DAG)
    assert airflow.run(dag, env={"FOLDER": str(world.folder), "BATCHMAP_LEDGER": world.ledger_url}).ok
    assert (world.counts(), attempts(world)) == ({"pending": 1, "skipped": 1, "done": 1}, {0})


def test_new_files_do_not_use_up_the_calls_of_those_that_were_put_off(world, vendor):
    put_off = world.add(8)[4:]
    pipeline = world.pipeline(runner=InTask(vendor_job.ask), files_per_job=8)
    pipeline.run()
    wait(world, minutes=10)
    world.add(4)
    vendor.allowed = 4
    pipeline.run()
    assert {rows(world)[key].state for key in put_off} == {"done"}


def test_an_outages_probe_leaves_a_file_that_is_put_off(world):
    world.add()
    world.pipeline(runner=InTask(lambda item: RetryLater("1h"))).run()
    others, calls = world.add(10), []
    world.pipeline(runner=InTask(lambda item: 1 / 0), files_per_job=10).run()
    assert "broken" in findings(world)
    world.pipeline(runner=InTask(lambda item: calls.append(item.key)), files_per_job=10).run()
    assert calls == others


def test_clearing_an_old_task_leaves_a_file_that_a_later_run_put_off(world):
    world.add()
    answers = [Skip(), RetryLater("1h"), ValueError("bad")]
    pipeline = world.pipeline(runner=InTask(lambda item: answers.pop()))
    steps, run = pipeline.steps(), Run("first")
    steps.discover(run)
    steps.see_through(batches := steps.claim(run))
    assert pipeline.run().put_off == 1
    steps.see_through(batches)
    assert (world.counts(), steps.report(run).put_off) == ({"pending": 1}, 1)
