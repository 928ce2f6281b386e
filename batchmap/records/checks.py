"""What one check found: one of doctor's, or of the health check. Parsing a DAG imports this, so it stays light."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from enum import StrEnum

from batchmap.text import count, printable
from batchmap.text.times import show_moment

NO_JOBS = "MAX_JOBS_LIMIT is 0, so runs launch nothing."


class Result(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Check:
    """A *finding* is a check of a pipeline's health that is not OK."""

    # What was checked, such as "ledger", or a finding's code, such as "paused".
    code: str
    result: Result
    title: str
    # A shell command that mends it. Words in capitals are for the reader to fill in.
    fix: str | None = None
    route: str = ""
    # These follow the title. The time is kept apart so that it can be shown in the reader's zone.
    since: datetime | None = None
    detail: str = ""

    @property
    def blocks(self) -> bool:
        """Whether files are held by something that only a person can mend, which makes a run red."""
        return self.result is Result.FAILED

    def text(self, zone: tzinfo = UTC) -> str:
        since = f" since {show_moment(self.since, zone)}" if self.since else ""
        return printable(f"{self.title}{since}{self.detail}")

    def lines(self) -> list[str]:
        """As doctor prints it."""
        route = f"Route {self.route}: " if self.route else ""
        lines = [f"  {self.result:9} {self.code:14} {route}{self.title}"]
        return [printable(line) for line in lines + ([f"{'':27}$ {self.fix}"] if self.fix else [])]

    def facts(self) -> dict[str, object]:
        """As `doctor --json` gives it."""
        return {
            "subject": self.code,
            "result": self.result,
            "text": self.title,
            "command": self.fix,
            "route": self.route,
        }


def summary(checks: Iterable[Check]) -> str:
    results = Counter(check.result for check in checks)
    return (
        f"{count(results[Result.FAILED], 'failure')}, {count(results[Result.WARNING], 'warning')}, "
        f"{results[Result.UNCHECKED]} not checked. Nothing was launched."
    )
