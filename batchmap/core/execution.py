"""Moving one execution to its next phase. Tasks, the command line and reconciliation all come through here."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, cached_property

from batchmap.core.binding import BoundPipeline
from batchmap.errors import BatchmapError, ConfigError, Throttled, Unavailable
from batchmap.ledger import Ledger
from batchmap.ledger.work import following, launches, settling
from batchmap.model import FINAL, CancelReason, Ending, Execution, Fate, Handle, Outcome, Phase
from batchmap.policy.cancelling import ending_after, reason_to_cancel
from batchmap.policy.verdicts import checked, judge, verdict_on_missing
from batchmap.protocol.staging import FENCE, Manifest, Receipts, Staging
from batchmap.runners.base import Runner
from batchmap.runners.invocation import Launch

log = logging.getLogger(__name__)

# With the delay doubling from the default 10 s, these outlast two quota minutes.
MOST_THROTTLES = 4
# A deleted execution's containers get 10 s after SIGTERM, and may write receipts until then.
_TIME_TO_DIE = timedelta(seconds=15)
_OUTPUT_CHARACTERS = 65_536
_WITHHELD = (
    "The job's own words are not kept: it was given a secret that whoever recorded this could not mask. "
    "See the job's log."
)


def advance(
    ledger: Ledger,
    execution: Execution,
    runner: Runner,
    pipeline: BoundPipeline | None = None,
    *,
    may_send: bool = False,
) -> Execution:
    """Do the one thing that the execution needs next, and return it as it then stands.

    Any number of callers may do this at once, and any of them may die at any line.
    Someone who has only the ledger passes no `pipeline`, and cannot confirm that a file has gone.
    Only the batch's own task passes `may_send`: a runner rebuilt from the ledger has no environment.
    """
    execution = request_cancel_if_due(ledger, execution)
    moves = _Moves(ledger, execution, runner, pipeline)
    match execution.phase:
        case Phase.UNSENT if execution.cancel_reason:
            moves.settle_unstarted(Outcome.CANCELLED, "It was never launched.")
        case Phase.UNSENT if may_send:
            moves.send()
        case Phase.IN_DOUBT:
            moves.resolve_doubt()
        case Phase.LAUNCHED | Phase.MISSING:
            moves.poll()
    return ledger.read(launches.execution_of, execution.token)


def request_cancel_if_due(
    ledger: Ledger, execution: Execution, *, task_failed: bool = False, abandoned: bool = False
) -> Execution:
    """Store the reason to cancel it, if there is one. `advance` then tells the runner."""
    overdue = execution.deadline is not None and execution.now >= execution.deadline
    reason = reason_to_cancel(execution.phase, task_failed=task_failed, overdue=overdue, abandoned=abandoned)
    if reason is None or execution.cancel_reason:
        return execution
    ledger.write(launches.request_cancel, execution, reason, only_unsent=reason is CancelReason.ABANDONED)
    return ledger.read(launches.execution_of, execution.token)


def store_image(ledger: Ledger, execution: Execution, runner: Runner) -> bool:
    """Record the image that a poll has shown, if any. It is the release, unless the pipeline names one."""
    if not (execution.handle and (image := runner.images_seen.pop(execution.handle.name, None))):
        return False
    ledger.write(launches.store_handle, execution, execution.handle._replace(image=image))
    return True


def clear_staging(ledger: Ledger, execution: Execution, runner: Runner) -> None:
    """Delete a settled execution's files. If that fails, a later reconciliation tries again."""
    try:
        runner.staging_for(execution.token).clear()
    except BatchmapError as error:
        # A refused launch may have named a bucket that does not exist, and left nothing that matters.
        if not (execution.outcome is Outcome.REFUSED and isinstance(error, ConfigError)):
            log.warning("The staging files of %s stay for now. %s", execution.token, error)
            return
    ledger.write(launches.mark_cleared, execution)


