"""What only a runner that works in its own task has to get right."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from sqlalchemy import create_engine, text

from batchmap import ConfigError, Files, InTask, Ledger, Pipeline, Route
from batchmap.cli import main
from batchmap.core.driver import Wait, drive
from batchmap.doctor import examine
from batchmap.host import Host
from batchmap.model import Outcome
from batchmap.records.checks import Result
from deployment import Postgres
from tests.runners.harnesses import CloudRunHarness, InTaskHarness
from tests.support.world import wait_until


@pytest.fixture
def here(tmp_path, ledger_url):
    with InTaskHarness(tmp_path) as harness:
        harness.ledger_url = ledger_url
        yield harness


@pytest.fixture
def own_server(on_in_task):
    with Postgres() as server:
        on_in_task.ledger_url = server.create_database()
        yield server


def query(harness, statement):
    engine = create_engine(harness.ledger_url.replace("postgresql:", "postgresql+psycopg2:"))
    with engine.begin() as conn:
        rows = conn.execute(text(statement)).all()
    engine.dispose()
    return [tuple(row) for row in rows]


def attempts(harness):
    return [number for (number,) in query(harness, "SELECT attempts FROM batchmap_items ORDER BY key")]


def start_elsewhere(harness, pipeline, monkeypatch):
    """A task whose process the retry cannot see."""
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-machine")
        return harness.start(pipeline)


@pytest.mark.parametrize(("number", "used"), [(signal.SIGKILL, 1), (signal.SIGTERM, 0)])
def test_a_retry_repeats_only_the_file_in_progress_and_only_a_crash_is_blamed_on_it(here, number, used):
    first, second, third = here.add("a"), here.add("b", "hang"), here.add("c")
    (retry,) = here.start(here.pipeline())
    wait_until(lambda: second in here.handled())
    os.kill(here.tasks[0].pid, number)
    here.tasks[0].join()
    assert here.tasks[0].exitcode == -number
    here.release()

    (tally,) = drive([retry])

    assert (tally.done, tally.unfinished) == (3, 0)
    assert here.handled() == {first: 1, second: 2, third: 1}
    assert attempts(here) == [0, used, 0]
    assert query(here, "SELECT name FROM batchmap_staging") == []
    assert not list(Path(here.root).glob("*.lock"))


def test_a_retry_waits_for_a_task_that_is_frozen_for_longer_than_the_grace(here, monkeypatch):
    keys = here.add("a", "hang"), here.add("b")
    runner = here.runner(launch_grace=2)
    (retry,) = start_elsewhere(here, here.pipeline(runner), monkeypatch)
    wait_until(here.handled)
    os.kill(here.tasks[0].pid, signal.SIGSTOP)
    time.sleep(2.2)
    assert isinstance(retry.move(), Wait)
    here.release()
    os.kill(here.tasks[0].pid, signal.SIGCONT)
    here.tasks[0].join()
    assert retry.move().done == 2
    assert here.handled() == dict.fromkeys(keys, 1)


def test_a_forked_child_neither_keeps_its_dead_parent_alive_nor_frees_a_live_one(here):
    here.add("a")
    orphan = Path(here.root, "orphan")

    def fork(item):
        if not orphan.exists():
            context = multiprocessing.get_context("fork")
            with context.Pool(1) as pool:  # It ends its child with SIGTERM.
                pool.apply(int)
            pool = ProcessPoolExecutor(1, context)
            here.storage.write(str(orphan), str(pool.submit(os.getpid).result()).encode())
            time.sleep(60)

    (retry,) = here.start(here.pipeline(here.runner(fork)))
    wait_until(orphan.exists)
    try:
        assert retry.runner.storage.is_locked(retry.progress.token)
        here.tasks[0].kill()
        wait_until(
            lambda: not (here.tasks[0].is_alive() or retry.runner.storage.is_locked(retry.progress.token))
        )
        assert drive([retry])[0].done == 1
    finally:
        os.kill(int(orphan.read_text()), signal.SIGKILL)


@pytest.mark.service
def test_a_task_outlives_a_restart_of_the_database(on_in_task, own_server, monkeypatch):
    here = on_in_task
    keys = here.add("a", "hang"), here.add("b")
    (retry,) = start_elsewhere(here, here.pipeline(), monkeypatch)
    wait_until(here.handled)
    os.kill(here.tasks[0].pid, signal.SIGSTOP)
    own_server.restart()
    storage, token = retry.runner.storage, retry.progress.token
    assert not storage.is_locked(token)
    assert isinstance(retry.move(), Wait)
    os.kill(here.tasks[0].pid, signal.SIGCONT)
    wait_until(lambda: storage.is_locked(token))
    here.release()
    assert drive([retry])[0].done == 2
    assert here.handled() == dict.fromkeys(keys, 1)


@pytest.mark.service
@pytest.mark.parametrize("is_stubborn", [False, True])
def test_a_task_that_is_cut_off_from_the_ledger_stops_by_itself(
    on_in_task, own_server, monkeypatch, is_stubborn
):
    here = on_in_task
    key, stopped = here.add("a", "hang"), Path(here.root, "stopped")

    def work(item):
        try:
            here.handle(item)
        except BaseException:
            stopped.touch()
            time.sleep(60 * is_stubborn)
            raise

    (retry,) = start_elsewhere(here, here.pipeline(here.runner(work, launch_grace=3)), monkeypatch)
    wait_until(here.handled)
    own_server.stop()
    wait_until(stopped.exists)
    if is_stubborn:
        here.tasks[0].join(30)
        assert here.tasks[0].exitcode == -signal.SIGKILL
    own_server.start()
    here.tasks[0].join(30)
    here.release()
    assert drive([retry])[0].done == 1
    assert here.handled() == {key: 2}
    assert attempts(here) == [int(is_stubborn)]


@pytest.mark.parametrize("how", ["returns", "raises"])
def test_a_function_that_swallows_the_interruption_proves_nothing(on_in_task, how):
    def swallow(item):
        try:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)
        except BaseException:
            if how == "raises":
                raise OSError("The connection was closed.") from None

    here, received = on_in_task, []
    here.add("a")
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        report = here.pipeline(here.runner(swallow), max_attempts=1).run()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert "The task was told to stop." in str(report)
    assert (received, here.counts()) == ([signal.SIGTERM], {"pending": 1})


def test_the_commands_see_and_cancel_a_working_task_that_holds_the_only_slot(here):
    key = here.add("a", "hang")
    pipeline = here.pipeline(max_running_jobs=1)
    (retry,) = here.start(pipeline)
    wait_until(here.handled)
    here.add("b")
    pipeline.discover("second")
    waiting = pipeline.steps().driver(pipeline.claim("second")[0].id)
    assert isinstance(waiting.move(), Wait)

    def command(*arguments):
        result = CliRunner().invoke(main, [*arguments, "--ledger", here.ledger_url], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    assert "running" in command("status", "clips")
    assert "Running: run first" in command("why", "clips", key)
    assert "1 of 1 job ended" in command("cancel", "clips", "--yes")
    assert here.execution(retry).outcome is Outcome.CANCELLED
    assert drive([retry])[0].retryable == 0
    assert drive([waiting])[0].done == 1
    assert (here.handled()[key], attempts(here)) == (1, [0, 0])
    assert Result.FAILED not in {check.result for check in examine(pipeline, Host())}


def test_a_task_whose_batch_was_given_up_stops_and_leaves_no_receipt(here):
    here.add("a", "hang")
    here.add("b")
    here.start(here.pipeline(here.runner(poll_interval=0.2)))
    wait_until(here.handled)
    arguments = ["cancel", "clips", "--yes", "--give-up", "--wait", "0s", "--ledger", here.ledger_url]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    here.tasks[0].join(30)
    assert (here.tasks[0].exitcode, len(here.handled())) == (0, 1)
    assert query(here, "SELECT name FROM batchmap_staging") == []


def test_a_whole_batch_is_halved_until_its_bad_file_is_alone(here):
    def load(items):
        return [int(item.path.read_text()) for item in items]

    for name, content in zip("abcd", ["1", "2", "3", "four"], strict=True):
        here.add(name, content)
    pipeline = here.pipeline(here.runner(load, batch=True), max_attempts=1)
    assert not any(pipeline.run(f"run{number}").ok for number in range(3))
    assert here.counts() == {"done": 3, "failed": 1}
    with Ledger(here.ledger_url) as ledger:
        assert [each.result for each in ledger.results("clips", run="run1")] == [1, 2]


@pytest.mark.parametrize(
    "function",
    [lambda items: map(print, items), lambda items: [Future() for _ in items], lambda items: [OSError()] * 2],
    ids=["map", "futures", "errors"],
)
def test_a_batch_is_not_done_by_returning_work_that_has_not_succeeded(here, function):
    here.add("a")
    here.add("b")
    assert not here.pipeline(here.runner(function, batch=True)).run().ok
    assert here.counts() == {"pending": 2}


def test_a_cloud_route_is_launched_before_the_work_in_this_process(tmp_path, cloud_run):
    cloud = CloudRunHarness(tmp_path, cloud_run)
    cloud.add("a.txt")
    video, seen = cloud.add("b.mp4"), []

    def note(item):
        seen.append(
            (item.name, len(cloud_run.executions), threading.current_thread() is threading.main_thread())
        )

    assert cloud.pipeline(routes={"text": Route(InTask(note), match="*.txt")}).run().ok
    assert (seen, cloud.handled()) == ([("a.txt", 1, True)], {video: 1})


def test_inputs_and_outputs_go_to_the_endpoint_of_the_source(on_in_task, gcs, monkeypatch):
    def shout(item):
        with item.open() as file:
            item.out.write_bytes(item.path.read_bytes().upper() + file.read())

    gcs.create_bucket("media")
    gcs.put("gs://media/in/ann/a.txt", b"tea")
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    source, runner = (
        Files("gs://media/in/**", endpoint=gcs.endpoint),
        InTask(shout, output="gs://media/out/{relpath}"),
    )
    report = Pipeline("clips", source=source, runner=runner, ledger=on_in_task.ledger_url).run()
    assert report.ok, report
    assert gcs.read("gs://media/out/ann/a.txt") == b"TEAtea"


def test_it_runs_in_another_thread_and_imports_no_airflow(tmp_path):
    program = """
