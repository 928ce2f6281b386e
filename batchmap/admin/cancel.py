"""Cancelling a pipeline's live executions, and settling those that stop."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from batchmap.core.execution import advance, settle
from batchmap.core.reconciler import Reconciler
from batchmap.errors import BatchmapError, Unavailable
from batchmap.ledger import Ledger
from batchmap.ledger.work import launches
from batchmap.model import CancelReason, Ending, Execution, Outcome, short_name
from batchmap.protocol.staging import Receipts
from batchmap.text import count

_LONGEST_DELAY = 2


@dataclass
class Cancellation:
    """An execution, and how far cancelling it has come."""

    execution: Execution
    run_id: str
    problem: str | None = None

    @property
    def name(self) -> str:
        return short_name(self.execution.handle.name if self.execution.handle else self.execution.token)

    def __str__(self) -> str:
        state = self.execution.outcome or ("still stopping" if self.execution.cancel_reason else "live")
        files = count(self.execution.item_count, "file")
        return f"  {self.name} ({files}, run {self.run_id}): {state}. {self.problem or ''}".rstrip()

    def facts(self) -> dict[str, object]:
        return {
            "execution": self.name,
            "run_id": self.run_id,
            "files": self.execution.item_count,
            "outcome": self.execution.outcome,
            "problem": self.problem,
        }


def live_executions(ledger: Ledger, name: str, run_id: str | None) -> list[Cancellation]:
    return [
        Cancellation(found.execution, found.run.id)
        for found in ledger.read(launches.open_executions, name)
        if not found.execution.outcome and run_id in (None, found.run.id)
    ]


def stop(ledger: Ledger, reconciler: Reconciler, wanted: Sequence[Cancellation], seconds: float) -> None:
    """Ask each execution to stop, and settle those that do within `seconds`. The request stays in the ledger."""
    for each in wanted:
        ledger.write(launches.request_cancel, each.execution, CancelReason.PERSON)
    end, waiting = time.monotonic() + seconds, list(wanted)
    while True:
        delays = []
        for each in list(waiting):
            each.execution = ledger.read(launches.execution_of, each.execution.token)
            try:
                runner = reconciler.runner_of(each.execution)
                delays.append(min(runner.poll_delay(0), _LONGEST_DELAY))
                each.execution = advance(ledger, each.execution, runner, reconciler.pipeline)
                each.problem = None
            except BatchmapError as error:
                each.problem = str(error)
                if not isinstance(error, Unavailable):  # Waiting would not mend it.
                    waiting.remove(each)
        waiting = [each for each in waiting if not each.execution.outcome]
        if not waiting or time.monotonic() >= end:
            return
        time.sleep(max(delays, default=_LONGEST_DELAY))


def give_up(ledger: Ledger, reconciler: Reconciler, stuck: Cancellation, actor: str) -> None:
    """Settle although the runner has not confirmed the end, keeping whatever receipts can still be read."""
    execution, receipts, staging = stuck.execution, Receipts(), None
    with suppress(BatchmapError):
        reachable = reconciler.runner_of(execution).staging_for(execution.token)
        receipts, staging = reachable.read_receipts(execution.item_count), reachable
    ending = Ending(
        Outcome.CANCELLED, f"Given up by {actor}, with no word from the runner that it had stopped."
    )
    settle(ledger, execution, ending, receipts)
    if staging:
        with suppress(BatchmapError):
            staging.clear()
    ledger.write(launches.mark_cleared, execution)
    stuck.execution, stuck.problem = ledger.read(launches.execution_of, execution.token), ending.error
