"""Heavy-tailed files on a real deployment at default settings, from the trigger to the run's end."""

from __future__ import annotations

import json
import math
import os
import random
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from batchmap import Ledger
from batchmap.testing import FakeCloudRun
from benchmarks.bucket import PATTERN, remote_gcs
from benchmarks.timing import faster, row
from deployment import Deployment, Worker

# Ten jobs all run at once under Airflow's default limits, and each lasts about the minute that is billed anyway.
FILES, PER_JOB, MEAN_SECONDS = 500, 50, 1.0
# The shortest of the recorded start-ups, which reach 2.5 minutes.
START_DELAY, LATENCY = 27, 0.05
# Small, and the work is a sleep, because all the containers share this machine.
MEAN_SIZE = 100_000
_LEAST_BILLED = 60

_WORK = """
import os, time

def work(name, path):
    size = os.path.getsize(path)
    time.sleep(size * SECONDS_A_BYTE)
    os.write(1, f"worked {name} {size}\\n".encode())
"""
_BATCHMAP_JOB = """
from batchmap import worker

worker.run(lambda item: work(item.key, item.path))
"""
_BY_HAND_JOB = """
import json, tempfile
from google.cloud.storage import Client

client = Client.create_anonymous_client()
with tempfile.NamedTemporaryFile() as file:
    for name in json.loads(os.environ["FILES"]):
        marker = client.bucket("work").blob(f"done/{name}")
        if not marker.exists():
            client.bucket("uploads").blob(name).download_to_filename(file.name)
            work(name, file.name)
            marker.upload_from_string(b"")
"""
_BATCHMAP_DAG = f"""
from airflow.providers.common.compat.sdk import DAG
from batchmap import CloudRun, Files, Pipeline, tasks

runner = CloudRun("ours", region="us-central1", staging="gs://work/staging")
with DAG("ours", schedule=None):
    tasks.process(Pipeline("videos", source=Files("{PATTERN}"), runner=runner))
"""
_BY_HAND_DAG = """
import json, os
from airflow.providers.common.compat.sdk import DAG, Variable, task
from airflow.providers.google.cloud.hooks.cloud_run import CloudRunHook
from airflow.providers.google.cloud.hooks.gcs import GCSHook
from airflow.providers.google.cloud.operators.cloud_run import CloudRunExecuteJobOperator
from google.auth.credentials import AnonymousCredentials
from google.cloud.run_v2 import JobsClient

# The hook has no setting for a plain HTTP endpoint.
options = dict(api_endpoint=os.environ["BATCHMAP_CLOUD_RUN_ENDPOINT"])
CloudRunHook.get_conn = lambda self, **_: JobsClient(
    credentials=AnonymousCredentials(), transport="rest", client_options=options
)

@task
def batches():
    per_job, jobs = int(Variable.get("FILES_PER_JOB")), int(Variable.get("MAX_JOBS_LIMIT"))
    hook = GCSHook()
    done = set(hook.list("work", prefix="done/"))
    names = [name for name in hook.list("uploads", prefix="videos/") if f"done/{name}" not in done]
    slices = [names[start : start + per_job] for start in range(0, len(names), per_job)][:jobs]
    return [dict(container_overrides=[dict(env=[dict(name="FILES", value=json.dumps(each))])]) for each in slices]

with DAG("by-hand", schedule=None):
    CloudRunExecuteJobOperator.partial(
        task_id="run", project_id="test-project", region="us-central1", job_name="by-hand"
    ).expand(overrides=batches())
"""
_WARM_UP_DAG = """
import time
from airflow.providers.common.compat.sdk import DAG, Variable, task

with DAG("warm-up", schedule=None):
    slots = task(lambda: list(range(int(Variable.get("MAX_JOBS_LIMIT")))), task_id="count")()
    task(lambda slot: time.sleep(5), task_id="occupy").expand(slot=slots)
"""
_DAGS = {"ours": _BATCHMAP_DAG, "by-hand": _BY_HAND_DAG}
PEER = "the hand-written batching DAG"


class Timeline(NamedTuple):
    """In seconds from the trigger."""

    last_launch: float
    last_exit: float
    end: float
    lives: list[float]

    def parts(self) -> dict[str, float]:
        return {
            "container-seconds": sum(self.lives),
            "billed, at a minute or more each": sum(max(life, _LEAST_BILLED) for life in self.lives),
            "until the last launch": self.last_launch,
            "the slowest container": max(self.lives),
            "from the last exit to the run's end": self.end - self.last_exit,
        }

    def beside(self, theirs: Timeline) -> Iterator[str]:
        for (part, our), their in zip(self.parts().items(), theirs.parts().values(), strict=True):
            yield row(part, f"{our:.1f} s", f"{their:.1f} s", f"{our / their:.2f}x the time")