import sys, threading
from batchmap import InTask, Items, Pipeline
pipeline = Pipeline("words", source=Items(["tea"]), runner=InTask(lambda item: print(item.key)))
thread = threading.Thread(target=lambda: print(pipeline.run().ok, "airflow" in sys.modules))
thread.start()
thread.join()
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["tea", "True", "False"], result.stderr


async def later(item):
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (None, {}, "not InTask\\(load\\(\\)\\)"),
        (later, {}, "generator"),
        (print, {"batch": 0}, "whole number"),
        (print, {"output": "out/{nmae}"}, "cannot hold {nmae}"),
    ],
)
def test_a_mistake_is_refused_in_the_dag_file(function, options, message):
    with pytest.raises(ConfigError, match=message):
        InTask(function, **options)


def test_a_function_that_changes_folder_does_not_move_later_outputs(tmp_path, monkeypatch):
    def write(item):
        os.chdir(tmp_path / "in")
        item.out.write_text("made")

    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name in "ab":
        Path("in", name).touch()
    runner = InTask(write, output="out/{name}")
    pipeline = Pipeline("p", source=Files("in/*"), runner=runner, ledger="sqlite:///l.db", files_per_job=1)

    assert pipeline.run().ok
    assert sorted(path.name for path in tmp_path.glob("out/[ab]")) == ["a", "b"]
