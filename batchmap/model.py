"""Plain values shared by every layer."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, IntEnum, StrEnum, auto
from typing import Any, NamedTuple

from batchmap.errors import ConfigError
from batchmap.text import unquoted

NAME = re.compile(r"[\w-]{1,100}")
# The version of a value from a list.
UNVERSIONED = "-"
# For asking whether a companion is there, whatever its version.
ANY_VERSION = "*"
# PostgreSQL indexes about 2,700 bytes.
LONGEST_KEY = 2000
# A pipeline or DAG that has not run for this long is no longer in use. It is over a month, for monthly ones.
PATIENCE = timedelta(days=35)
# Starts the variables that hold the login for a source's server, such as BATCHMAP_SOURCE_PASSWORD.
LOGIN_PREFIX = "BATCHMAP_SOURCE_"
DEFAULT_ROUTE = ""
# Starts the route of a value that has a task of its own. A route's name has no colon.
ITEM_ROUTE = "item:"
# No file's version is like it: those start with a digit or, in S3, hold an @.
_RESULT_VERSION = re.compile(rf"result\.({NAME.pattern})\.\d+")


def result_version(pipeline: str, number: int) -> str:
    """The version of an item from `Results`."""
    return f"result.{pipeline}.{number}"


def maker_of(version: str) -> str | None:
    """The pipeline that a `result_version` names. None for any other version."""
    return found[1] if (found := _RESULT_VERSION.fullmatch(version)) else None


def item_route(key: str) -> str:
    return ITEM_ROUTE + key


def job_of(route: str) -> str:
    """The route whose runner a batch goes to."""
    return DEFAULT_ROUTE if route.startswith(ITEM_ROUTE) else route


def short_name(handle_or_token: str) -> str:
    return handle_or_token.rpartition("/")[2]


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise ConfigError(f"The pipeline's name is {name!r}. Use up to 100 letters, digits, _ and -.")


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"
    GONE = "gone"


class Reason(StrEnum):
    """Why an item is in its state, where that matters later."""

    CUTOFF = "cutoff"
    OUTSIDE = "outside"
    OUTPUT = "output"
    OUTAGE = "outage"
    BLOCKED = "blocked"
    LATER = "later"
    REWRITTEN = "rewritten"
    # It counts as done, though the job that was given it did not finish this file.
    UNPROCESSED = "unprocessed"


class Priority(IntEnum):
    """The lowest number goes first."""

    HIGH = -1
    NORMAL = 0
    LOW = 1

    @classmethod
    def parse(cls, typed: str | None) -> Priority | None:
        word = "" if typed is None else unquoted(typed).upper()
        if word and word not in cls.__members__:
            raise ConfigError(f"{str(typed)[:40]!r} is not a priority. Use high, normal or low.")
        return cls[word] if word else None

    @property
    def word(self) -> str:
        return self.name.lower()


class Interval(NamedTuple):
    start: datetime
    end: datetime


class Tick(NamedTuple):
    """The dates of a run, which need not have taken place."""

    date: datetime
    interval: Interval | None = None
    on_schedule: bool = False


class Period(NamedTuple):
    """The part of a source that belongs to one run."""

    # A key is processed once within each scope. Only a list has any but the empty one.
    scope: str = ""
    interval: Interval | None = None
    # For a dated pattern: what it becomes at that tick.
    pattern: str | None = None
    tick: Tick | None = None


@dataclass(frozen=True)
class Run:
    """One pass over a pipeline: a DAG run, or a call of `Pipeline.run`."""

    id: str
    dag_id: str = ""
    interval: Interval | None = None
    # Outside Airflow, "pid@machine": a run whose process has died has ended.
    process: str | None = None


class TaskRef(NamedTuple):
    """The Airflow task instance that waits for a batch."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int