def settle(
    ledger: Ledger,
    execution: Execution,
    ending: Ending,
    receipts: Receipts,
    task_per_file: bool = False,
    pipeline: BoundPipeline | None = None,
) -> bool:
    if _cannot_mask(receipts, pipeline):
        ending, receipts = _without_the_jobs_words(ending, receipts)
    ending = checked(ending, receipts, execution.writes_receipts)
    verdicts = judge(execution.item_count, ending, receipts, task_per_file)
    if missing := [index for index, verdict in enumerate(verdicts) if verdict.fate is Fate.GONE]:
        items = ledger.read(launches.items_of, execution)
        presence = pipeline.presence([items[index] for index in missing]) if pipeline else {}
        # The worker says the same of a file whose companion it cannot find.
        unready = (
            pipeline.lacking_companions([item for item in presence if presence[item]]) if pipeline else {}
        )
        for index in missing:
            item = items[index]
            verdicts[index] = verdict_on_missing(
                bool(presence[item]) and item not in unready if item in presence else None
            )
    error = ending.error
    if pipeline:
        masked = cache(pipeline.masked)
        error = error and masked(error)
        verdicts = [each._replace(error=each.error and masked(each.error)) for each in verdicts]
    return ledger.write(
        settling.settle,
        execution,
        ending.outcome,
        error,
        verdicts,
        wrote_receipts=receipts.owned,
        finished_at=ending.at,
        failed_together=bool(receipts.side_by_side)
        or any(each.fate is Fate.SUSPECT for each in receipts.results.values()),
        in_progress={*receipts.in_progress, *receipts.side_by_side},
    )


def _cannot_mask(receipts: Receipts, pipeline: BoundPipeline | None) -> bool:
    """As with `batchmap cancel`, which has only the ledger."""
    return receipts.has_secrets and not (pipeline and pipeline.secrets)


def _without_the_jobs_words(ending: Ending, receipts: Receipts) -> tuple[Ending, Receipts]:
    """Only our worker writes groups, and it has masked those itself."""
    if ending.error and ending.outcome is not Outcome.CANCELLED:
        ending = replace(ending, error=_WITHHELD, failed_tasks=dict.fromkeys(ending.failed_tasks, _WITHHELD))
    results = {
        index: each._replace(error=_WITHHELD) if each.error and not receipts.tries else each
        for index, each in receipts.results.items()
    }
    return ending, replace(receipts, results=results, startup_error=receipts.startup_error and _WITHHELD)


