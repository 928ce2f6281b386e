"""Seeing one EMR step of a multi-step job through. It has no items, so staging stands in for the ledger."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from batchmap.core.driver import Driver, Wait, cancel_without_ledger, has_passed
from batchmap.errors import BatchmapError, ConfigError
from batchmap.model import Ending, Handle, Outcome, TaskRef
from batchmap.runners.emr import EMR
from batchmap.runners.emr_cluster import CreateOnce, Request, unique_name
from batchmap.runners.invocation import checked_arguments
from batchmap.text.masking import masked

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class EmrStepDriver(Driver[Ending]):
    runner: EMR
    task: TaskRef
    command: Sequence[str]
    # The same for a task's retries, and different once it is cleared: only then is finished work repeated.
    round: str

    def __post_init__(self) -> None:
        self.command = checked_arguments(self.command, "An EMR step's command")
        if not self.command:
            raise ConfigError("The EMR step's command is empty. Give one such as ['spark-submit', 'job.py'].")

    def after_signal(self) -> None:
        if self.progress.handle:
            self._cancel_if_due(self.progress.handle, task_failed=self._task_has_failed())

    def task_value(self, result: Ending, no_retry: type[Exception]) -> dict[str, object]:
        cluster_id, _, step_id = str(self.progress.handle).partition("/")
        if result.outcome is not Outcome.SUCCEEDED:
            kind = no_retry if result.outcome is Outcome.CANCELLED else BatchmapError
            error = masked(str(result.error), self.runner.known_secrets())
            raise kind(f"EMR step {step_id} on cluster {cluster_id}: {error}")
        return {"cluster_id": cluster_id, "step_id": step_id}

    def _move(self) -> Wait | Ending:
        runner, progress = self.runner, self.progress
        if progress.handle is None:
            folder = f"{runner.staging}/{self._folder}"
            once = CreateOnce(runner, folder, self._find, discard=lambda name: runner.cancel(Handle(name)))
            progress.handle = once.ensure(self._submit, self._still_serves, note=[self.round, self._deadline])
            progress.token = self._token_of(progress.handle)
            log.info("EMR step %s", progress.handle)
        handle = runner.handle_named(progress.handle)
        self.on_handle(handle)
        if (ending := runner.poll(handle)) is None:
            if self._cancel_if_due(handle.name):  # EMR may ignore the request, so it is repeated.
                return Wait(time.time() + runner.poll_delay(0))
            return Wait(self._deadline, progress.started, runner.settings(), handle.name)
        if ending.outcome is Outcome.CANCELLED and has_passed(self._deadline):
            return Ending(Outcome.TIMED_OUT, "The step ran past its deadline.")
        if ending.outcome is Outcome.CANCELLED and self._was_marked_failed(handle.name):
            progress.handle = None  # The task is running again, so it has been cleared since.
            return self._move()
        return ending

    def _cancel_if_due(self, name: str, *, task_failed: bool = False) -> bool:
        return cancel_without_ledger(
            self.runner, self._token_of(name), name, self._deadline, task_failed=task_failed
        )

    def _submit(self, token: str) -> str:
        label = self.task.task_id + (f"[{self.task.map_index}]" if self.task.map_index >= 0 else "")
        env = {name: self.runner.rendered(value) for name, value in self.runner.env.items()}
        return self.runner.submit(label, token, self.command, env).name

    def _find(self, request: Request) -> str | None:
        handle = self.runner.find(request.token, datetime.fromtimestamp(request.sent_at, UTC))
        return handle.name if handle else None

    def _still_serves(self, name: str, request: Request) -> bool:
        """A retry attaches to a live EMR step, and repeats none that succeeded or that a person cancelled."""
        if (ending := self.runner.poll(Handle(name))) is None:
            return True
        its_round, its_deadline = request.note
        by_a_person = ending.outcome is Outcome.CANCELLED and not (
            has_passed(its_deadline) or self._was_marked_failed(name)
        )
        return its_round == self.round and (ending.outcome is Outcome.SUCCEEDED or by_a_person)

    def _was_marked_failed(self, name: str) -> bool:
        return self.runner.staging_for(self._token_of(name)).task_failed()

    def _token_of(self, name: str) -> str:
        return f"{self._folder}/{name.rpartition('/')[2]}"

    @property
    def _folder(self) -> str:
        return f"emr/steps/{unique_name('-'.join(self.task[:3]), *self.task)}"

    @property
    def _deadline(self) -> float | None:
        own = self.progress.started + self.runner.timeout.total_seconds() if self.runner.timeout else None
        return min(filter(None, [own, self.deadline]), default=None)
