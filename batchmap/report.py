"""What a run, or one batch of it, achieved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from batchmap.model import State
from batchmap.policy.tolerance import Tolerance
from batchmap.text import count, printable, sample_lines
from batchmap.text.error_kinds import gist_of

FAILURES_SHOWN = 10
_FAILURES_NOTIFIED = 5


class Unfinished(NamedTuple):
    key: str
    state: State
    error: str | None


@dataclass
class Tally:
    """What became of the items of some batches."""

    claimed: int = 0
    done: int = 0
    gone: int = 0
    skipped: int = 0
    put_off: int = 0
    unfinished: int = 0
    # Unfinished items that a retry of their task would launch again.
    retryable: int = 0
    # Whether a batch is unfinished because of the job or the launch, which no tolerance covers.
    job_at_fault: bool = False
    failures: list[Unfinished] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def details(self, *, brief: bool = False) -> list[str]:
        """A line for each of `failures`, without the errors that `problems` already shows.

        The first few have their whole error, and the others its gist.
        """
        lines = []
        for number, (key, state, error) in enumerate(self.failures[: _FAILURES_NOTIFIED if brief else None]):
            is_told = not error or any(error in problem for problem in self.problems)
            said = (
                "" if is_told else f": {gist_of(error, key) if brief or number >= FAILURES_SHOWN else error}"
            )
            lines.append(printable(f"{key} is {state}{said}"))
        return sample_lines(lines, self.unfinished)


@dataclass
class Report(Tally):
    """The result of one run, read from the ledger. Print it for a summary.

    Attributes:
        ok: Whether the run finished its work, apart from what `tolerate=` allows.
        run_id: The run's id, as `Ledger.results` takes it.
        new: How many items it found to be new.
        claimed: How many items it took.
        batch_sizes: How many of those were in each batch.
        done: How many of them are done.
        gone: How many were deleted before they ran.
        skipped: How many the job skipped.
        put_off: How many the job left for later, as with `RetryLater`.
        unfinished: How many are none of these.
        waiting: How many items wait for a later run.
    """

    pipeline: str = ""
    run_id: str = ""
    # Whether the ledger holds proof that discovery and the claim completed.
    complete: bool = False
    new: int = 0
    batch_sizes: list[int] = field(default_factory=list)
    waiting: int = 0
    notes: list[str] = field(default_factory=list)
    tolerance: Tolerance = field(default_factory=Tolerance)
    # Whether files are held by something that only a person can mend.
    blocked: bool = False

    @property
    def ok(self) -> bool:
        is_sound = self.complete and not (self.job_at_fault or self.blocked)
        return is_sound and self.tolerance.allows(self.unfinished, self.claimed)

    @property
    def headline(self) -> str:
        sizes = f" {self.batch_sizes}" if len(self.batch_sizes) <= FAILURES_SHOWN else ""
        jobs = f" in {count(len(self.batch_sizes), 'job')}{sizes}" if self.batch_sizes else ""
        others = {
            "unfinished": self.unfinished,
            "put off": self.put_off,
            "skipped": self.skipped,
            "gone": self.gone,
        }
        return (
            f"{self.pipeline}: {'ok' if self.ok else 'FAILED'}. {self.new:,} new, {self.done:,} done{jobs}, "
            + "".join(f"{number:,} {what}, " for what, number in others.items() if number)
            + f"{self.waiting:,} waiting."
        )

    def summary(self) -> dict[str, object]:
        """Counts, and a few lines of text for a notification. It is small enough for XCom."""
        names = ("pipeline", "run_id", "ok", "new", "claimed", "done", "gone", "unfinished", "waiting")
        return {name: getattr(self, name) for name in (*names, "skipped", "put_off")} | {
            "jobs": len(self.batch_sizes),
            "text": "\n".join([self.headline, *self.problems, *self.details(brief=True), *self.notes]),
        }

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.problems, *self.details(), *self.notes])
