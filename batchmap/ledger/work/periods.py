"""The periods of a dated pattern: when each is next listed, and which period a file belongs to.

Times here are those of the runs' own intervals, so a backfill, which lies in the past, makes no period due.
A *stray* is an unfinished file whose stored interval is not that of its folder, as after an edit of the pattern.
If its period is not known yet, it is set aside with no interval until a run records that period.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Text, func, literal, select, union_all
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.ledger.db.database import Row, rows_where, values_where
from batchmap.ledger.db.dialects import among, for_each, insert_many, packed, update_many, update_rows
from batchmap.ledger.db.rows import (
    NO_LANE,
    for_reason,
    item_columns,
    load_items,
    lock_pipeline,
    schedule_rechecks,
    update_items,
)
from batchmap.ledger.db.schema import items, periods, runs, sources
from batchmap.ledger.db.seeking import latest_runs_of
from batchmap.ledger.work.companions import AFTER_ANY_TEXT, awaiting
from batchmap.ledger.work.lanes import SET_ASIDE
from batchmap.ledger.work.listings import Listing
from batchmap.model import Discovery, Interval, Period, Reason, State, Tick
from batchmap.sources.patterns import Pattern
from batchmap.storage.paths import address_of
from batchmap.text import storable

# The wait for a period's next listing is this part of the time since the period last changed.
# A run then lists about four more periods for each tripling of history.
_LIST_AFTER = 0.25
_MOST_PERIODS_A_RUN = 1000
# For this long, a file that waits for a companion has its period listed in every run.
_COMPANIONS_EXPECTED = timedelta(days=7)
_STORED = ("pattern", "prefix", "date", "interval_start", "interval_end", "on_schedule", "changed_at")
_COLUMNS = item_columns("key version scope state interval_start interval_end")


class PeriodHistory(NamedTuple):
    """What a run needs in order to work out the periods that no run has recorded."""

    # For a source with no periods yet: those of the pipeline's other sources.
    inherited: list[Period]
    latest_start: datetime | None
    has_run_on_schedule: bool
    # If the pipeline has only run with undated patterns: the start of its first run's interval.
    undated_since: datetime | None
    # The unfinished files that another pattern found.
    unfinished: list[Row]


def period_history(conn: Connection, listing: Listing) -> PeriodHistory:
    # A run with a mistyped year must not hide every gap until then.
    past = select(periods).where(periods.c.date <= listing.started_at)
    if has_periods(conn, source_id=listing.source_id):
        latest = past.filter_by(source_id=listing.source_id).order_by(periods.c.date.desc()).limit(1)
        rows = [row for kind in (True, False) for row in conn.execute(latest.filter_by(on_schedule=kind))]
    else:
        rows = list(conn.execute(past.filter_by(pipeline_id=listing.pipeline_id)))
    first_run = select(func.min(runs.c.interval_start)).where(
        runs.c.pipeline_id == listing.pipeline_id,
        runs.c.source_id != listing.source_id,
        runs.c.discovered_at.is_not(None),
    )
    # The first runs may have been pruned, but the files that they found keep their intervals.
    first_file = select(func.min(items.c.interval_start)).where(items.c.pipeline_id == listing.pipeline_id)
    return PeriodHistory(
        [_as_period(row) for row in rows if row.source_id != listing.source_id],
        max((row.interval_start or row.date for row in rows), default=None),
        any(row.on_schedule for row in rows),
        None if rows else min(filter(None, map(conn.scalar, (first_run, first_file))), default=None),
        _found_by_another_pattern(conn, listing),
    )


def add_periods(conn: Connection, listing: Listing, found: Sequence[Period]) -> list[Period]:
    """Record the new ones and return the others. It needs no lock, so years of periods hold up no other run."""
    known = {row.pattern for row in _rows_of(conn, listing, [period.pattern for period in found])}
    new = [_columns_of(period, listing) for period in found if period.pattern not in known]
    shared = {"pipeline_id": listing.pipeline_id, "source_id": listing.source_id}
    insert_many(conn, periods, _STORED, new, shared, if_absent=True)
    return [period for period in found if period.pattern in known]


def record_periods(
    conn: Connection, listing: Listing, found: Sequence[Period], strays: Collection[Row] = ()
) -> None:
    """Each is due from now until a listing of it completes. `strays` are files with another period's interval."""
    pipeline, changes = lock_pipeline(conn, listing.pipeline), dict[int, dict[str, Any]]()
    add_periods(conn, listing, found)
    stored = {row.pattern: row for row in _rows_of(conn, listing, [period.pattern for period in found])}
    for period in found:
        row, values = stored[period.pattern], dict(zip(_STORED, _columns_of(period, listing), strict=True))
        before = changes.get(row.id, {"date": row.date, "on_schedule": row.on_schedule})
        newer = values if values["date"] >= before["date"] else before
        changes[row.id] = newer | {"on_schedule": before["on_schedule"] or values["on_schedule"]}
    update_many(conn, periods, changes, next_look_at=None)
    # Read again under the lock, since a run may have claimed some.
    current = load_items(conn, [row.id for row in strays], *_COLUMNS)
    rows = [row for row in current if row.state in (State.PENDING, State.FAILED)]
    if listing.definition.dates_files:  # Those that were set aside for want of a period.
        rows += _selected(
            conn, listing, *for_reason(pipeline, Reason.OUTSIDE), items.c.interval_start.is_(None)
        )
    _redate(conn, pipeline, rows, periods_that_may_hold(conn, listing, [address_of(row.key) for row in rows]))


