"""One side's whole trial, with its own fakes, database and workers."""

from __future__ import annotations

import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from typing import NamedTuple

from batchmap.testing import FakeCloudRun, FakeGcs, FakePubSub
from benchmarks.chaos import records, setting
from benchmarks.chaos.plan import CONTAINER_KILL, Plan
from benchmarks.chaos.scheduler import Scheduler
from benchmarks.chaos.setting import DagRun
from benchmarks.chaos.weather import Weather
from deployment import Postgres
from deployment.waiting import wait_until

BATCHMAP, BY_HAND = "benchmarks.chaos.with_batchmap", "benchmarks.chaos.by_hand"
_MOST_EXTRA_RUNS = 20
_FIRST_HOUR, _HOUR = 1_700_000_000, 3600
# The plan runs ahead of the files, so that its last faults still find work to strike.
_LEAD = 1.15
_OVERWRITTEN, _BURSTS = 0.1, 3


class Result(NamedTuple):
    counts: dict[str, int]
    injected: Counter[tuple[str, str]]


def trial(
    dag: str, files: int, faults: int, seed: int, jobs: int, logs: Path | None, events: bool = False
) -> Result:
    began, plan = time.monotonic(), Plan(faults, seed, events)
    keys = [f"{setting.INBOX}{number:07}.mp4" for number in range(files)]
    windows = [keys[at : at + setting.FILES_PER_RUN] for at in range(0, files, setting.FILES_PER_RUN)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        record, log = folder / "record", (logs or folder) / f"{dag.rpartition('.')[2]}.log"
        record.touch()
        (table := folder / "table").touch()
        (results_table := folder / "results-table").touch()
        gcs = stack.enter_context(FakeGcs())
        gcs.create_bucket("work")
        pubsub = stack.enter_context(
            FakePubSub(drop=0.2, repeat=1, shuffle=True, delay=2, short_replies=True, seed=seed)
        )
        if events:
            pubsub.create_subscription(setting.SUBSCRIPTION, setting.TOPIC)
            gcs.notify("gs://uploads/", pubsub, setting.TOPIC)
        versioned = {"CHAOS_VERSIONS": "1" if events else ""}
        os.environ.update(gcs.env | pubsub.env | versioned | _airflow_settings(folder))
        command = stack.enter_context(_warm_workers(folder / "socket", log))
        cloud_run = stack.enter_context(
            FakeCloudRun(
                env={"CHAOS_RECORD": str(record), "CHAOS_JOBS": str(jobs)} | versioned, grace_period=1
            )
        )
        cloud_run.add_job(setting.JOB, command, max_retries=setting.JOB_RETRIES)
        postgres = stack.enter_context(Postgres(max_connections=200)) if dag == BATCHMAP else None
        ledger = postgres.create_database() if postgres else ""
        weather = Weather(plan, cloud_run, gcs, pubsub)
        scheduler, restarting = Scheduler(dag, plan, log), threading.Lock()
        # The second pipeline has a copy of the plan, or the first would use up every fault.
        loader_plan = Plan(faults, seed)
        loader = Scheduler(dag, loader_plan, log)
        uploads: dict[str, records.Upload] = {}
        uploading, numbers = threading.Lock(), itertools.count()

        def upload(some: list[str], created: float | None = None) -> None:
            for key in some:
                with uploading:
                    data = f"upload {next(numbers)}".encode()
                    uploads[key] = records.Upload(records.named(key, gcs.put(key, data, created)), data)

        def overwrite(number: int, run: DagRun) -> None:
            """Files that are waiting, running or done. Each burst wakes a discovery beside the runs' own."""
            recent = [key for window in windows[max(number - 3, 0) : number + 1] for key in window]
            chosen = Random(number).sample(recent, int(_OVERWRITTEN * len(windows[number])))
            for burst in range(_BURSTS):
                upload(chosen[burst::_BURSTS])
                scheduler.discover(run._replace(id=f"upload__{run.id}-{burst}"))

        def both_stages(run: DagRun) -> bool:
            is_idle = scheduler.run(run)
            return (not postgres or loader.run(run._replace(id=f"{run.id}-table", follows=True))) and is_idle

        def hour(number: int) -> bool:
            start = _FIRST_HOUR + number * _HOUR
            if number < len(windows):
                upload(windows[number], None if events else start + 1)
            for each in (plan, loader_plan):
                each.release(_LEAD * (number + 1) / len(windows))
            with ThreadPoolExecutor(2) as aside:
                run = DagRun(
                    f"run-{number}", start, start + _HOUR, cloud_run.endpoint, ledger, folder, events
                )
                outcome = aside.submit(both_stages, run)
                overwriting = events and number < len(windows) and aside.submit(overwrite, number, run)
                while postgres and (restart := plan.take("database", surely=True)):
                    while not (cloud_run.live or outcome.done()):
                        time.sleep(0.05)
                    with restarting:
                        postgres.restart()
                    plan.account(restart)
                if overwriting:
                    overwriting.result()
                return outcome.result()

        with ThreadPoolExecutor(setting.ACTIVE_RUNS) as active:
            list(active.map(hour, range(len(windows))))
        time.sleep(setting.RELIST if events else 0)  # Until then, a file whose message was dropped may wait.
        # The schedule goes on, with no new files.
        for extra in range(_MOST_EXTRA_RUNS):
            if hour(len(windows) + extra) and not (postgres and gcs.names(setting.INBOX)):
                break
        # A late launch is held back and hidden by the fault itself. It gets to start, and what it does counts.
        wait_until(lambda: all(each.ended for each in weather.late), 120, lambda: "a late launch never ended")
        live, noted = len(cloud_run.live), records.read(record)
        inbox, archive = (list(map(gcs.read, gcs.names(each))) for each in (setting.INBOX, setting.ARCHIVE))
        counts = records.count(noted, uploads, live, table, inbox, archive)
        if postgres:
            latest = {key: each.name for key, each in uploads.items()}
            in_ledger = importlib.import_module(dag).done_in(ledger)
            counts[records.RESULTS_DIFFER] = records.differing(results_table, latest, in_ledger)
        others = {
            "executions started": len(cloud_run.executions),
            "tasks out of retries": len(scheduler.failed_tasks + loader.failed_tasks),
            "staging files left": len(gcs.names("gs://work/staging/")),
            "seconds": round(time.monotonic() - began),
        }
        if events:
            others |= {
                "messages published": pubsub.published,
                "  of those, dropped": pubsub.dropped,
                "  of those, repeated": pubsub.repeated,
                "objects read by name": gcs.count("get"),
            }
    kills = Counter((CONTAINER_KILL, step) for event, step, _ in noted if event == "killed")
    loading = Counter({(f"Results, {kind}", step): n for (kind, step), n in loader_plan.injected.items()})
    return Result(counts | others, plan.injected + kills + loading)


def _airflow_settings(folder: Path) -> dict[str, str]:
    return {
        "AIRFLOW_HOME": str(folder / "airflow"),
        "AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT": '{"conn_type": "google_cloud_platform"}',
        "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def _warm_workers(socket: Path, log: Path) -> Iterator[list[str]]:
    """Gives the job's command."""
    command = [sys.executable, "-m", "benchmarks.chaos.container", str(socket)]
    with log.open("a") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as parent:
        try:
            if not (parent.stdout and parent.stdout.readline()):
                raise RuntimeError(f"The workers' parent did not start:\n{log.read_text()}")
            yield [sys.executable, "-I", "-S", str(Path(__file__).with_name("relay.py")), str(socket)]
        finally:
            parent.kill()
