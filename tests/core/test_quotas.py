"""Staying inside Cloud Run's quotas and a small database's connections."""

import heapq
import random
import threading
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import pytest
from sqlalchemy import create_engine, text

from batchmap import CloudRun, Ledger, Pipeline
from batchmap.core.driver import drive
from batchmap.core.reconciler import POLLS_TO_AN_EXTRA_POLL
from batchmap.ledger.work.launches import EXTRA_POLLS_PER_MINUTE
from batchmap.model import Handle, Run, TaskRef
from deployment import Postgres
from tests.support.memory_cloud import Cloud, MemoryRunner, MemorySource, pass_time
from tests.support.world import wait_until

READ_QUOTA, RUN_QUOTA, LIVE = 3000, 180, 1000


def busiest_minute(times):
    times = sorted(times)
    return max(bisect_left(times, start + 60) - index for index, start in enumerate(times))


class Simulation:
    """Tasks on a clock of their own. Each is a generator of the seconds that it sleeps.

    It has the real delays and constants. The tests below show that the ledger enforces those constants.
    """

    def __init__(self, job_seconds, reads_at_the_end):
        self.runner = CloudRun("work", region="us-central1", staging="gs://work/staging")
        self.job_seconds, self.reads_at_the_end = job_seconds, reads_at_the_end
        self.now, self.peak_live, self.waiting = 0.0, 0, 0
        self.launches, self.reads, self.second_looks = [], [], []
        self.checked_at = {}
        self.triggerer_down = (0, 0)

    def run(self, tasks, until):
        order = count()
        processes = [*map(self.task, range(tasks)), self.slot_waiters()]
        due = [(0.0, next(order), process) for process in processes]
        while due[0][0] < until:
            self.now, _, process = heapq.heappop(due)
            if (delay := next(process, None)) is not None:
                heapq.heappush(due, (self.now + delay, next(order), process))

    def last_minute(self, times):
        return len(times) - bisect_left(times, self.now - 60)

    def task(self, number):
        self.waiting += 1
        while (
            len(self.checked_at) >= LIVE or self.last_minute(self.launches) >= self.runner.launches_per_minute
        ):
            yield self.runner.poll_delay(self.now)
        self.waiting -= 1
        started = self.checked_at[number] = self.now
        self.launches.append(started)
        self.reads.append(started)  # A launch reads the job, for the names of its secrets.
        self.peak_live = max(self.peak_live, len(self.checked_at))
        place = len(self.checked_at) if len(self.checked_at) <= self.runner.few_executions else None
        while self.now < started + self.job_seconds:
            wake = self.now + self.runner.poll_delay(self.now - started, place)
            stop, restart = self.triggerer_down
            if wake >= stop and self.now < restart:  # Every trigger starts afresh at the same moment.
                wake = restart + self.runner.poll_delay(restart - started, place)
            yield wake - self.now
            self.reads.append(self.now)
        self.reads += [self.now] * self.reads_at_the_end
        del self.checked_at[number]

    def slot_waiters(self):
        """At worst, someone is always there to take every second look that is allowed."""
        every = POLLS_TO_AN_EXTRA_POLL * self.runner.poll_interval.total_seconds()
        while True:
            room = EXTRA_POLLS_PER_MINUTE - self.last_minute(self.second_looks)
            for number in [each for each, at in self.checked_at.items() if at + every <= self.now][:room]:
                self.checked_at[number] = self.now
                self.second_looks.append(self.now)
            yield 1


# Settling polls once more, and lists the tasks of a job that failed.
@pytest.mark.parametrize(
    ("job_seconds", "reads_at_the_end", "triggerer_down"),
    [
        pytest.param(7200, 1, (0, 0), id="long jobs"),
        pytest.param(7200, 1, (600, 900), id="long jobs, triggerer down"),
        pytest.param(420, 1, (600, 900), id="fastest turnover, triggerer down"),
        pytest.param(420, 2, (400, 401), id="failing jobs, restart at the peak"),
    ],
)
def test_a_thousand_live_executions_stay_inside_the_quotas(job_seconds, reads_at_the_end, triggerer_down):
    state = random.getstate()
    random.seed(1)
    simulation = Simulation(job_seconds, reads_at_the_end)
    simulation.triggerer_down = triggerer_down
    simulation.run(tasks=3000, until=1200)
    random.setstate(state)
    assert simulation.peak_live == LIVE
    assert simulation.waiting
    assert busiest_minute(simulation.launches) <= RUN_QUOTA
    assert busiest_minute(simulation.reads + simulation.second_looks) <= READ_QUOTA


def test_waiting_for_a_failed_job_costs_one_read(world):
    world.deploy(command=["false"])
    world.add(1)
    pipeline = world.pipeline()
    world.launch(pipeline)
    world.cloud_run.wait_idle()
    world.cloud_run.requests.clear()
    assert pipeline.steps().runner.has_ended(Handle(world.cloud_run.executions[0].name))
    assert [request.operation for request in world.cloud_run.requests] == ["get_execution"]


