"""batchmap's tasks: the steps that its operators call, without Airflow around them."""

from __future__ import annotations

import psycopg2  # noqa: F401  These six are loaded before the fork.
import sqlalchemy.dialects.postgresql.psycopg2  # noqa: F401
from google import pubsub_v1  # noqa: F401
from google.cloud import run_v2  # noqa: F401

import batchmap.sources.listing
import batchmap.storage.gcs  # noqa: F401
from batchmap import BatchmapError, CloudRun, Files, InTask, Ledger, Pipeline, PubSub, Results
from batchmap.core.driver import drive
from batchmap.core.steps import Steps
from batchmap.host import Consumers, HandOff, Host
from batchmap.model import Run
from batchmap.worker import WorkItem
from benchmarks.chaos import records
from benchmarks.chaos.setting import (
    ARCHIVE,
    FILES_PER_JOB,
    FILES_PER_RUN,
    INBOX,
    JOB,
    REGION,
    RELIST,
    SUBSCRIPTION,
    DagRun,
)

_BOTH = range(2)
KILL_POINTS = {
    "discovery": {"Steps.discover": range(16)},
    "pull": {"Subscription.pull": range(4)},
    "look": {"begin_recheck": _BOTH, "page_of_keys.<locals>.get": range(40)},
    "recording a look": {"recording.record": _BOTH, "finish_recheck": _BOTH},
    "acknowledge": {"Subscription.acknowledge": _BOTH},
    "relist": {"decide_relist": _BOTH, "finish_listing": _BOTH, "finish_relist": _BOTH},
    "claim": {"Steps.claim": range(6)},
    "intent": {"begin_launch": _BOTH},
    "manifest": {"Staging.write_manifest": _BOTH},
    "send": {"mark_sent": _BOTH, "CloudRun.launch": _BOTH},
    "handle": {"store_handle": _BOTH},
    "poll": {"CloudRun.poll": range(4)},
    "reading receipts": {"Staging.read_receipts": _BOTH},
    "commit": {"settling.settle": _BOTH},
    "clean-up": {"GcsStorage.remove": range(4), "GcsStorage._delete_batch": _BOTH, "mark_cleared": _BOTH},
    "handing on": {"Steps.collect": range(6), "Ledger.results": _BOTH},
    "tidying": {"BucketStorage.move": range(200), "tidying.take": _BOTH, "tidying.record": _BOTH},
}
_CONSUMERS: Consumers = {"finished": None, "load": ["finished"]}


class _Scheduler(Host):
    def __init__(self, run: DagRun) -> None:
        super().__init__(Run(run.id, "chaos"))
        self._own = run

    def run_has_ended(self, run: Run) -> bool:
        return (self._own.folder / run.id).exists()

    def hand_off(self, run: Run, consumers: Consumers) -> HandOff:
        has_ended, its = self.run_has_ended(run), self._own._replace(id=run.id)
        if its.mark("load", "success").exists():
            return HandOff.RECEIVED
        if not has_ended:
            return HandOff.OWED
        return HandOff.FAILED if its.mark("load", "failed").exists() else HandOff.STRANDED


def _steps(run: DagRun) -> Steps:
    runner = CloudRun(
        JOB,
        region=REGION,
        staging="gs://work/staging",
        endpoint=run.endpoint,
        poll_interval=1,
        launch_grace=4,
    )
    pipeline = Pipeline(
        "chaos",
        source=Files(
            f"{INBOX}*.mp4",
            events=PubSub(SUBSCRIPTION, relist=RELIST) if run.events else None,
            move_to=ARCHIVE,
        ),
        runner=runner,
        ledger=run.ledger,
        files_per_job=FILES_PER_JOB,
        max_jobs_limit=2 * FILES_PER_RUN // FILES_PER_JOB,
        retry_delay=0,
    )
    if run.follows:

        def upsert(items: list[WorkItem]) -> None:
            records.load(run.results_table, [(item.key, item.result) for item in items])

        pipeline = Pipeline(
            "table",
            source=Results(pipeline),
            runner=InTask(upsert, batch=True),
            ledger=run.ledger,
            files_per_job=FILES_PER_JOB,
            max_jobs_limit=2 * FILES_PER_RUN // FILES_PER_JOB,
            retry_delay=0,
        )
    return pipeline.steps(_Scheduler(run))


def discover(run: DagRun) -> None:
    _steps(run).discover(Run(run.id, "chaos"))


def create_batches(run: DagRun, found: None) -> list[str]:
    consumers = None if run.follows else _CONSUMERS
    return [batch.id for batch in _steps(run).claim(Run(run.id, "chaos"), consumers=consumers)]


def run_batch(run: DagRun, batch: str) -> None:
    (result,) = drive([_steps(run).driver(batch)])
    if isinstance(result, BatchmapError):
        raise result
    if result.retryable:
        raise BatchmapError(f"{result.unfinished} files did not finish.")


def finished(run: DagRun) -> int:
    steps = _steps(run)
    steps.collect(Run(run.id, "chaos"), _CONSUMERS)
    return len(steps.ledger.results("chaos", run=run.id))


def load(run: DagRun) -> None:
    done = _steps(run).ledger.results("chaos", run=run.id)
    records.load(run.table, [(each.key, each.result) for each in done])


def report(run: DagRun) -> bool:
    """Whether a further scheduled run would find nothing to do."""
    steps = _steps(run)
    steps.tidy(Run(run.id, "chaos"))
    result = steps.report(Run(run.id, "chaos"))
    return result.ok and not result.claimed


def done_in(ledger_url: str) -> dict[str, str]:
    """The result of each file that the ledger has as done."""
    with Ledger(ledger_url) as ledger:
        return {row.key: row.result for row in ledger.export("chaos") if row.state == "done"}
