"""A small PostgreSQL: how many connections a task takes, and what it does when none is free."""

import multiprocessing
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import pairwise

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.pool import NullPool

from batchmap import Files, InTask, Ledger, Pipeline, Unavailable
from batchmap.core.driver import drive
from batchmap.model import Run
from tests.support.books import Books, numbered
from tests.support.round_trips import counted
from tests.support.world import wait_until

pytestmark = pytest.mark.service
DRIVERS = [name for name in ("psycopg2", "psycopg", "pg8000") if find_spec(name)]


class Account:
    """A database, and a user of it who may have only so many connections."""

    def __init__(self, postgres, driver="psycopg2"):
        address, self.user = postgres.create_database().partition("://")[2], f"user_{secrets.token_hex(4)}"
        self.url = f"postgresql+{driver}://{self.user}:secret@{address.rpartition('@')[2]}"
        self._admin = create_engine(f"postgresql+psycopg2://{address}", poolclass=NullPool, future=True)
        self.ask(f"CREATE USER {self.user} PASSWORD 'secret'; GRANT ALL ON SCHEMA public TO {self.user}")

    def ask(self, statement):
        with self._admin.begin() as conn:
            result = conn.execute(text(statement))
            return result.all() if result.returns_rows else None

    def allow(self, connections):
        self.ask(f"ALTER USER {self.user} CONNECTION LIMIT {connections}")

    def connections(self):
        return self.ask(f"SELECT pid FROM pg_stat_activity WHERE usename = '{self.user}'")


def pipeline_of(account, folder, files, runner, **limits):
    folder.mkdir(exist_ok=True)
    for number in range(files):
        (folder / f"{number}.txt").write_text("tea")
    source = Files(f"{folder}/*.txt")
    return Pipeline(folder.name, source=source, runner=runner, ledger=account.url, start_from="all", **limits)


def claimed(pipeline):
    steps = pipeline.steps()
    steps.discover(Run("first"))
    return [batch.id for batch in steps.claim(Run("first"))]


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_task_does_all_its_work_on_one_connection_and_never_lets_go_of_its_lock(postgres, tmp_path, driver):
    account, seen = Account(postgres, driver), set()

    def look(item):
        locks = "SELECT locktype FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory'"
        assert account.ask(f"{locks} AND usename = '{account.user}'") == [("advisory",)]
        seen.add(account.connections()[-1])

    pipeline = pipeline_of(account, tmp_path, 8, InTask(look, jobs=2), files_per_job=8, max_jobs_limit=1)
    (batch,) = claimed(pipeline)
    wait_until(lambda: not account.connections())
    account.allow(1)
    assert drive([pipeline.steps().driver(batch)])[0].done == 8
    assert len(seen) == 1
    wait_until(lambda: not account.connections())


def test_a_file_costs_one_round_trip(postgres, tmp_path):
    trips = []

    def shout(item):
        trips.append(seen.trips)
        item.out.write_text("TEA")

    runner = InTask(shout, output=f"{tmp_path}/out/{{name}}")
    runner.poll_interval *= 60  # No heartbeat falls into the count.
    pipeline = pipeline_of(Account(postgres), tmp_path / "in", 20, runner, files_per_job=20, max_jobs_limit=1)
    with counted() as seen:
        assert pipeline.run().done == 20
    assert [later - earlier for earlier, later in pairwise(trips)] == [1] * 19


@pytest.mark.long
def test_more_tasks_than_connections_all_finish(postgres, tmp_path):
    account, context = Account(postgres), multiprocessing.get_context("fork")
    tasks, places, working, may_finish = 6, 3, context.Semaphore(0), context.Event()

    def work(item):
        working.release()
        assert may_finish.wait(60)

    pipeline = pipeline_of(account, tmp_path, tasks, InTask(work), files_per_job=1, max_jobs_limit=tasks)
    batches = claimed(pipeline)
    account.allow(places)

    def task(batch):
        os._exit(drive([pipeline.steps().driver(batch)])[0].done != 1)

    processes = [context.Process(target=task, args=[batch], daemon=True) for batch in batches]
    for process in processes:
        process.start()
    try:
        assert all(working.acquire(timeout=30) for _ in range(places))
        # For longer than any other trouble is put up with.
        wait_until(
            lambda: postgres.log_file.read_text().count(f'role "{account.user}"') > 6 * (tasks - places)
        )
    finally:
        may_finish.set()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * tasks


@pytest.mark.long
def test_batches_that_end_together_on_a_full_server_are_all_settled(postgres):
    account, tasks = Account(postgres), 20

    def settle(execution):
        with Ledger(account.url) as ledger:
            return Books(ledger).settle(execution)

    with Ledger(account.url) as ledger:
        (books := Books(ledger)).see(numbered(tasks))
        executions = list(map(books.launch, books.claim(files_per_job=1, max_jobs_limit=tasks)))
    account.allow(0)
    with ThreadPoolExecutor(tasks) as pool:
        settling = [pool.submit(settle, each) for each in executions]
        try:  # For longer than any other trouble is put up with.
            wait_until(
                lambda: (
                    all(each.done() for each in settling)
                    or postgres.log_file.read_text().count(f'role "{account.user}"') > 6 * tasks
                )
            )
        finally:
            account.allow(5)
    assert sum(each.exception() is not None for each in settling) == 0
    with ledger:
        assert books.counts() == {"done": tasks}


@pytest.mark.long
def test_only_a_full_server_is_waited_for_and_only_by_a_run(postgres, caplog):
    full = [Account(postgres, driver) for driver in DRIVERS]

    def fail(url, **options):
        with pytest.raises(Unavailable), Ledger(url, **options) as ledger:
            ledger.counts("clips")

    def count(url):
        with Ledger(url) as ledger:
            return ledger.counts("clips")["done"]

    for account in full:
        account.allow(0)
    with ThreadPoolExecutor(3 * len(full)) as pool:
        waiting = [pool.submit(count, account.url) for account in full]
        try:
            inspecting = pool.submit(fail, full[0].url, create=False)
            pool.submit(fail, full[0].url.replace("secret", "mistyped")).result(30)
            inspecting.result(30)
            wait_until(lambda: all(f"{each.user}@" in caplog.text for each in full))
            assert "has no free connection" in caplog.text
        finally:
            for account in full:
                account.allow(-1)
        assert [each.result() for each in waiting] == [0] * len(full)
