import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from batchmap import Local
from batchmap.core.driver import drive
from batchmap.model import Outcome
from deployment.service import is_alive
from tests.support.world import wait_until


def job_pid(harness, driver):
    return int(Path(harness.staging, driver.progress.token, "job.pid").read_text())


def test_jobs_run_side_by_side(on_local):
    for name in "abc":
        on_local.add(name, "hang")
    drivers = on_local.start(on_local.pipeline(files_per_job=1))
    wait_until(lambda: len(on_local.handled()) == 3)  # None can end until all have begun.
    on_local.release()
    drive(drivers)
    assert on_local.counts() == {"done": 3}


def test_a_killed_job_costs_only_the_file_in_progress_an_attempt(on_local):
    for name, script in [("a", "ok"), ("b", "hang"), ("c", "ok")]:
        on_local.add(name, script)
    (driver,) = on_local.start(on_local.pipeline(max_attempts=1))
    wait_until(lambda: len(on_local.handled()) == 2)
    os.killpg(job_pid(on_local, driver), signal.SIGKILL)
    drive([driver])
    assert on_local.execution(driver).error == "The job was killed."
    assert on_local.counts() == {"done": 1, "failed": 1, "pending": 1}


@pytest.mark.parametrize("prefix", [[], ["env", "-i"]])
def test_a_program_does_not_outlive_its_killed_job(on_local, tmp_path, prefix):
    on_local.add("a")
    note = tmp_path / "pid"
    command = [*prefix, "/bin/sh", "-c", 'echo $$ > "$0"; exec /bin/sleep 60', note]
    (driver,) = on_local.start(on_local.pipeline(Local(command, staging=on_local.staging)))
    program = psutil.Process(int(wait_until(lambda: note.exists() and note.read_text())))
    handle = on_local.execution(driver).handle
    os.kill(job_pid(on_local, driver), signal.SIGKILL)
    assert wait_until(lambda: driver.bound.runner.poll(handle), timeout=30).outcome is Outcome.FAILED
    assert not is_alive(program)


def test_a_finished_job_keeps_its_daemon(on_local, tmp_path):
    on_local.add("a")
    command = ["sh", "-c", 'sleep 60 2>/dev/null & echo $! > "$0"', tmp_path / "pid"]
    assert on_local.pipeline(Local(command, staging=on_local.staging)).run().ok
    daemon = psutil.Process(int((tmp_path / "pid").read_text()))
    assert is_alive(daemon)
    daemon.kill()


def test_a_timeout_stops_the_program_and_uses_an_attempt(on_local):
    on_local.add("a")
    runner = Local(
        [sys.executable, "-c", "import time; time.sleep(600)"], staging=on_local.staging, timeout=0.5
    )
    assert "deadline" in str(on_local.pipeline(runner, max_attempts=1).run())
    assert on_local.counts() == {"failed": 1}


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import os, sys; from batchmap import worker; worker.run(lambda item: os.mkdir(sys.argv[1]))"],
        ["-m", "batchmap", "exec", "--", "mkdir"],
    ],
)
def test_a_program_that_is_a_worker_itself_is_refused(on_local, tmp_path, arguments):
    on_local.add("a")
    runner = Local([sys.executable, *arguments, tmp_path / "worked"], staging=on_local.staging)
    report = on_local.pipeline(runner).run()
    assert not report.ok and "give the handler to InTask" in "".join(report.details())
    assert not (tmp_path / "worked").exists()


def test_a_missing_program_is_named(on_local):
    on_local.add("a")
    assert "'no-such-program' was not found" in str(on_local.pipeline(on_local.refused_runner()).run())


@pytest.mark.parametrize(("word", "value"), [("a\0", "b"), ("a", "b\0")])
def test_a_nul_in_the_command_or_a_variable_is_named_and_loses_nothing(on_local, word, value):
    on_local.add("a", "ok")
    runner = Local(["echo", word], env={"MODE": value}, staging=on_local.staging)
    assert "holds a NUL character" in str(on_local.pipeline(runner).run())
    assert on_local.counts() == {"pending": 1}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ffprobe {path}", "must be a list"),
        ({"ffprobe", "{path}"}, "must be a list"),
        ({"ffprobe": "{path}"}, "must be a list"),
        (["cp", "{path}", None], "holds None"),
        (["echo", "{path}", ["a", "b"]], "holds a list"),
        (["echo", "{path}", {"password": "hunter2"}], "holds a dict,"),
        (["echo", "{path}", b"a"], "holds a bytes"),
        ([], "empty"),
    ],
)
def test_a_command_that_cannot_work_is_refused(command, message):
    with pytest.raises(ValueError, match=message):
        Local(command)


@pytest.mark.parametrize("name", ["", "MODE=fast"])
def test_a_name_that_no_variable_can_have_is_refused(name):
    with pytest.raises(ValueError, match="no = in the name"):
        Local(["true"], env={name: ""})
