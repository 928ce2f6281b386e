"""Seeing a job through: move, wait, and move again. The triggerer imports this, so it has no ledger."""

from __future__ import annotations

import heapq
import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from batchmap.errors import BatchmapError, Unavailable
from batchmap.model import CancelReason, Handle, Item, Phase, TaskRef
from batchmap.policy.cancelling import reason_to_cancel
from batchmap.runners.base import Runner

log = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 10
Result = TypeVar("Result")


@dataclass
class Wait:
    """When a driver next needs attention. It is plain JSON without secrets, so a trigger can carry it."""

    # Unix times. With a handle, the wait also ends when that execution does.
    until: float | None
    started: float = 0
    runner: dict[str, Any] | None = None
    handle: str | None = None
    # Its position among the few executions that are polled often. Deferred tasks have this name stored.
    place: int | None = None


@dataclass
class Progress:
    """All that a driver remembers between moves. Airflow stores it as JSON while the task is deferred."""

    # Names the job's folder under staging.
    token: str | None = None
    # Only for a job that the ledger does not hold.
    handle: str | None = None
    failures: int = 0
    started: float = field(default_factory=time.time)


class Watcher:
    def __init__(self, wait: Wait, runner: Runner | None) -> None:
        self._wait = wait
        self._runner = runner
        self._failures = 0

    def delay(self) -> float:
        """Seconds to sleep before asking `is_over`."""
        now = time.time()
        left = float("inf") if self._wait.until is None else max(self._wait.until - now, 0)
        if not self._runner:
            return left
        return min(left, self._runner.poll_delay(now - self._wait.started, self._wait.place))

    def is_over(self) -> bool:
        """A failed poll is not a failed job. If they go on failing, the driver's next move says why."""
        if has_passed(self._wait.until):
            return True
        if not (self._runner and self._wait.handle):
            return False
        try:
            ended = self._runner.has_ended(Handle(self._wait.handle))
        except BatchmapError as error:
            self._failures += 1
            log.warning("%s The job itself is not affected.", error)
            return not isinstance(error, Unavailable) or self._failures >= _MOST_FAILURES_IN_A_ROW
        self._failures = 0
        return ended


@dataclass(kw_only=True)
class Driver(ABC, Generic[Result]):
    runner: Runner
    task: TaskRef | None = None
    # The Unix time at which the task's execution_timeout ends.
    deadline: float | None = None
    progress: Progress = field(default_factory=Progress)
    on_handle: Callable[[Handle], None] = lambda handle: None

    def move(self) -> Wait | Result:
        """Do all that can be done now. Returns what to wait for, or the result."""
        try:
            result = self._move()
        except Unavailable as error:
            self.progress.failures += 1
            if self.progress.failures >= _MOST_FAILURES_IN_A_ROW:
                raise Unavailable(f"{error} Any job that started is left for a retry to attach to.") from None
            log.warning("%s Trying again shortly.", error)
            return self._pause()
        self.progress.failures = 0
        return result

    def watcher(self, wait: Wait) -> Watcher:
        return Watcher(wait, self._runner_for(wait.runner) if wait.runner else None)

    def after_poll(self) -> None:
        """The wait goes on. Only a wait in this process calls it."""

    def items(self) -> Sequence[Item]:
        return ()

    @abstractmethod
    def after_signal(self) -> None:
        """The task is being stopped. Cancel its job only if `reason_to_cancel` says so."""

    @abstractmethod
    def task_value(self, result: Result, no_retry: type[Exception]) -> dict[str, object]:
        """What the task returns. If the work is not done this raises, with `no_retry` where a retry is futile."""

    @abstractmethod
    def _move(self) -> Wait | Result: ...

    def _runner_for(self, settings: Mapping[str, Any]) -> Runner:
        return self.runner

    def _task_has_failed(self) -> bool:
        return self.task is not None and self.runner.host.task_has_failed(self.task)

    def _pause(self) -> Wait:
        now = time.time()
        # A run's tasks start waiting together. Spread out, one of them soon finds a slot that is freed.
        return Wait(now + self.runner.poll_delay(now - self.progress.started) * random.uniform(0.2, 1.8))


def drive(
    drivers: Sequence[Driver[Result]], sleep: Callable[[float], None] = time.sleep
) -> list[Result | BatchmapError]:
    """Run drivers side by side in this thread until each has a result, or an error that ended the wait."""
    results: dict[int, Result | BatchmapError] = {}
    watchers: dict[int, Watcher] = {}
    due = [(0.0, index) for index in range(len(drivers))]
    while due:
        moment, index = heapq.heappop(due)
        sleep(max(moment - time.monotonic(), 0))
        if index in watchers and not watchers[index].is_over():
            drivers[index].after_poll()
        else:
            try:
                result: Wait | Result | BatchmapError = drivers[index].move()
            except BatchmapError as error:
                result = error
            if not isinstance(result, Wait):
                results[index] = result
                continue
            watchers[index] = drivers[index].watcher(result)
        heapq.heappush(due, (time.monotonic() + watchers[index].delay(), index))
    return [results[index] for index in range(len(drivers))]


def cancel_without_ledger(
    runner: Runner, token: str, handle: str, deadline: float | None, *, task_failed: bool = False
) -> bool:
    """Cancel the job if that is due. A note in staging keeps it from passing for one that a person cancelled."""
    reason = reason_to_cancel(Phase.LAUNCHED, task_failed=task_failed, overdue=has_passed(deadline))
    if reason is CancelReason.TASK_FAILED:
        runner.staging_for(token).note_task_failed()
    if reason:
        runner.cancel(Handle(handle))
    return reason is not None


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline
