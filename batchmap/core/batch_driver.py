"""Seeing one batch through: launch or attach, wait, and tell the result."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from batchmap.core.binding import BoundPipeline
from batchmap.core.driver import Driver, Wait
from batchmap.core.execution import advance, request_cancel_if_due, store_image
from batchmap.core.reconciler import Reconciler
from batchmap.errors import BatchmapError, ConfigError
from batchmap.ledger.queries import reports
from batchmap.ledger.work import launches
from batchmap.ledger.work.launches import NoLaunch
from batchmap.model import BLAMEWORTHY, CancelReason, Execution, Handle, Item, Outcome, Phase, RetryPolicy
from batchmap.report import Tally
from batchmap.runners.base import Runner
from batchmap.selection import checked_release
from batchmap.text import count
from batchmap.text.braces import has_template

log = logging.getLogger(__name__)

_WORKED = (*BLAMEWORTHY, Outcome.PREEMPTED)


@dataclass
class BatchDriver(Driver[Tally]):
    """No method leaves a database connection open."""

    bound: BoundPipeline
    reconciler: Reconciler
    batch_id: str
    policy: RetryPolicy
    max_running: int | None
    _announced: Handle | None = None
    # The token of the execution whose work this driver did itself.
    _worked_on: str | None = None
    _without_image: Execution | None = None

    def items(self) -> Sequence[Item]:
        with self.bound.ledger as ledger:
            return ledger.read(launches.items_in, self.bound.pipeline.name, self.batch_id)

    def after_poll(self) -> None:
        """Store the job's image as soon as it is known, so that its running files count for that release."""
        if self._without_image and self.runner.images_seen:
            # If the ledger is down, the job is not affected.
            with self.bound.ledger as ledger, suppress(BatchmapError):
                if store_image(ledger, self._without_image, self.runner):
                    self._without_image = None

    def after_signal(self) -> None:
        if self.progress.token is None:
            return
        with self.bound.ledger as ledger:
            execution = ledger.read(launches.execution_of, self.progress.token)
            execution = request_cancel_if_due(ledger, execution, task_failed=self._task_has_failed())
            if execution.cancel_reason or self.runner.in_task:
                advance(ledger, execution, self._runner_for(execution.runner), self.bound)
            else:
                log.info("The job is left running, for the task's next try to attach to.")

    def task_value(self, result: Tally, no_retry: type[Exception]) -> dict[str, object]:
        if result.unfinished:
            headline = f"{result.unfinished:,} of {count(result.claimed, 'file')} did not finish."
            kind = BatchmapError if result.retryable and self.bound.host.allows_retry else no_retry
            raise kind("\n".join([headline, *result.problems, *result.details()]))
        return {"batch": self.batch_id, "done": result.done, "gone": result.gone}

    def _move(self) -> Wait | Tally:
        with self.bound.ledger as ledger:
            found = (
                ledger.read(launches.execution_of, self.progress.token)
                if self.progress.token
                else self._begin()
            )
            if found is NoLaunch.NOTHING_LEFT:
                return ledger.read(reports.tally, self.batch_id)
            if found is NoLaunch.NO_SLOT:
                log.info(
                    "Waiting: all %s of MAX_RUNNING_JOBS are taken.", count(self.max_running or 0, "slot")
                )
                return self._pause()
            self.progress.token = found.token
            runner = self._runner_for(found.runner)
            is_ours = runner is self.runner  # Otherwise the DAG has changed since the execution began.
            found = request_cancel_if_due(ledger, found, abandoned=not is_ours)
            self._announce(found)
            execution = advance(ledger, found, runner, self.bound, may_send=is_ours)
            self._announce(execution)
            if is_ours and self._work_on(execution):
                execution = advance(
                    ledger, ledger.read(launches.execution_of, execution.token), runner, self.bound
                )
            if execution.phase is not Phase.ENDED:
                return self._wait_for(execution, runner)
            if not self._deserves_another_launch(execution):
                return ledger.read(reports.tally, self.batch_id)
        self.progress.token = None
        return self._move()

    def _begin(self) -> Execution | NoLaunch:
        bound, ledger, pipeline = self.bound, self.bound.ledger, self.bound.pipeline
        release = self._release()
        carried = ledger.read(launches.next_launch, pipeline.name, self.batch_id)
        selected = list(filter(bound.selects, carried))
        # A container that writes no receipts cannot say that a file was deleted; it would just fail again.
        presence = bound.presence([item for item in selected if carried[item]])
        gone = [item for item, is_there in presence.items() if is_there is False]
        unfit = self.runner.unfit_keys([item.key for item in carried])
        has_companions = carried and bound.definition.source.ready_when
        may_differ = gone or unfit or has_companions or bound.definition.source.results_of

        def begin() -> Execution | NoLaunch:
            if may_differ or len(selected) < len(carried):
                missing = self._missing_companions(carried) if has_companions else set()
                ledger.write(
                    launches.revise_batch,
                    pipeline.name,
                    self.batch_id,
                    bound.definition,
                    gone,
                    unfit,
                    missing,
                )
            return ledger.write(
                launches.begin_launch,
                pipeline.name,
                self.batch_id,
                self.runner.settings(),
                self.policy,
                max_running=self.max_running,
                woken_runs=pipeline.woken_runs,
                task=self.task,
                time_left=None if self.deadline is None else timedelta(seconds=self.deadline - time.time()),
                lease=pipeline.lease,
                release=release,
                task_try=bound.host.try_number,
                in_task=self.runner.in_task,
            )

        if (found := begin()) is NoLaunch.NO_SLOT:
            self.reconciler.slot_holders()
            return begin()
        return found

    def _release(self) -> str | None:
        if (given := self.bound.pipeline.release) is None:
            return None
        if (release := self.bound.host.render_setting(given)) == given and has_template(given):
            raise ConfigError(
                "release= holds an Airflow template, so it can only run in a DAG. Give plain text."
            )
        return checked_release(release)

    def _missing_companions(self, carried: Iterable[Item]) -> set[str]:
        bound, name = self.bound, self.bound.pipeline.name
        # While the batch waits for a slot, it must not ask for each companion at every try.
        has_slot = self.max_running is None or bound.ledger.read(launches.count_live, name) < self.max_running
        return set().union(*bound.lacking_companions(carried if has_slot else ()).values())

    def _work_on(self, execution: Execution) -> bool:
        if execution.phase is not Phase.LAUNCHED or execution.cancel_reason or not execution.handle:
            return False
        storages = partial(self.bound.pipeline.source.storage, self.bound.host)
        if has_worked := self.runner.work(execution.handle, _deadline_of(execution), storages):
            self._worked_on = execution.token
        return has_worked

    def _deserves_another_launch(self, execution: Execution) -> bool:
        """Whether it ended through no fault of the batch. Two lost launches in a row count as a fault."""
        if execution.token == self._worked_on:
            return False
        if execution.outcome is Outcome.LOST and not execution.cancel_reason:
            return self.bound.ledger.read(launches.outcomes, self.batch_id)[-2:] != [Outcome.LOST] * 2
        if self._runner_for(execution.runner).in_task and execution.outcome in _WORKED:
            return True  # The work ended with an earlier try of this task, and this one is its retry.
        if execution.cancel_reason is CancelReason.TASK_FAILED:  # Unless it is still failed, it was cleared.
            return self.task is not None and not self._task_has_failed()
        return execution.cancel_reason is CancelReason.ABANDONED

    def _wait_for(self, execution: Execution, runner: Runner) -> Wait:
        now = time.time()
        match execution.phase:
            case Phase.UNSENT if execution.throttles:
                return Wait(now + runner.poll_delay(0) * 2 ** (execution.throttles - 1))
            case Phase.LAUNCHED if execution.cancel_reason:  # The request is repeated until it works.
                return Wait(now + runner.poll_delay(0))
            case Phase.LAUNCHED if execution.handle and execution.sent_at and not runner.in_task:
                ahead = now - execution.now.timestamp()  # Our clock may differ from the ledger's.
                started = execution.sent_at.timestamp() + ahead
                self._without_image = None if self.bound.pipeline.release else execution
                position = self._position_among(runner.few_executions, execution)
                return Wait(
                    _deadline_of(execution), started, dict(execution.runner), execution.handle.name, position
                )
        return self._pause()

    def _position_among(self, few: int, execution: Execution) -> int | None:
        """Its number among the live executions that share its quota, if it is one of the first `few`.

        However many start later, at most n can be live that were given a position of n or less.
        """
        position = few and self.bound.ledger.read(launches.sharing_quota_with, execution)
        return position if 0 < position <= few else None

    def _runner_for(self, settings: Mapping[str, Any]) -> Runner:
        return self.runner if settings == self.runner.settings() else self.reconciler.restored(settings)

    def _announce(self, execution: Execution) -> None:
        if execution.handle and execution.handle != self._announced:
            self._announced = handle = execution.handle
            files = count(execution.item_count, "file")
            log.info("Batch %s, %s: execution %s %s", self.batch_id, files, handle.name, handle.log_url or "")
            self.on_handle(handle)


def _deadline_of(execution: Execution) -> float | None:
    """As a Unix time by our clock."""
    return time.time() + (execution.deadline - execution.now).total_seconds() if execution.deadline else None