@dataclass(frozen=True, slots=True)
class Item:
    """One version of one file."""

    key: str
    version: str
    size: int
    scope: str = ""
    interval: Interval | None = None
    # It was imported as done, and has published no output since.
    imported: bool = field(default=False, compare=False)
    # From `Results`: the earlier pipeline's result, as JSON, and the address of its output.
    result: str | None = field(default=None, compare=False)
    output: str | None = field(default=None, compare=False)

    @property
    def result_of(self) -> str | None:
        """From `Results`: the earlier pipeline's name."""
        return maker_of(self.version)

    def idempotency_key(self, pipeline: str) -> str:
        identity = json.dumps([pipeline, self.scope, self.key, self.version])
        return hashlib.sha256(identity.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Batch:
    """The items that one job is to process."""

    id: str
    items: list[Item]


class Listed(NamedTuple):
    key: str
    version: str
    size: int
    modified: datetime


class Page(NamedTuple):
    """Neighbouring keys of a listing. Most are already known, so details are parsed on demand."""

    versions: Mapping[str, str]
    describe: Callable[[str], Listed]
    # For each entry that could not be listed, a sentence that names it and the remedy.
    unlisted: Sequence[str] = ()
    # How many matching files are left out because they are still being written.
    unready: int = 0
    # How many are left out because the ledger is known to have them.
    known: int = 0


class Mismatch(str):
    """The hint for a pattern that matches none of the files in its own folder. An empty folder's is plain text."""


@dataclass
class Discovery:
    """What one listing found."""

    matched: int = 0
    new: int = 0
    skipped: int = 0
    too_young: int = 0
    hint: str | None = None
    # A sentence for each of the first few entries that could not be listed or recorded.
    unlisted: list[str] = field(default_factory=list)
    # With events=: how many messages were taken, and how many of them were of no use, by the reason.
    messages: int = 0
    dropped: Counter[str] = field(default_factory=Counter)

    def add(self, part: Discovery) -> None:
        self.matched += part.matched
        self.new += part.new
        self.skipped += part.skipped

    @property
    def note(self) -> str | None:
        young = (
            f"Left for later, as younger than min_age= or not finalized by their writer: {self.too_young:,}."
        )
        return " ".join(filter(None, [young if self.too_young else self.hint, self.dropped_note])) or None

    @property
    def dropped_note(self) -> str:
        reasons = ", ".join(f"{number:,} {why}" for why, number in sorted(self.dropped.items()))
        return reasons and f"Messages dropped: {reasons}."


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    NEVER_STARTED = "never started"
    REFUSED = "refused"
    LOST = "lost"
    UNPROVEN = "unproven"
    UNKNOWN = "unknown"


# The job ran and was not stopped from outside, so what it left unfinished may be a file's fault.
BLAMEWORTHY = (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.TIMED_OUT)


class CancelReason(StrEnum):
    PERSON = "cancelled by a person"
    TASK_FAILED = "its task failed"
    DEADLINE = "its deadline passed"
    ABANDONED = "its run ended before the launch"


class Handle(NamedTuple):
    """How a runner finds an execution again, and where a person can see it."""

    name: str
    url: str | None = None
    log_url: str | None = None
    # The container image that the execution reports.
    image: str | None = None


@dataclass(frozen=True)
class Ending:
    """How an execution ended, as its runner tells it."""

    outcome: Outcome
    error: str | None = None
    failed_tasks: Mapping[int, str] = field(default_factory=dict)
    # The job's own output, from a runner that has no log to link to.
    output: str | None = None
    # False if it was stopped while it still waited for a machine.
    started: bool = True
    # When it ended, if the runner can tell. It may be read long afterwards.
    at: datetime | None = None


class RetryPolicy(NamedTuple):
    """What a failure costs. It is stored with each launch, so that anyone can settle it."""

    max_attempts: int
    retry_delay: timedelta


class Phase(Enum):
    """How far an execution has come. Cancelling can be requested in any phase but the last."""

    UNSENT = auto()
    # The launch request went out, and no reply was stored.
    IN_DOUBT = auto()
    LAUNCHED = auto()
    # It was launched, but its service does not know it.
    MISSING = auto()
    ENDED = auto()


class Execution(NamedTuple):
    """One try of a batch on a runner, as the ledger held it at `now`."""

    token: str
    pipeline: str
    batch_id: str
    item_count: int
    runner: Mapping[str, Any]
    now: datetime
    sent_at: datetime | None
    throttles: int
    handle: Handle | None
    deadline: datetime | None
    missing_since: datetime | None
    cancel_reason: CancelReason | None
    outcome: Outcome | None
    error: str | None
    # As its runner says, or else as the ledger has learnt. None while neither knows.
    writes_receipts: bool | None = None

    @property
    def phase(self) -> Phase:
        if self.outcome:
            return Phase.ENDED
        if self.handle:
            return Phase.MISSING if self.missing_since else Phase.LAUNCHED
        return Phase.IN_DOUBT if self.sent_at else Phase.UNSENT


class Fate(StrEnum):
    """What an ended execution proves about one item."""

    DONE = "done"
    GONE = "gone"
    # The job says that there is nothing to do.
    SKIPPED = "skipped"
    FAILED = "failed"
    # No further try could succeed.
    REJECTED = "rejected"
    # The job asks for it to be tried later, through no fault of its own.
    LATER = "later"
    CRASHED = "crashed"
    SUSPECT = "suspect"
    # The worker could not read it or write its output, which is not the file's fault.
    BLOCKED = "blocked"
    UNTOUCHED = "untouched"


AT_FAULT = (Fate.FAILED, Fate.CRASHED)
# A job's own retry leaves these alone.
FINAL = (Fate.DONE, Fate.GONE, Fate.SKIPPED, Fate.REJECTED, Fate.LATER)


class Verdict(NamedTuple):
    fate: Fate
    error: str | None = None
    seconds: float | None = None
    # Of a finished item: its result as JSON, and the address of its output. A folder's ends in a slash.
    result: str | None = None
    output: str | None = None
    # Its output has no bytes.
    empty: bool = False
    # For one that is put off: the seconds to wait.
    delay: float | None = None


class Doubt(StrEnum):
    """Why a finished file may not have been processed after all."""

    # Only an exit code says so, and nobody said that the job writes no receipts.
    UNPROVEN = "unproven"
    EMPTY = "empty"