def crowd(ledger_url, tasks, runner, **limits):
    """A claimed run with one file for each task, on a service in memory."""
    cloud = Cloud()
    cloud.files = {f"{number:04}": "1" for number in range(tasks)}
    limits |= {"files_per_job": 1, "max_jobs_limit": tasks}
    pipeline = Pipeline("clips", source=MemorySource(), runner=runner, ledger=ledger_url, **limits)
    steps = pipeline.steps(cloud)
    steps.discover(Run("first"))
    return cloud, steps, [batch.id for batch in steps.claim(Run("first"))]


def test_launches_beyond_the_pace_wait_for_the_next_minute(ledger_url):
    runner = MemoryRunner()
    runner.launches_per_minute = 3
    cloud, steps, batches = crowd(ledger_url, 5, runner)
    for expected in (3, 5):
        for batch in batches:
            steps.driver(batch).move()
        assert len(cloud.jobs) == expected
        with steps.ledger as ledger:
            pass_time(ledger, timedelta(minutes=1))


@pytest.mark.parametrize(("age", "expected"), [(0, [0.4, 0.8, 10]), (160, [2, 2, 40]), (3600, [10, 10, 60])])
def test_only_a_few_executions_are_watched_closely(ledger_url, age, expected):
    runner = MemoryRunner()
    runner.few_executions = 2
    _, steps, batches = crowd(ledger_url, 3, runner)
    delays = []
    for driver in map(steps.driver, batches):
        wait = driver.move()
        wait.started -= age
        delays.append(driver.watcher(wait).delay())
    assert delays == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(("poll_interval", "expected"), [(None, 0.4), (30, 30)])
def test_a_given_poll_interval_is_the_shortest(world, poll_interval, expected):
    world.deploy(command=["sleep", "60"])
    world.add(1)
    (driver,) = world.launch(world.pipeline(runner=world.runner(poll_interval=poll_interval)))
    wait = driver.move()
    wait.started += 3600  # So that it is young however slow the machine.
    assert driver.watcher(wait).delay() == pytest.approx(expected, rel=0.15)


def test_extra_polls_are_rationed_and_take_turns(ledger_url):
    holders = EXTRA_POLLS_PER_MINUTE + 10
    cloud, steps, batches = crowd(ledger_url, holders + 3, MemoryRunner(), max_running_jobs=holders)
    drivers = [steps.driver(batch) for batch in batches]
    drivers[holders - 1].task = failed = TaskRef("", "first", "run_batch", holders - 1)
    for driver in drivers:
        driver.move()
    assert (len(cloud.jobs), cloud.polls) == (holders, 0)

    with steps.ledger as ledger:
        pass_time(ledger, timedelta(minutes=1))
    for driver in drivers[holders:]:
        driver.move()
    assert cloud.polls == EXTRA_POLLS_PER_MINUTE

    # A new run adds no polls, but it does cancel.
    cloud.failed_tasks.add(failed)
    steps.discover(Run("second"))
    assert cloud.polls == EXTRA_POLLS_PER_MINUTE + 1
    assert cloud.live[-1].cancelled

    # Those that were left out come first in the next minute.
    cloud.live[-1].move()
    with steps.ledger as ledger:
        pass_time(ledger, timedelta(minutes=1))
    drivers[holders].move()
    assert len(cloud.jobs) == holders + 1


@pytest.mark.service
def test_waiting_tasks_hold_no_connection():
    """Sixty tasks wait, for their job or for a slot, on a server that takes eight connections."""
    tasks = 60
    with Postgres(max_connections=8) as postgres:
        url = postgres.create_database()
        cloud, steps, batches = crowd(url, tasks, MemoryRunner(), max_running_jobs=tasks // 2)
        # Only a few work at any moment, as on a worker with few slots.
        slots, all_asleep, wake = threading.Semaphore(4), threading.Barrier(tasks + 1), threading.Event()

        def task(batch):
            def sleep(seconds):
                slots.release()
                if seconds and not wake.is_set():
                    all_asleep.wait(120)
                    wake.wait()
                slots.acquire()
                for job in cloud.live if wake.is_set() else ():
                    with moving:
                        job.move()

            with slots:
                return drive([steps.pipeline.steps(cloud).driver(batch)], sleep)[0]

        moving = threading.Lock()
        with ThreadPoolExecutor(tasks) as pool:
            results = pool.map(task, batches)
            try:
                all_asleep.wait(120)
                assert len(cloud.live) == tasks // 2
                wait_until(lambda: connections(url) == 0)
            finally:
                wake.set()
            assert [tally.done for tally in results] == [1] * tasks
        with Ledger(url) as ledger:
            assert ledger.counts("clips")["done"] == tasks


def connections(url):
    engine = create_engine(url.replace("postgresql://", "postgresql+psycopg2://"))
    try:
        with engine.connect() as conn:
            return conn.scalar(
                text("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'batchmap'")
            )
    finally:
        engine.dispose()
