"""When the waker starts a run. Real runs and a real ledger, with Airflow's part played here and a clock that jumps."""

import json
from dataclasses import asdict
from datetime import timedelta
from threading import Event

import pytest

from batchmap import BatchmapError, Files, Ledger, Pipeline, PubSub
from batchmap.clouds.gcp import GoogleAccess
from batchmap.clouds.pubsub import Subscription
from batchmap.core.watch import Peeker, Watch, Watched
from batchmap.model import Outcome, Run
from batchmap.policy.waking import Pacing
from batchmap.selection import Selection
from batchmap.testing import Fault
from tests.support.announced import SUBSCRIPTION, TOPIC, age_events
from tests.support.memory_cloud import Cloud, MemoryRunner, pass_time

pytestmark = pytest.mark.long

# Delays of 30 s, doubling each time, allow so many runs in the first 20 minutes.
FEW = 6


class Surroundings(Cloud):
    def __init__(self):
        super().__init__()
        self.variables = {}

    def variable(self, name):
        return self.variables.get(name)


class Woken:
    def __init__(self, gcs, pubsub, url, files=None, **options):
        self.gcs, self.pubsub, self.url, self.cloud = gcs, pubsub, url, Surroundings()
        pubsub.create_subscription(SUBSCRIPTION, TOPIC)
        gcs.notify("gs://b/", pubsub, TOPIC)
        source = Files("gs://b/**.mp4", **{"events": PubSub(SUBSCRIPTION)} | (files or {}))
        runner = MemoryRunner("gs://b/staging")
        self.pipeline = Pipeline("clips", source=source, runner=runner, ledger=url, **options)
        self.pipeline.woken_runs = 16
        self.now, self.states, self.drivers = 1e9, {}, {}
        self.pacing = Pacing()
        self.defer()

    def defer(self):
        stored = [asdict(Watched.of(self.pipeline, "dag", self.cloud)), asdict(self.pacing)]
        watched, pacing = json.loads(json.dumps(stored))
        self.pacing = Pacing(**pacing)
        self.watch = Watch(Watched(**watched), self.pacing, self.cloud, self.count, lambda: self.now)

    def count(self, dag_id, states, run_id=None):
        return sum(state in states for each, state in self.states.items() if run_id in (None, each))

    def upload(self, *names):
        for name in names:
            self.cloud.files[f"gs://b/{name}"] = self.gcs.put(f"gs://b/{name}", "x")

    def wait(self, seconds=30):
        """The cause of the run that is queued within that time, if any."""
        for _ in range(3):
            if cause := self.watch.poll():
                self.watch.close()
                self.pacing.run_id, self.pacing.cause = self.queue(), cause
                self.defer()
                return cause
            self.now += seconds / 3
            self.pubsub.pass_deadlines()
        return None

    def queue(self):
        self.states[run_id := f"run {len(self.states)}"] = "queued"
        return run_id

    def start(self, launch=True):
        run = Run(list(self.states)[-1], "dag")
        self.states[run.id], steps = "running", self.pipeline.steps(self.cloud)
        steps.discover(run)
        self.drivers[run] = [steps.driver(batch.id) for batch in steps.claim(run)]
        for driver in self.drivers[run] if launch else ():
            driver.move()
        return len(self.drivers[run])

    def finish(self):
        while self.cloud.live:
            self.cloud.live[0].move()
        for run in self.drivers:
            self.pipeline.steps(self.cloud).report(run)
        self.states, self.drivers = dict.fromkeys(self.states, "ended"), {}

    def run(self):
        try:
            return self.start()
        finally:
            self.finish()

    def causes_in_20_minutes(self, run, meanwhile=lambda: None):
        causes, end = [], self.now + 1200
        while self.now < end and len(causes) < 3 * FEW:
            meanwhile()
            if cause := self.wait(180):
                causes.append(cause)
                run()
        return causes


@pytest.fixture
def woken(gcs, pubsub, tmp_path):

    def make(url=f"sqlite:///{tmp_path}/ledger.db", **options):
        return Woken(gcs, pubsub, url, **{"files_per_job": 1, "max_jobs_limit": 2} | options)

    return make


def test_uploads_are_gathered_into_one_run_and_only_that_acknowledges(woken, pubsub, ledger_url):
    dag = woken(ledger_url)
    assert dag.wait() is None
    dag.upload("1.mp4")
    assert dag.wait() == "upload"
    dag.upload("2.mp4")
    assert dag.wait(3600) is None
    dag.states["run 0"] = "running"
    assert dag.wait(3600) is None
    assert (len(pubsub.unacknowledged(SUBSCRIPTION)), pubsub.count("acknowledge")) == (2, 0)
    assert dag.run() == 2
    assert dag.wait(3600) is None


