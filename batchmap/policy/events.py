"""With events=: why a run lists all the same, and what is wrong with the messages."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any


class Relist(StrEnum):
    OWED = "this source has no complete listing yet"
    TIME = "relist= has passed"
    PERIOD = "a period has not been listed yet"
    TROUBLE = "the messages cannot be relied on"
    SILENCE = "Pub/Sub has not said whether messages wait"
    FLOOD = "there are more names than one run can look at"


@dataclass(frozen=True)
class Trouble:
    # Why the last run could not use its messages.
    problem: str | None = None
    # Another pipeline that pulls from the subscription.
    shared_with: str | None = None
    # How many files the last listing by relist= found that no message had announced.
    missed: int = 0

    def to_json(self) -> dict[str, Any] | None:
        return {name: value for name, value in asdict(self).items() if value} or None
