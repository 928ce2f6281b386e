"""Waiting in the triggerer, so that a long job holds no worker slot."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from batchmap.core.driver import Wait, Watcher, cancel_without_ledger
from batchmap.errors import BatchmapError
from batchmap.model import TaskRef
from batchmap.runners.base import Runner
from batchmap.tasks.host import AirflowHost

Result = TypeVar("Result")

# Not the loop's own few threads: Airflow and other triggers need them while a slow API holds ours.
_THREADS = ThreadPoolExecutor(32, "batchmap")


async def _in_thread(function: Callable[[], Result]) -> Result:
    """The clients block, on import too."""
    return await sync_to_async(function, thread_sensitive=False, executor=_THREADS)()


class BatchTrigger(BaseTrigger):
    """Polls from the stored runner settings and handle. It has neither the ledger nor any secret."""

    def __init__(self, wait: dict[str, Any], progress: dict[str, Any], owner: list[Any]) -> None:
        super().__init__()
        self._arguments = {"wait": wait, "progress": progress, "owner": owner}
        self._wait = Wait(**wait)
        self._progress = progress
        self._owner = TaskRef(*owner)
        self._fired = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", self._arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        watcher = Watcher(self._wait, await _in_thread(self._runner))
        while True:
            await asyncio.sleep(watcher.delay())
            if await _in_thread(watcher.is_over):
                break
        self._fired = True
        # In the event, because Airflow 2's dag.test() drops the kwargs of defer().
        yield TriggerEvent(self._progress)

    async def cleanup(self) -> None:
        """Runs when the task is marked failed, but also when it is cleared or the triggerer stops."""
        if self._wait.handle:
            await _in_thread(self._cancel_if_due)

    def _cancel_if_due(self) -> None:
        failed = not self._fired and AirflowHost().task_has_failed(self._owner)
        # Airflow 2 does not resume a task that is past its execution_timeout, so the task cannot cancel.
        try:
            if (runner := self._runner()) and cancel_without_ledger(
                runner, self._progress["token"], str(self._wait.handle), self._wait.until, task_failed=failed
            ):
                self.log.info("Cancelled the execution %s.", self._wait.handle)
        except BatchmapError as error:  # Airflow would drop it without a word.
            self.log.warning("%s The next reconciliation cancels the job.", error)

    def _runner(self) -> Runner | None:
        return Runner.restore(self._wait.runner, AirflowHost()) if self._wait.runner else None