def periods_due(conn: Connection, listing: Listing) -> list[Period]:
    """The periods to list besides the run's own. Those never listed come first, then the latest."""
    own, due_at = select(periods.c.id).filter_by(source_id=listing.source_id), periods.c.next_look_at
    # Each is one range of an index. Joined by OR, they would be tried on every period.
    ways = [own.where(due_at.is_(None)), own.where(due_at <= _time_of(listing.period, listing))]
    if listing.definition.source.ready_when:
        lately = items.c.updated_at > listing.started_at - _COMPANIONS_EXPECTED
        keys = values_where(conn, items.c.key, *awaiting(listing.pipeline_id), lately)
        ids = [
            row.id for row in _holding(conn, listing.pipeline_id, keys) if row.source_id == listing.source_id
        ]
        ways.append(select(periods.c.id).where(among(conn, periods.c.id, ids)))
    due = (
        select(periods)
        .where(periods.c.id.in_(union_all(*ways)), periods.c.pattern != listing.period.pattern)
        .order_by(periods.c.error.is_not(None), periods.c.was_listed, periods.c.date.desc())
    )
    return [_as_period(row) for row in conn.execute(due.limit(_MOST_PERIODS_A_RUN))]


def periods_that_may_hold(
    conn: Connection, listing: Listing, keys: Collection[str], beside: Collection[str] = ()
) -> list[Period]:
    """The periods whose prefix starts one of `keys`, or ends in the folder of one of `beside`. Latest first."""
    rows, prefix = set(_holding(conn, listing.pipeline_id, keys)), periods.c.prefix
    if folders := {key[: key.rfind("/") + 1] for key in beside}:
        within = (prefix >= min(folders), prefix < max(each + AFTER_ANY_TEXT for each in folders))
        # Trimming every character but the slash leaves the folder.
        in_one = func.rtrim(prefix, func.replace(prefix, "/", ""), type_=Text).in_(folders)
        rows.update(rows_where(conn, periods, periods.c.pipeline_id == listing.pipeline_id, *within, in_one))
    latest_first = sorted(rows, key=lambda row: (row.date, row.id), reverse=True)
    return [_as_period(row) for row in latest_first if row.source_id == listing.source_id]


def has_periods(conn: Connection, **of: object) -> bool:
    return conn.execute(select(periods.c.id).filter_by(**of).limit(1)).first() is not None


def record_periods_listed(conn: Connection, listing: Listing, ended: Mapping[str, Discovery | str]) -> None:
    """Set when each period is next due. `ended` has, by pattern, what its listing found or why that failed."""
    lock_pipeline(conn, listing.pipeline)
    now, changes = _time_of(listing.period, listing), dict[int, dict[str, object]]()
    for row in _rows_of(conn, listing, ended):
        if isinstance(found := ended[row.pattern], str):
            changes[row.id] = {"error": storable(found)}
            continue
        changed_at = max(now, row.changed_at or now) if found.new or not row.changed_at else row.changed_at
        next_look_at = max(now + (now - min(changed_at, now)) * _LIST_AFTER, row.next_look_at or now)
        changes[row.id] = {
            "error": None,
            "was_listed": True,
            "changed_at": changed_at,
            "next_look_at": None if found.too_young or found.unlisted else next_look_at,
        }
    update_many(conn, periods, changes)


def watch_for_return(conn: Connection, pipeline: Row, keys: Collection[str]) -> None:
    """Have the next run read these names again. A file that has gone may be replaced, or its mount come back."""
    schedule_rechecks(conn, pipeline, dict.fromkeys(keys, pipeline.now))
    holding = [row.id for row in _holding(conn, pipeline.id, keys)]
    update_rows(conn, periods, holding, next_look_at=None, changed_at=None)


