"""How a pipeline stands, and whether its limits keep up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo

from batchmap.limits import Limits
from batchmap.records.checks import Check
from batchmap.records.rows import short_release
from batchmap.text import count, file_size, printable
from batchmap.text.times import show_duration, show_moment

# Fewer runs than this show a burst, not a trend.
FEWEST_RUNS = 3
_RELEASES_SHOWN = 5


@dataclass(frozen=True)
class Shortfall:
    """Files arrive faster than the limits let runs take them."""

    arriving_per_run: int
    taken_per_run: int
    runs_measured: int
    # Either value would keep up. `files_per_job` is None where MAX_BYTES_PER_JOB would stop larger jobs.
    max_jobs_limit: int
    files_per_job: int | None

    def __str__(self) -> str:
        either = f" or FILES_PER_JOB to {self.files_per_job}" if self.files_per_job else ""
        return (
            f"Falling behind: the last {self.runs_measured} runs each found about "
            f"{count(self.arriving_per_run, 'new file')}, and a run takes at most {self.taken_per_run:,}. "
            f"To keep up, raise MAX_JOBS_LIMIT to {self.max_jobs_limit}{either}, or run more often."
        )


@dataclass(frozen=True)
class Tidying:
    """How many files were moved or deleted in some span, and how many are still to be."""

    moved: int
    deleted: int
    waiting: int
    # When the first of those may be deleted. None for moves, which have no wait.
    due_at: datetime | None

    def words(self, span: str, zone: tzinfo = UTC) -> str:
        """Empty if there is nothing to say."""
        went = [
            f"{count(n, 'file')} {verb} {span}" for verb in ("moved", "deleted") if (n := getattr(self, verb))
        ]
        verb = f"deleted, the first after {show_moment(self.due_at, zone)}" if self.due_at else "moved"
        return ", ".join(went + [f"{count(self.waiting, 'file')} to be {verb}"] * bool(self.waiting))


@dataclass(frozen=True)
class Status:
    """One pipeline at `now`, by the ledger's clock. The backlog is the pending items that lack no companion."""

    name: str
    now: datetime
    pattern: str | None
    # Every state, also those with no items.
    counts: dict[str, int]
    backlog_files: int
    backlog_bytes: int
    # The part of the backlog that has failed before and may not run yet.
    backing_off: int
    oldest_waiting_seconds: float | None
    done_last_hour: int
    done_last_day: int
    running_jobs: int
    # As the last claim used them.
    limits: Limits | None
    # None while no run has claimed, or MAX_JOBS_LIMIT is 0.
    runs_to_drain: int | None
    listed_at: datetime | None
    paused_at: datetime | None
    pause_note: str | None
    broken_since: datetime | None
    shortfall: Shortfall | None
    # Files that were waiting until the pattern changed. They count as skipped.
    outside: int
    health: list[Check]
    # They count as pending, and are no part of the backlog.
    awaiting_companions: int = 0
    # With move_to= or delete_after=. Its counts are of the last 24 hours.
    tidying: Tidying | None = None
    # How many done files each release made, the most first. Files with none on record are left out.
    releases: dict[str, int] = field(default_factory=dict)
    # The part of the backlog that its job put off until a time that has not come.
    put_off: int = 0
    # When its latest run started.
    last_run_at: datetime | None = None

    def warnings(self, zone: tzinfo = UTC) -> list[str]:
        """What holds the pipeline back."""
        return [finding.text(zone) for finding in self.health]

    def facts(self, zone: tzinfo = UTC) -> dict[str, str]:
        """Labelled lines in plain words."""
        oldest, limits = self.oldest_waiting_seconds, self.limits
        waits = {"waiting to retry": self.backing_off, "put off": self.put_off}
        held = ", ".join(f"{number:,} {why}" for why, number in waits.items() if number)
        facts = {
            "Source": self.pattern and printable(self.pattern),
            "Files": ", ".join(f"{number:,} {state}" for state, number in self.counts.items()),
            "Done by release": self._by_release(),
            "Backlog": f"{count(self.backlog_files, 'file')}, {file_size(self.backlog_bytes)}{held and f' ({held})'}",
            "Oldest waiting": None if oldest is None else show_duration(oldest),
            "Runs to drain": None if self.runs_to_drain is None else f"{self.runs_to_drain:,}",
            "Throughput": f"{self.done_last_hour:,} in the last hour, {self.done_last_day:,} in the last 24",
            "Tidying": self.tidying and self.tidying.words("in the last 24 hours", zone),
            "Running jobs": f"{self.running_jobs:,}",
            "Limits": limits
            and f"{count(limits.files_per_job, 'file')} a job, {count(limits.max_jobs_limit, 'job')} a run",
            "Last listing": show_moment(self.listed_at, zone) if self.listed_at else "none has completed",
        }
        return {label: text for label, text in facts.items() if text}

    def _by_release(self) -> str:
        parts = [
            f"{number:,} by {printable(short_release(release))}" for release, number in self.releases.items()
        ]
        if rest := list(self.releases.values())[_RELEASES_SHOWN:]:
            parts[_RELEASES_SHOWN:] = [f"{sum(rest):,} by {count(len(rest), 'other')}"]
        if parts and (unknown := self.counts["done"] - sum(self.releases.values())) > 0:
            parts.append(f"{unknown:,} with none on record")
        return ", ".join(parts)


def worst_first(statuses: Iterable[Status]) -> list[Status]:
    """Pipelines that are blocked, then those with failing files, then those with any other finding."""

    def rank(status: Status) -> tuple[bool, bool, bool, str]:
        blocked = any(each.blocks for each in status.health)
        failing = any(each.code in ("failed", "retrying") for each in status.health)
        return not blocked, not failing, not status.health, status.name

    return sorted(statuses, key=rank)


def files_in_a_job(limits: Limits, files: int, size: int) -> int:
    """How many files of the backlog's mean size fit in a job."""
    if not (limits.max_bytes_per_job and size):
        return limits.files_per_job
    return max(min(limits.files_per_job, limits.max_bytes_per_job * files // size), 1)


def shortfall_of(arrivals: Sequence[int], limits: Limits, files: int, size: int) -> Shortfall | None:
    """Compare what recent runs found with what a run takes, given a backlog of `files` and `size` bytes."""
    per_job = files_in_a_job(limits, files, size)
    taken = per_job * limits.max_jobs_limit
    arriving = math.ceil(sum(arrivals) / len(arrivals)) if len(arrivals) >= FEWEST_RUNS else 0
    if not (files and 0 < taken < arriving):
        return None
    larger_jobs = math.ceil(arriving / limits.max_jobs_limit)
    fits = not limits.max_bytes_per_job or larger_jobs * size <= limits.max_bytes_per_job * files
    return Shortfall(
        arriving, taken, len(arrivals), math.ceil(arriving / per_job), larger_jobs if fits else None
    )