def test_a_long_job_holds_up_an_upload_only_when_no_slot_is_free(woken):
    dag = woken()
    for name in ("1.mp4", "2.mp4"):
        dag.upload(name)
        assert (dag.wait(0), dag.start()) == ("upload", 1)
    dag.upload("3.mp4")
    assert dag.wait(3600) is None
    dag.finish()
    assert (dag.wait(0), dag.start()) == ("upload", 1)


@pytest.mark.parametrize("files", [{}, {"events": None}], ids=["events", "no events"])
def test_a_backlog_is_worked_off_run_after_run(woken, files):
    dag = woken(files=files)
    dag.upload(*(f"{number}.mp4" for number in range(5)))
    dag.queue()
    assert dag.start() == 2
    assert dag.wait(3600) is None
    dag.finish()
    assert [(dag.wait(0), dag.run()) for _ in range(2)] == [("backlog", 2), ("backlog", 1)]
    assert dag.wait(3600) is None


def test_messages_that_announce_no_work_start_no_run_and_hide_none(woken, gcs, pubsub):
    dag, pubsub.replies = woken(), [(1000, 0)]
    dag.upload("notes.txt", f"staging/{'a' * 24}/own.mp4")
    pubsub.publish(TOPIC, {"eventType": "OBJECT_DELETE", "bucketId": "b", "objectId": "old.mp4"})
    pubsub.publish(TOPIC, {"eventType": "OBJECT_FINALIZE", "bucketId": "other", "objectId": "1.mp4"})
    pubsub.publish(TOPIC, data=b"junk")
    assert dag.wait(3600) is None
    dag.upload("1.mp4")
    assert (dag.wait(0), dag.run(), pubsub.unacknowledged(SUBSCRIPTION)) == ("upload", 1, [])
    gcs.put_many([(f"gs://b/{number}.txt", 1) for number in range(1000)])
    assert (dag.wait(0), dag.run(), pubsub.unacknowledged(SUBSCRIPTION)) == ("messages", 0, [])


def test_nothing_starts_while_the_pipeline_is_paused_or_has_no_jobs(woken):
    dag = woken(max_jobs_limit=None)
    dag.upload("1.mp4")
    with Ledger(dag.url) as ledger:
        ledger.pause("clips", actor="me", new=True)
        assert dag.wait(3600) is None
        dag.cloud.variables["MAX_JOBS_LIMIT"] = "0"
        ledger.resume("clips")
    assert dag.wait(3600) is None
    dag.cloud.variables["MAX_JOBS_LIMIT"] = "1"
    assert dag.wait(180) == "upload"


def test_a_paused_dag_gets_no_second_run_from_a_waker_that_has_restarted(woken):
    dag = woken()
    dag.upload("1.mp4")
    assert dag.wait() == "upload"
    dag.pacing = Pacing()
    dag.defer()
    assert dag.wait(3600) is None


def test_a_file_in_back_off_wakes_the_dag_when_it_is_due(woken):
    dag = woken()
    dag.upload("bad.mp4")
    dag.cloud.bad_keys.add("gs://b/bad.mp4")
    assert (dag.wait(), dag.run(), dag.wait(240)) == ("upload", 1, None)
    with Ledger(dag.url) as ledger:
        pass_time(ledger, timedelta(minutes=6))
    assert (dag.wait(), dag.run()) == ("backlog", 1)


def test_a_file_that_waits_for_its_companion_is_woken_by_that(woken):
    dag = woken(files={"ready_when": "{stem}.json"})
    dag.upload("1.mp4")
    assert (dag.wait(), dag.run(), dag.wait(3600)) == ("upload", 0, None)
    dag.upload("1.json")
    assert (dag.wait(0), dag.run()) == ("upload", 1)


def test_a_file_that_was_too_young_wakes_the_dag_when_it_is_old_enough(woken):
    dag = woken(files={"min_age": "30m"})
    dag.upload("1.mp4")
    assert (dag.wait(), dag.run(), dag.wait(1500)) == ("upload", 0, None)
    with Ledger(dag.url) as ledger:
        age_events(ledger, timedelta(minutes=31))
    assert dag.wait(0) == "recheck"


@pytest.mark.parametrize("ailment", ["broken", "denied"])
def test_a_job_that_does_not_work_is_tried_ever_more_rarely_though_uploads_go_on(woken, ailment):
    dag = woken(files_per_job=10)
    dag.cloud.ailments["gs://b/staging"] = ailment
    dag.upload(*(f"{number}.mp4" for number in range(40)))
    dag.wait()
    dag.run()
    causes = dag.causes_in_20_minutes(dag.run, lambda: dag.upload(f"{dag.now}.mp4"))
    assert set(causes) == {"recovery"}
    assert 3 <= len(causes) <= FEW
    dag.cloud.ailments.clear()
    assert dag.wait(1500) == "recovery"
    dag.run()
    dag.upload("new.mp4")
    assert dag.wait(0) in ("upload", "backlog")