class Strays:
    """Item rows by address. Each period can `take` those that its pattern selects."""

    def __init__(self, rows: Collection[Row]) -> None:
        self.left = {address_of(row.key): row for row in rows}
        self._sorted = sorted(self.left)

    def take(self, period: Period) -> list[Row]:
        pattern = Pattern.parse(str(period.pattern))
        first, last = (bisect_left(self._sorted, pattern.prefix + end) for end in ("", AFTER_ANY_TEXT))
        return [
            self.left.pop(key) for key in self._sorted[first:last] if key in self.left and pattern.takes(key)
        ]


def _found_by_another_pattern(conn: Connection, listing: Listing) -> list[Row]:
    """The unfinished files, if this is the first discovery since an edit."""
    discovered = latest_runs_of(listing.pipeline_id, runs.c.source_id).where(
        runs.c.discovered_at.is_not(None)
    )
    before = conn.scalar(select(sources.c.spec).where(sources.c.id == discovered.limit(1).scalar_subquery()))
    if not listing.definition.dates_files or (before or {}).get("shape") == listing.definition.source.shape:
        return []
    return _selected(
        conn,
        listing,
        items.c.pipeline_id == listing.pipeline_id,
        items.c.state.in_([State.PENDING, State.FAILED]),
    )


def _redate(conn: Connection, pipeline: Row, rows: Collection[Row], periods: Sequence[Period]) -> None:
    """Give each item the interval of the first period that holds it, and set the other pending ones aside."""
    strays, dated = Strays(rows), dict[int, dict[str, object]]()
    for period in periods:
        start, end = period.interval or (None, None)
        dated |= {row.id: {"interval_start": start, "interval_end": end} for row in strays.take(period)}
    update_many(conn, items, dated, lane_id=NO_LANE)
    aside = [row.id for row in rows if row.id in dated and row.state == State.SKIPPED]
    update_items(conn, pipeline, aside, state=State.PENDING, error=None, reason=None)
    waiting = [row.id for row in strays.left.values() if row.state == State.PENDING]
    update_items(conn, pipeline, waiting, interval_start=None, interval_end=None, **SET_ASIDE)


def _rows_of(conn: Connection, listing: Listing, patterns: Collection[str | None]) -> Sequence[Row]:
    return rows_where(
        conn, periods, periods.c.source_id == listing.source_id, among(conn, periods.c.pattern, patterns)
    )


def _holding(conn: Connection, pipeline_id: int, keys: Collection[str]) -> list[Row]:
    """The periods whose prefix starts one of the keys. The cost follows the keys, not the pipeline's history.

    Such a prefix also starts the last prefix that sorts before its key, which the index finds.
    """
    own, prefix = periods.c.pipeline_id == pipeline_id, periods.c.prefix

    def last_before(key: ColumnElement[str]) -> Select[Any]:
        return select(prefix).where(own, prefix <= key).order_by(prefix.desc()).limit(1)

    if not keys:
        return []
    sought = literal(packed(conn, list(map(storable, keys))), Text)
    nearest = conn.scalars(for_each(conn, sought, Text, periods, last_before))
    starts = {each[:end] for each in set(nearest) for end in range(len(each) + 1)}
    rows = rows_where(conn, periods, own, among(conn, prefix, starts))
    of_keys = {key[:length] for length in {len(row.prefix) for row in rows} for key in keys}
    return [row for row in rows if row.prefix in of_keys]


def _columns_of(period: Period, listing: Listing) -> tuple[Any, ...]:
    assert period.pattern and period.tick
    where = period.pattern, Pattern.parse(period.pattern).prefix
    when = period.tick.date, *(period.interval or (None, None)), period.tick.on_schedule
    return *where, *when, _time_of(period, listing)


def _time_of(period: Period, listing: Listing) -> datetime:
    assert period.tick
    end = period.interval.end if period.interval else period.tick.date
    return min(max(period.tick.date, end), listing.started_at)


def _as_period(row: Row) -> Period:
    interval = Interval(row.interval_start, row.interval_end) if row.interval_start else None
    return Period("", interval, row.pattern, Tick(row.date, interval, row.on_schedule))


def _selected(conn: Connection, listing: Listing, *where: ColumnElement[bool]) -> list[Row]:
    selects = listing.definition.source.selects
    return [
        row
        for row in conn.execute(select(items.c.id, *_COLUMNS).where(*where))
        if selects(row.key, row.version, row.scope)
    ]
