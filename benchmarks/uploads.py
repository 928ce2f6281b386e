"""dags/start_on_upload.py on a real deployment with fakes of Google's services."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from batchmap import Ledger
from batchmap.testing import FakeCloudRun, FakeGcs, FakePubSub
from deployment import Deployment, Worker
from deployment.waiting import wait_until

Result = TypeVar("Result")

DAG_FILE = Path(__file__).parents[1] / "dags/start_on_upload.py"
NAME, WAKER = "uploads", "uploads_waker"
SUBSCRIPTION, _TOPIC = "projects/my-project/subscriptions/uploads", "projects/my-project/topics/uploads"
_PATIENCE = 600
# A file named slow… is in work until `release()`.
_JOB = """
import os, time
from batchmap import worker

def work(item):
    os.write(1, f"worked {item.key}\\n".encode())
    while "/slow" in item.key and not os.path.exists(os.environ["RELEASE"]):
        time.sleep(0.2)

worker.run(work)
"""


@dataclass
class Uploads:
    airflow: Deployment
    gcs: FakeGcs
    pubsub: FakePubSub
    cloud_run: FakeCloudRun
    _release: Path

    def upload(self, name: str) -> None:
        self.gcs.put(f"gs://my-uploads/{name}", b"video")

    def seconds_to_launch(self, name: str) -> float:
        """Upload a file, and wait until Cloud Run has been asked for a job."""
        before, started = len(self.cloud_run.executions), time.time()
        self.upload(name)
        return self.until(lambda: self.cloud_run.executions[before:])[0].created_at - started

    def release(self) -> None:
        self._release.touch()

    def woken_runs(self) -> list[dict[str, Any]]:
        return [run for run in self.airflow.runs(NAME) if run["run_type"] != "scheduled"]

    def done(self) -> int:
        with Ledger(self.airflow.ledger_url) as ledger:
            return ledger.counts(NAME)["done"]

    def waker_states(self) -> list[str | None]:
        run_ids = [run["dag_run_id"] for run in self.airflow.runs(WAKER) if run["state"] == "running"]
        return [task.state for run_id in run_ids for task in self.airflow.task_instances(WAKER, run_id)]

    def wait_until_idle(self) -> None:
        def is_idle() -> bool:
            states = {run["state"] for run in self.airflow.runs(NAME)}
            return bool(states) and states <= {"success", "failed"} and self.waker_states() == ["deferred"]

        self.until(is_idle)

    def until(self, condition: Callable[[], Result]) -> Result:
        def complaint() -> str:
            runs = [(run["dag_run_id"], run["state"]) for run in self.airflow.runs(NAME)]
            return f"the runs are {runs}, and the waker is {self.waker_states()}"

        return wait_until(condition, _PATIENCE, complaint)


@contextmanager
def deployed(path: Path | None = None, *, time_scale: float = 1) -> Iterator[Uploads]:
    """Yields once the first scheduled run has ended. `path` keeps Airflow's logs, and `time_scale` is Pub/Sub's."""
    with TemporaryDirectory() as dags, FakeGcs() as gcs, FakePubSub(time_scale=time_scale) as pubsub:
        # Or on the hour a scheduled run would take an upload, and spoil the counts.
        Path(dags, DAG_FILE.name).write_text(DAG_FILE.read_text().replace("@hourly", "@once"))
        gcs.create_bucket("my-work")
        pubsub.create_subscription(SUBSCRIPTION, _TOPIC)
        gcs.notify("gs://my-uploads/", pubsub, _TOPIC)
        release = Path(dags, "release")
        with FakeCloudRun(env=gcs.env | {"RELEASE": str(release)}) as cloud_run:
            cloud_run.add_job("transcode", [sys.executable, "-c", _JOB])
            # Parsing has a machine of its own in production.
            settings = {
                f"AIRFLOW__{section}__MIN_FILE_PROCESS_INTERVAL": "3600"
                for section in ("DAG_PROCESSOR", "SCHEDULER")
            }
            env = gcs.env | pubsub.env | cloud_run.env | settings
            with Deployment(dags, env, {"worker": Worker(concurrency=4)}, path=path) as airflow:
                uploads = Uploads(airflow, gcs, pubsub, cloud_run, release)
                airflow.wait_for_dag(NAME, _PATIENCE)
                airflow.unpause(NAME)
                uploads.wait_until_idle()
                yield uploads
