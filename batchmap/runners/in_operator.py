"""Leaving each batch to an operator of the user's own. Its mapped task is the execution."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from batchmap.clouds.aws import AwsAccess
from batchmap.clouds.gcp import GoogleAccess
from batchmap.errors import ConfigError
from batchmap.host import NO_SUCH_TASK
from batchmap.model import Ending, Handle, Outcome, TaskRef
from batchmap.protocol import EXECUTION_VARIABLE
from batchmap.records.checks import Check, Result
from batchmap.runners.base import Runner
from batchmap.runners.invocation import Launch
from batchmap.storage import parse, refusal, refuse_mistyped_scheme, storage_for
from batchmap.storage.place import Storage
from batchmap.text.times import Duration

_RETURNED = "operator-returned"
_NO_PROOF = "which is no proof that the work was done. To leave files out, use `batchmap skip`."
# What a task's stored state says when its operator has not returned. In any other state it may still run.
_ENDINGS = {
    "failed": Ending(Outcome.FAILED, "The task failed. See its log."),
    "success": Ending(Outcome.UNPROVEN, f"The task was marked as a success, {_NO_PROOF}"),
    "skipped": Ending(Outcome.UNPROVEN, f"The task was skipped, {_NO_PROOF}"),
    "upstream_failed": Ending(Outcome.UNPROVEN, "The task was not tried again, as one before it failed."),
    NO_SUCH_TASK: Ending(Outcome.UNKNOWN, "Airflow no longer has the task."),
}


class InOperator(Runner):
    """Stands for any operator that you expand over `tasks.hand_out`.

    Args:
        staging: A folder for manifests and receipts, in a bucket or on disk. Every Airflow worker must see
            it, and so must a job that writes receipts.
        receipts: Whether the job writes receipts. By default that is learned.
        poll_interval: The shortest time between polls for a free slot, under `MAX_RUNNING_JOBS`.
        conn_id: The Google or AWS connection that reaches `staging`, if not the default one.
    """

    remote = False
    ends_with_its_task = True
    needs_its_operator = (
        "With InOperator, only your own operator can do the work. "
        "In a DAG, expand it over the value of tasks.hand_out(pipeline)."
    )
    task: TaskRef | None = None
    _returned_at: datetime | None = None

    def __init__(
        self,
        *,
        staging: str | os.PathLike[str],
        receipts: bool | None = None,
        poll_interval: Duration = 5,
        conn_id: str | None = None,
    ) -> None:
        folder = os.fspath(staging).strip()
        refuse_mistyped_scheme(folder, "staging=")
        service, scheme, rest = parse(folder)
        if folder and not scheme:
            folder = str(Path(folder).expanduser().absolute())
        elif not (service.can("stage") and scheme == service.scheme and rest.strip("/")):
            raise refusal(folder, "stage")
        self.conn_id = conn_id
        super().__init__(
            staging=folder,
            env=None,
            timeout=None,
            poll_interval=poll_interval,
            launch_grace="2m",
            receipts=receipts,
        )

    def __repr__(self) -> str:
        return "InOperator()"

    def for_task(self, task: TaskRef) -> Self:
        own = copy.copy(self)
        own.task = task
        return own

    @cached_property
    def google(self) -> GoogleAccess:
        return GoogleAccess(self.host, self.conn_id)

    @cached_property
    def storage(self) -> Storage:
        return storage_for(self.staging, self.google, AwsAccess(self.host, self.conn_id))

    def environment(self, launch: Launch) -> dict[str, str]:
        """Give every try of the task one execution name, so that a retry is still the launch's owner."""
        return super().environment(launch) | {EXECUTION_VARIABLE: launch.token}

    def checks(self) -> Iterator[Check]:
        yield Check("job", Result.UNCHECKED, "Your own operator does the work. Only a run shows that it can.")

    def launch(self, launch: Launch) -> Handle:
        """There is nothing to send: the task that asks is the one that goes on to do the work."""
        if self.task is None:
            raise ConfigError(self.needs_its_operator)
        self.environment(launch)  # Refuses a batch that does not fit.
        return self.handle_of(launch.token)

    def find(self, token: str, sent_at: datetime) -> Handle | None:
        return self.handle_of(token) if self.task else None

    def handle_of(self, owner: str) -> Handle:
        assert self.task is not None
        return Handle(f"{owner}/{self.task.task_id}[{self.task.map_index}]")

    def note_return(self, token: str) -> None:
        """Record that the operator returned. Airflow's state cannot tell that from a task marked as a success."""
        self.storage.write(f"{self.staging}/{token}/{_RETURNED}", b"{}")
        self._returned_at = datetime.now(UTC)

    def poll(self, handle: Handle) -> Ending | None:
        assert self.task is not None
        if self._has_returned(handle):
            return Ending(Outcome.SUCCEEDED, at=self._returned_at)
        ending = _ENDINGS.get(self.host.task_state(self.task) or "")
        return Ending(Outcome.SUCCEEDED) if ending and self._has_returned(handle) else ending

    def cancel(self, handle: Handle) -> bool:
        """Only Airflow can stop the task. The ledger keeps the request, and no further try gets the batch."""
        return True

    def _has_returned(self, handle: Handle) -> bool:
        return self.storage.read(f"{self.staging}/{handle.name.partition('/')[0]}/{_RETURNED}") is not None

    def _arguments(self) -> dict[str, Any]:
        return {"conn_id": self.conn_id, "task": self.task and list(self.task)}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> InOperator:
        task = arguments.pop("task")
        del arguments["launch_grace"]
        return cls(**arguments).for_task(TaskRef(*task)) if task else cls(**arguments)
