"""What the two DAGs have in common."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

PROJECT, REGION, JOB = "test-project", "us-central1", "work"
INBOX, ARCHIVE = "gs://uploads/", "gs://work/archive/"
FILES_PER_JOB = 25
FILES_PER_RUN = 250
TASK_RETRIES = 5
JOB_RETRIES = 1
ACTIVE_RUNS = 3
SUBSCRIPTION, TOPIC = f"projects/{PROJECT}/subscriptions/uploads", f"projects/{PROJECT}/topics/uploads"
# In seconds. Several runs long, so that most have only their messages.
RELIST = 120


class DagRun(NamedTuple):
    id: str
    # The data interval, in Unix times.
    start: float
    end: float
    endpoint: str
    ledger: str
    # Holds the consumer's table, a file named after each run that has ended, and one for each task's ending.
    folder: Path
    events: bool = False
    # It is a run of batchmap's second pipeline, which loads the first one's `Results`.
    follows: bool = False

    @property
    def table(self) -> Path:
        return self.folder / "table"

    @property
    def results_table(self) -> Path:
        return self.folder / "results-table"

    def mark(self, task: str, state: str) -> Path:
        return self.folder / f"{self.id}.{task}.{state}"