def test_tasks_that_fail_before_their_launch_do_not_make_it_spin(woken):
    dag = woken()
    dag.upload("1.mp4")
    causes = dag.causes_in_20_minutes(lambda: (dag.start(launch=False), dag.finish()))
    assert 3 <= len(causes) <= 1 + FEW


def test_a_failing_discovery_is_tried_ever_more_rarely_though_uploads_go_on(woken, gcs):
    def fail():
        with pytest.raises(BatchmapError):
            dag.run()

    dag = woken()
    gcs.deny("b")
    assert 3 <= len(dag.causes_in_20_minutes(fail, lambda: dag.upload(f"{dag.now}.mp4"))) <= FEW


def test_messages_that_nobody_acknowledges_delay_no_new_upload(woken, pubsub):
    dag = woken()
    pubsub.fail("acknowledge", status=403, times=None)
    dag.upload("1.mp4")
    first, *others = dag.causes_in_20_minutes(dag.run)
    assert (first, set(others)) == ("upload", {"messages"})
    assert len(others) <= FEW
    dag.upload("2.mp4")
    assert dag.wait(0) == "upload"


def test_slots_held_by_a_run_that_died_are_freed(woken):
    dag = woken()
    dag.upload("1.mp4", "2.mp4", "3.mp4")
    assert (dag.wait(), dag.start()) == ("upload", 2)
    dag.states["run 0"] = "failed"
    dag.cloud.ended_runs.add("run 0")
    for job in dag.cloud.live:
        job.end(Outcome.CANCELLED)
    assert (dag.wait(), dag.start()) == ("recovery", 2)


def test_without_its_subscription_it_still_works_off_the_backlog(woken, pubsub, caplog):
    dag = woken()
    pubsub.delete_subscription(SUBSCRIPTION)
    dag.upload("1.mp4", "2.mp4", "3.mp4")
    assert dag.wait() is None
    assert "the subscription does not exist" in caplog.text
    dag.queue()
    assert (dag.run(), dag.wait(), dag.run()) == (2, "backlog", 1)


def test_a_slow_pull_is_never_given_up(woken, pubsub):
    dag = woken()
    pubsub.replies, pubsub.time_scale = [(1, 6)], 1
    dag.upload("1.mp4")
    assert (dag.wait(0), pubsub.count("pull")) == ("upload", 1)


def test_a_pull_that_times_out_is_reported_and_repeated(woken, pubsub, caplog):
    dag = woken()
    dag.upload("1.mp4")
    pubsub.fail("pull", status=504)
    assert dag.watch.poll() is None and dag.watch.deaf_since and "timed out" in caplog.text
    assert dag.watch.poll() == "upload" and not dag.watch.deaf_since


def test_what_a_pull_brings_after_the_watch_has_ended_is_given_back(pubsub):
    pubsub.create_subscription(SUBSCRIPTION, TOPIC)
    pubsub.hold, pubsub.replies, pubsub.time_scale, is_back = 60, [(1, 0)], 1, Event()
    pubsub.on_request = lambda name: Fault(before_reply=is_back.set) if name != "pull" else None
    subscription = Subscription(SUBSCRIPTION, GoogleAccess(), None)
    peeker = Peeker(subscription, bool)
    assert peeker.newest_upload(0) is None
    peeker.give_back()
    pubsub.publish(TOPIC)
    assert is_back.wait(30)
    pubsub.hold = 0
    assert len(subscription.pull(30)) == 1


def redoing(woken):
    """Two jobs of a redo are at work, of three slots."""
    dag = woken(max_jobs_limit=3)
    dag.upload(*(f"{number}.mp4" for number in range(6)))
    assert [(dag.wait(), dag.run()) for _ in range(2)] == [("upload", 3), ("backlog", 3)]
    with Ledger(dag.url) as ledger:
        ledger.requeue("clips", Selection(states=("done",)), actor="me", priority="low")
    dag.cloud.proved.clear()
    assert (dag.wait(0), dag.start()) == ("backlog", 2)
    return dag


def test_a_redo_starts_no_run_for_the_slot_that_it_leaves_to_an_upload(woken):
    dag = redoing(woken)
    assert dag.wait(3600) is None
    dag.upload("new.mp4")
    assert (dag.wait(0), dag.start()) == ("upload", 1)
    dag.finish()
    assert (dag.wait(0), dag.start()) == ("backlog", 2)


def test_a_redo_goes_on_when_its_run_has_died(woken):
    dag = redoing(woken)
    dag.states["run 2"] = "failed"
    dag.cloud.ended_runs.add("run 2")
    for job in dag.cloud.live:
        job.end(Outcome.CANCELLED)
    assert (dag.wait(), dag.start()) == ("recovery", 2)
