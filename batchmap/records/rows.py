"""Plain values that the ledger's queries return, and the same as CSV and JSON."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import UTC, datetime, tzinfo
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any

from batchmap.model import State, short_name
from batchmap.records.checks import Check


@dataclass(frozen=True, slots=True)
class ItemRecord:
    key: str
    state: State
    size: int
    attempts: int
    # The last error, or why it was skipped.
    error: str | None
    modified_at: datetime
    queued_at: datetime
    updated_at: datetime
    # When a waiting item that has failed may run again.
    retry_at: datetime | None
    version: str
    # Empty for files. Otherwise the data interval that this row of the key belongs to.
    scope: str
    # From the last time that it was done.
    result: Any = None
    output: str | None = None
    # For a pending file: the key of the first companion that it lacks.
    awaits: str | None = None
    # Of its latest attempt.
    release: str | None = None
    # high, normal or low. It lasts until the item is finished.
    priority: str = "normal"

    @property
    def wait_note(self) -> str:
        return f"Waits for {self.awaits.rpartition('/')[2]}." if self.awaits else ""


class Finished(dict[str, Any]):
    """One version of an item that a run finished. It is a dict too, so that a task can return it.

    Attributes:
        key: The file's URI or path, or the value.
        version: The version that was processed.
        result: What the handler returned, or the command wrote to `{result}`. None if there was nothing.
        output: The address of its output, or None. A folder's ends in a slash.
        scope: For a value from a list, the data interval that it ran for.
        release: The release that made it, or None.
    """

    key = property(itemgetter("key"))
    version = property(itemgetter("version"))
    result = property(itemgetter("result"))
    output = property(itemgetter("output"))
    scope = property(itemgetter("scope"))
    release = property(itemgetter("release"))


@dataclass(frozen=True)
class ItemPage:
    items: list[ItemRecord]
    # Pass it as `after=` for the next page. None on the last.
    next: int | None


@dataclass(frozen=True)
class Window(ItemPage):
    """A page, and its position in its selection."""

    # The `after=` of the page before, where there are items before. None if that is the first.
    previous: int | None
    # How many selected items come before the page, and how many there are in all.
    before: int
    total: int
    # If not, there are at least `before` and `total`.
    is_exact: bool
    # Of requeue, skip, undo, unskip, prioritize and reset, those that may change something in the whole selection.
    actions: list[str]


@dataclass(frozen=True)
class RunRecord:
    run_id: str
    # Empty outside Airflow.
    dag_id: str
    started_at: datetime
    # Whether discovery and the claim both completed.
    complete: bool
    new: int
    jobs: int
    # Batches that are claimed or launched.
    open_jobs: int
    claimed: int
    done: int
    # What the run itself has not finished, whether or not a later run did.
    unfinished: int
    notes: list[str]


@dataclass(frozen=True)
class ExecutionRecord:
    """One launch of a batch."""

    token: str
    batch_id: str
    # 1 for the batch's first launch.
    number: int
    run_id: str
    dag_id: str
    task_id: str | None
    map_index: int | None
    files: int
    created_at: datetime
    sent_at: datetime | None
    ended_at: datetime | None
    # An `Outcome`, or None while it lives.
    outcome: str | None
    cancel_reason: str | None
    error: str | None
    handle: str | None
    url: str | None
    log_url: str | None
    release: str | None = None
    # When the job itself stopped, if its runner could tell. `ended_at` is when that was recorded.
    finished_at: datetime | None = None
    # The try of the Airflow task whose log tells of it.
    task_try: int | None = None

    @property
    def name(self) -> str:
        return short_name(self.handle or self.token)


@dataclass(frozen=True)
class FailureGroup:
    """Files whose last errors are of one kind."""

    # `Selection(group=...)` selects exactly these files by it.
    id: str
    files: int
    # Out of attempts, and waiting for or in a retry.
    failed: int
    retrying: int
    # In one line, what tells the group from the others. Then the whole error of its example, a recent failure.
    gist: str
    error: str
    example_key: str
    last_at: datetime


@dataclass(frozen=True)
class Point:
    """One step of a series."""

    start: datetime
    arrived: int
    done: int
    # Attempts that failed.
    failures: int
    # Files waiting or running at the step's end.
    backlog: int


@dataclass(frozen=True)
class Pruned:
    """How many rows of history were removed or, as a dry run, would be."""

    events: int
    runs: int
    batches: int
    executions: int


_COLUMNS = [each.name for each in fields(ItemRecord)]


def to_json(value: object) -> str:
    """Dataclasses become objects, and times ISO 8601."""
    return json.dumps(value, default=_plain)


def csv_lines(records: Iterable[ItemRecord], zone: tzinfo = UTC) -> Iterator[str]:
    """A header, then a row for each record. No cell is a formula to a spreadsheet."""
    writer = csv.writer(SimpleNamespace(write=str))  # writerow returns what write does.
    values = attrgetter(*_COLUMNS)
    yield writer.writerow(_COLUMNS)
    for record in records:
        if record.result is not None:
            record = replace(record, result=json.dumps(record.result, ensure_ascii=False))
        yield writer.writerow([_cell(value, zone) for value in values(record)])


def short_release(release: str) -> str:
    """An image with a digest, cut to a form that still selects it. Any other release stays whole."""
    return re.sub(r".*/([^/]+@sha256:[0-9a-f]{12})[0-9a-f]{52}$", r"\1", release)


def needs_guard(text: str) -> bool:
    """Whether it starts as a spreadsheet's formula does, or with the apostrophe that stops one.

    Spaces at either end count too: they may hide a formula, and reading would trim them.
    """
    return text.startswith(tuple("=+-@'")) or text != text.strip()


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Check):
        return {name: getattr(value, name) for name in ("code", "blocks", "title", "since", "detail", "fix")}
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _cell(value: object, zone: tzinfo) -> object:
    if isinstance(value, datetime):
        return value.astimezone(zone).isoformat(" ", "seconds")
    return f"'{value}" if isinstance(value, str) and needs_guard(value) else value