@dataclass
class _Moves:
    """What can be done with an execution: one method for each phase, and the ways to settle it."""

    ledger: Ledger
    execution: Execution
    runner: Runner
    pipeline: BoundPipeline | None

    @cached_property
    def staging(self) -> Staging:
        return self.runner.staging_for(self.execution.token)

    def send(self) -> None:
        ledger, execution, runner = self.ledger, self.execution, self.runner
        items = ledger.read(launches.items_of, execution)
        is_unfit = runner.unfit_keys([item.key for item in items])
        # Either means that the DAG has been edited since the intent.
        if is_unfit or (self.pipeline and not all(map(self.pipeline.selects, items))):
            request_cancel_if_due(ledger, execution, abandoned=True)
            return
        source = self.pipeline.definition.source if self.pipeline else None
        if self.pipeline and source and source.results_of:
            claimed, items = items, ledger.read(following.with_results, execution, items)
            if items != claimed:  # The batch's next launch takes the newer results.
                ledger.write(following.catch_up, execution, self.pipeline.definition)
                request_cancel_if_due(ledger, execution, abandoned=True)
                return
            source = ledger.read(following.first_source, source)
        try:
            if runner.known_secrets():
                self.staging.note_secrets()
            self.staging.write_manifest(Manifest(execution.pipeline, items, runner.task_per_file, source))
        except ConfigError as error:
            # Winning the right to send proves that no duplicate of this task has launched.
            if ledger.write(launches.mark_sent, execution, None):
                self.settle_unstarted(Outcome.REFUSED, str(error))
            return
        # After the manifest, so that whoever fences this launch also removes the manifest.
        if not ledger.write(
            launches.mark_sent, execution, runner.timeout, runner.quota_scope, runner.launches_per_minute
        ):
            return self._clear_if_settled()
        login = self.pipeline.login if self.pipeline else dict
        launch = Launch(
            execution.token, self.staging.manifest_uri, items, bool(execution.writes_receipts), login
        )
        try:
            handle = runner.launch(launch)
        except (ConfigError, Throttled) as error:
            if isinstance(error, Throttled) and execution.throttles < MOST_THROTTLES:
                log.warning("%s Trying again shortly.", error)
                ledger.write(launches.mark_throttled, execution)
            else:
                self.settle_unstarted(Outcome.REFUSED, str(error))
        except Unavailable as error:
            log.warning(
                "%s The job may have started anyway, so we look for it before launching again.", error
            )
        else:
            self.attach(handle)

    def attach(self, handle: Handle) -> None:
        if not self.ledger.write(launches.store_handle, self.execution, handle):
            self.runner.cancel(handle)  # So slow that it was given up for lost.

    def resolve_doubt(self) -> None:
        execution, runner = self.execution, self.runner
        assert execution.sent_at is not None
        owner = self.staging.owner()
        if owner in (None, FENCE) and (handle := runner.find(execution.token, execution.sent_at)):
            return self.attach(handle)
        if owner is None and execution.now >= execution.sent_at + runner.launch_grace:
            owner = self.staging.take_ownership(FENCE)
        if owner == FENCE:
            self.settle_unstarted(Outcome.LOST, "The launch got no reply, and no execution appeared.")
        elif owner is not None:
            self.attach(runner.handle_of(owner))

    def poll(self) -> None:
        execution, handle = self.execution, self.execution.handle
        assert handle is not None
        ending = self.runner.poll(handle)
        store_image(self.ledger, execution, self.runner)
        missing = ending is not None and ending.outcome is Outcome.UNKNOWN
        if missing != (execution.phase is Phase.MISSING):
            self.ledger.write(launches.mark_missing, execution, missing)
        if ending is None:
            if execution.cancel_reason and self.runner.cancel(handle) is False:
                self._fence_off_the_queued()
            return
        if missing and not self._surely_over():
            return
        if ending.outcome is Outcome.CANCELLED and not execution.cancel_reason and self.staging.task_failed():
            self.ledger.write(launches.request_cancel, execution, CancelReason.TASK_FAILED)
        mask = self.pipeline.masked if self.pipeline else str
        receipts = self.staging.read_receipts(execution.item_count, mask=mask)
        self.settle(ending_after(execution.cancel_reason, ending, receipts.owned), receipts)

    def _fence_off_the_queued(self) -> None:
        """The service will not cancel what has not started. A job that writes no receipts heeds no fence."""
        if self.execution.writes_receipts is not False and self.staging.take_ownership(FENCE) == FENCE:
            error = "The job never started, and could not be cancelled while it waited for capacity."
            self.settle_unstarted(Outcome.NEVER_STARTED, f"{error} If it starts after all, it does nothing.")

    def _surely_over(self) -> bool:
        """Whether an execution that the service does not know can do no more work."""
        execution, grace = self.execution, self.runner.launch_grace
        assert execution.sent_at is not None
        results = self.staging.read_receipts(execution.item_count, contents=False).results.values()
        # The platform's own retry would take up a failed item again.
        finished = sum(verdict.fate in FINAL for verdict in results)
        if finished == execution.item_count:
            return True
        missing_for = execution.now - (execution.missing_since or execution.now)
        if execution.now < execution.sent_at + grace or missing_for < min(grace, _TIME_TO_DIE):
            return False
        self.staging.take_ownership(FENCE)
        return True

    def settle_unstarted(self, outcome: Outcome, error: str) -> None:
        self.settle(Ending(outcome, error), Receipts())

    def settle(self, ending: Ending, receipts: Receipts) -> None:
        pipeline, output = self.pipeline, ending.output
        won = settle(self.ledger, self.execution, ending, receipts, self.runner.task_per_file, pipeline)
        if won and output and not _cannot_mask(receipts, pipeline):
            shown = pipeline.masked(output) if pipeline else output
            cut = f", cut to its last {_OUTPUT_CHARACTERS:,} characters" * (len(shown) > _OUTPUT_CHARACTERS)
            log.info("The job's output%s:\n%s", cut, shown[-_OUTPUT_CHARACTERS:])
        self._clear_if_settled()

    def _clear_if_settled(self) -> None:
        if (current := self.ledger.read(launches.execution_of, self.execution.token)).outcome:
            clear_staging(self.ledger, current, self.runner)
