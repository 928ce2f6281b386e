"""When the waker starts a run, and how it slows down when runs do not help."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

FIRST_DELAY, LONGEST_DELAY = 30, 900
# A cause that lasts wakes the DAG as soon as its delay is over. One that has not done so by then is gone.
_FORGOTTEN_AFTER = 300
# A run's jobs tend to end together, and one run can then fill all their slots.
_GATHERING_SLOTS = 10
_FAILED_RUN = "failed run"


class Cause(StrEnum):
    """Why a run is started. It begins the run's id."""

    UPLOAD = "upload"
    # The pipeline that `Results` names has finished more files.
    RESULTS = "results"
    BACKLOG = "backlog"
    # A name is due to be read again, such as that of a file that has reached its `min_age`.
    RECHECK = "recheck"
    # Messages that an earlier run left unacknowledged, or very many that announce no work.
    MESSAGES = "messages"
    # To see whether a job works again, or to free the slots of runs that have died.
    RECOVERY = "recovery"

    @classmethod
    def of_run(cls, run_id: str) -> Cause | None:
        """None unless a waker started it."""
        return next((cause for cause in cls if run_id.startswith(f"{cause}__")), None)


class Outlook(NamedTuple):
    """What the ledger says of a run that would start now."""

    paused: bool = False
    slots_taken: int = 0
    # Whether a claim would take files for a job that works, and for one that may not.
    has_ready: bool = False
    has_doubtful: bool = False
    # Files of low priority are ready too, but must leave what room there is to others.
    holds_low_back: bool = False
    has_working_job: bool = True
    has_recheck_due: bool = False
    has_new_results: bool = False
    another_will_claim: bool = False
    # How many batches the run that was last started has claimed. None before its claim.
    claimed: int | None = None


@dataclass
class Pacing:
    """All that the waker remembers, as plain JSON. Times are Unix times."""

    # The run that was last started, until it has claimed or ended.
    run_id: str | None = None
    cause: str | None = None
    # When the newest message that has had a run was published.
    newest_message: float = 0
    # By cause: the last delay, and when it is over.
    delays: dict[str, list[float]] = field(default_factory=dict)
    backlog_since: float | None = None

    @property
    def is_calm(self) -> bool:
        return not (self.run_id or self.delays)

    def learn(self, claimed: int | None, now: float) -> None:
        """From the run that was last started. None if it ended without a claim."""
        cause, self.run_id, self.cause = str(self.cause), None, None
        if claimed is None:
            return self._slow_down(_FAILED_RUN, now)
        self.delays.pop(_FAILED_RUN, None)
        # An upload that gives no work, such as one that waits for its companion, must not delay the next.
        if cause == Cause.RECOVERY or not (claimed or cause in (Cause.UPLOAD, Cause.RESULTS)):
            self._slow_down(cause, now)
        else:
            self.delays.pop(cause, None)

    def forget(self, now: float) -> None:
        self.delays = {cause: each for cause, each in self.delays.items() if now < each[1] + _FORGOTTEN_AFTER}

    def allows(self, cause: Cause, now: float) -> bool:
        return all(now >= self.delays[each][1] for each in (cause, _FAILED_RUN) if each in self.delays)

    def cause_in(self, outlook: Outlook, now: float) -> Cause | None:
        """For files that the ledger knows, given that a slot is free."""
        since = self.backlog_since = (self.backlog_since or now) if outlook.has_ready else None
        has_news = outlook.has_recheck_due or outlook.has_new_results
        holds = {
            Cause.RESULTS: outlook.has_new_results and outlook.has_working_job,
            Cause.BACKLOG: since and (not outlook.slots_taken or now >= since + _GATHERING_SLOTS),
            Cause.RECHECK: outlook.has_recheck_due and outlook.has_working_job,
            Cause.RECOVERY: outlook.has_doubtful or (has_news and not outlook.has_working_job),
        }
        return next((cause for cause in holds if holds[cause] and self.allows(cause, now)), None)

    def _slow_down(self, cause: str, now: float) -> None:
        delay = min(2 * self.delays[cause][0], LONGEST_DELAY) if cause in self.delays else FIRST_DELAY
        self.delays[cause] = [delay, now + delay]