def measure() -> Iterator[str]:
    sizes = typical_sizes(FILES, PER_JOB, MEAN_SIZE)
    with remote_gcs() as gcs:
        for number, size in enumerate(sizes):
            gcs.add("dated", number, number + 1, size, real=True)
        gcs.set_latency(LATENCY)
        work = f"SECONDS_A_BYTE = {MEAN_SECONDS / MEAN_SIZE}\n{_WORK}"
        commands = [[sys.executable, "-c", work + job] for job in (_BATCHMAP_JOB, _BY_HAND_JOB)]
        ours, theirs = both_sides(sizes, PER_JOB, commands)
    what = f"{FILES} heavy-tailed files in {len(ours.lives)} jobs, until all are done"
    yield faster(what, {"batchmap": ours.end, PEER: theirs.end}, PEER, None)
    yield from ours.beside(theirs)


def both_sides(sizes: list[int], per_job: int, commands: Sequence[Sequence[str]]) -> list[Timeline]:
    """Run our DAG and then the hand-written one, each with its container's command.

    The files are those of `PATTERN` at STORAGE_EMULATOR_HOST. A container prints `worked NAME SIZE` for each.
    """
    jobs = math.ceil(len(sizes) / per_job)
    storage = {"STORAGE_EMULATOR_HOST": os.environ["STORAGE_EMULATOR_HOST"], "NO_GCE_CHECK": "true"}
    with TemporaryDirectory() as dags, FakeCloudRun(env=storage, start_delay=START_DELAY) as cloud_run:
        Path(dags, "warm-up.py").write_text(_WARM_UP_DAG)
        for (name, dag), command in zip(_DAGS.items(), commands, strict=True):
            Path(dags, f"{name}.py").write_text(dag)
            cloud_run.add_job(name, command)
        with _deployment(dags, cloud_run.env | storage, slots=jobs) as airflow:
            airflow.set_variable("FILES_PER_JOB", per_job)
            airflow.set_variable("MAX_JOBS_LIMIT", jobs)
            _warm_up(airflow)
            timelines = [_run(airflow, cloud_run, name, sizes) for name in _DAGS]
    assert {len(each.lives) for each in timelines} == {jobs}
    return timelines


def typical_sizes(files: int, per_job: int, mean: int) -> list[int]:
    """Log-normal. Of many draws, the median one by its heaviest slice, so that luck favours neither side."""
    generator = random.Random(0)

    def draw() -> list[int]:
        weights = [generator.lognormvariate(0, 1) for _ in range(files)]
        scale = files * mean / sum(weights)
        return [math.ceil(weight * scale) for weight in weights]

    def heaviest_slice(sizes: list[int]) -> int:
        return max(sum(sizes[start : start + per_job]) for start in range(0, files, per_job))

    draws = sorted((draw() for _ in range(301)), key=heaviest_slice)
    return draws[len(draws) // 2]


def _deployment(dags: str, env: dict[str, str], slots: int) -> Deployment:
    anonymous = {
        "conn_type": "google_cloud_platform",
        "extra": {"is_anonymous": True, "project": "test-project"},
    }
    settings = {
        "AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT": json.dumps(anonymous),
        # Parsing has a machine of its own in production.
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
        "AIRFLOW__SCHEDULER__MIN_FILE_PROCESS_INTERVAL": "3600",
    }
    return Deployment(dags, env=env | settings, workers={"worker": Worker(concurrency=slots)})


def _warm_up(airflow: Deployment) -> None:
    """Or whichever side runs first would pay for each worker slot's first task, and for the ledger's tables."""
    for name in ("warm-up", *_DAGS):
        airflow.wait_for_dag(name, 300)
    assert airflow.wait_for_run("warm-up", airflow.trigger("warm-up")) == "success"
    with Ledger(airflow.ledger_url) as ledger:
        assert ledger.id


def _run(airflow: Deployment, cloud_run: FakeCloudRun, name: str, sizes: list[int]) -> Timeline:
    """Run one side's DAG, and check that its containers worked on each whole file once."""
    run_id = airflow.trigger(name)
    triggered = time.time()
    assert airflow.wait_for_run(name, run_id, 900) == "success"
    end = time.time()
    executions = [each for each in cloud_run.executions if each.job.short_name == name]
    worked = sorted(found for each in executions for found in re.findall(r"worked (\S+) (\d+)", each.output))
    assert [int(size) for _, size in worked] == sizes
    tasks = [task for each in executions for task in each.group.tasks]
    return Timeline(
        last_launch=max(each.created_at for each in executions) - triggered,
        last_exit=max(task.ended_at for task in tasks) - triggered,
        end=end - triggered,
        lives=[task.ended_at - task.started_at for task in tasks],
    )
