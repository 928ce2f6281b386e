"""A listing from its start to its end: its number, its source's row, and comparing its pages with the ledger.

It also has what guards a source's first listing, and the roll call. That finds the companions and waiting files
which a whole listing did not show, since no launch would ever notice that those were deleted.
"""

from __future__ import annotations

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import compress
from operator import ne
from typing import Any

from sqlalchemy import Table, Text, bindparam, case, cast, func, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.errors import LargeBacklog
from batchmap.ledger.db.database import Row, count_rows, update_where, values_where
from batchmap.ledger.db.dialects import among_keys, inline, update_rows
from batchmap.ledger.db.rows import (
    FRESH_START,
    IS_PENDING,
    NO_LANE,
    OUT_OF_QUEUE,
    follow_source,
    for_reason,
    in_state,
    lock_pipeline,
    mark_gone,
    record_run,
    update_items,
    update_pipeline,
)
from batchmap.ledger.db.schema import companions, items, sources
from batchmap.ledger.work.companions import AFTER_ANY_TEXT, awaiting, known_companions, set_apart
from batchmap.ledger.work.lanes import in_chunks, sort_some
from batchmap.model import Discovery, Mismatch, Period, Reason, Run, State
from batchmap.policy.definition import Definition
from batchmap.sources.patterns import Pattern
from batchmap.sources.spec import SourceSpec
from batchmap.text import storable
from batchmap.text.times import parse_moment

# A name whose file was moved or deleted has no known version.
_VERSION = case((items.c.tidied_at.is_(None), items.c.version), else_=inline("")).label("version")
_IN_RANGE = (
    select(items.c.key, _VERSION)
    .where(
        items.c.pipeline_id == bindparam("pipeline"),
        items.c.scope == bindparam("scope"),
        # Not BETWEEN, where PostgreSQL takes no COLLATE: some drivers add one to each parameter.
        items.c.key >= bindparam("first"),
        items.c.key <= bindparam("last"),
        items.c.state != inline(State.GONE),
    )
    .order_by(items.c.key)
    .limit(bindparam("most"))
    .subquery()
)
# One JSON object for the page: a Python row for each key would take longer than the listing itself.
_KNOWN_IN_RANGE = {
    dialect: select(cast(aggregate(_IN_RANGE.c.key, _IN_RANGE.c.version), Text))
    for dialect, aggregate in (("sqlite", func.json_group_object), ("postgresql", func.json_object_agg))
}
_IDS_A_BLOCK = 1024
_ROWS_A_READ = 10_000
log = logging.getLogger(__name__)
MOST_RUNS_UNASKED = 100
BEFORE_CUTOFF = OUT_OF_QUEUE | {
    "state": State.SKIPPED,
    "error": "Older than start_from.",
    "reason": Reason.CUTOFF,
}
_SOURCES_REMEMBERED = 20


@dataclass(frozen=True)
class Listing:
    """One pass over a source."""

    pipeline: str
    pipeline_id: int
    source_id: int
    number: int
    started_at: datetime
    run: Run | None
    run_row: int | None
    definition: Definition
    period: Period
    # Older files are skipped. It applies until a listing that finds anything has completed.
    cutoff: datetime | None
    hints: dict[str, Any]
    # The pattern has found files before, and they are moved or deleted, so finding none is no sign of a typo.
    may_be_empty: bool = False
    # No listing of this source that found anything has completed.
    is_first: bool = False
    # After an edit of the DAG, some waiting items have yet to be sorted into lanes.
    has_unsorted: bool = False

    @property
    def own_items(self) -> tuple[ColumnElement[bool], ...]:
        return items.c.pipeline_id == self.pipeline_id, items.c.scope == self.period.scope


def begin_listing(
    conn: Connection, name: str, definition: Definition, run: Run | None, period: Period
) -> Listing:
    pipeline = lock_pipeline(conn, name)
    update_pipeline(conn, pipeline, listings=pipeline.listings + 1)
    source = adopt_source(conn, pipeline, definition)
    deleting_since = (source.deleting_since or pipeline.now) if definition.source.delete_after else None
    update_rows(
        conn,
        sources,
        [source.id],
        spec=definition.source.to_json(),
        used_at=pipeline.now,
        deleting_since=deleting_since,
    )
    has_unsorted = sort_some(conn, pipeline, definition)
    _apply_start_from(conn, pipeline, source, definition)
    source = _source_row(conn, source.id)
    begun = {"discovered_at": None, "discovery_note": None, "source_id": source.id}
    return Listing(
        pipeline=name,
        pipeline_id=pipeline.id,
        source_id=source.id,
        number=pipeline.listings + 1,
        started_at=pipeline.now,
        run=run,
        run_row=record_run(conn, pipeline, run, **begun) if run else None,
        definition=definition,
        period=period,
        cutoff=None if source.cutoff_closed_at else source.cutoff,
        hints=source.listing_hints or {},
        may_be_empty=definition.source.tidies and bool(source.first_listing_size),
        is_first=not source.first_listing_size,
        has_unsorted=has_unsorted,
    )


def finish_listing(conn: Connection, listing: Listing, found: Discovery, *, whole: bool = True) -> None:
    """Store the proof that the listing reached its end. It is not `whole` if it took only announced names."""
    pipeline, source = lock_pipeline(conn, listing.pipeline), _source_row(conn, listing.source_id)
    if whole:
        update_pipeline(conn, pipeline, listed_at=pipeline.now, unlisted=found.unlisted or None)
    if whole or found.matched:
        is_wrong = isinstance(found.hint, Mismatch)
        update_pipeline(conn, pipeline, no_match=storable(str(found.hint)) if is_wrong else None)
    values = {
        "listing_hints": listing.hints or None,
        "first_listed_at": source.first_listed_at or listing.started_at,
    }
    if found.matched:  # An empty listing, as of an absent mount, says nothing about what is there.
        values["first_listing_size"] = source.first_listing_size or found.matched
        if listing.cutoff == source.cutoff:
            values["cutoff_closed_at"] = source.cutoff_closed_at or pipeline.now
    update_rows(conn, sources, [source.id], **values)
    if listing.run:
        record_run(conn, pipeline, listing.run, discovered_at=pipeline.now, discovery_note=found.note)


def count_items(listing: Listing, keys: Collection[str]) -> int:
    """How many of the listed keys are items, and not just companions."""
    return len(keys) - len(set_apart(listing.definition.source, keys)[1])


def unconfirmed(conn: Connection, listing: Listing, versions: Mapping[str, str]) -> list[str]:
    """The keys of a page that one range scan does not show as known. `recording.record` has the last word on them."""
    alike, no_items = set_apart(listing.definition.source, versions)
    if not alike:
        return _unconfirmed_items(conn, listing, versions)
    known = known_companions(conn, listing.pipeline_id, alike)
    own = {key: version for key, version in versions.items() if key not in no_items}
    news = [key for key in alike if known.get(key) != versions[key]]
    return sorted({*news, *_unconfirmed_items(conn, listing, own)})


class Roll:
    """The rows of one table that a listing should show. Those shown are ticked off in a bitmap of their ids."""

    def __init__(self, table: Table, start: str, *where: ColumnElement[bool]) -> None:
        self.table, self.start, self.where = table, start, where
        self._blocks: dict[int, int] = defaultdict(int)

    def tick(self, ids: Iterable[int]) -> None:
        for id_ in ids:
            self._blocks[id_ // _IDS_A_BLOCK] |= 1 << id_ % _IDS_A_BLOCK

    def unticked(self, rows: Iterable[Row]) -> Iterator[str]:
        return (
            row.key
            for row in rows
            if not self._blocks.get(row.id // _IDS_A_BLOCK, 0) >> row.id % _IDS_A_BLOCK & 1
        )


def roll_of_items(listing: Listing, pattern: Pattern) -> Roll:
    # One that began to wait after the start may have been passed already.
    return Roll(
        items, pattern.prefix, *awaiting(listing.pipeline_id), items.c.updated_at <= listing.started_at
    )


def roll_of_companions(listing: Listing, pattern: Pattern) -> Roll:
    return Roll(
        companions,
        pattern.root,
        companions.c.pipeline_id == listing.pipeline_id,
        companions.c.listing < listing.number,
    )


def ids_on_roll(conn: Connection, roll: Roll, keys: Collection[str]) -> Sequence[int]:
    return values_where(conn, roll.table.c.id, *roll.where, among_keys(conn, roll.table.c.key, keys))


def rows_on_roll(conn: Connection, roll: Roll, after: str | None) -> Sequence[Row]:
    """The next few ids and keys."""
    key = roll.table.c.key
    within = (key >= roll.start if after is None else key > after, key < roll.start + AFTER_ANY_TEXT)
    query = select(roll.table.c.id, key).where(*roll.where, *within)
    return conn.execute(query.order_by(key).limit(_ROWS_A_READ)).all()


def keep_only(conn: Connection, listing: Listing, listed: Container[str]) -> None:
    """Mark the interval's pending values as gone unless they were `listed`. Other intervals keep theirs."""
    pipeline = lock_pipeline(conn, listing.pipeline)
    rows = conn.execute(
        select(items.c.id, items.c.key, items.c.version, items.c.size).where(
            *listing.own_items, IS_PENDING, items.c.listing < listing.number
        )
    )
    mark_gone(conn, pipeline, [row for row in rows if row.key not in listed])


def adopt_source(conn: Connection, pipeline: Row, definition: Definition) -> Row:
    """Make today's source the pipeline's own. Returns its row, which is created if need be."""
    spec = definition.source
    if pipeline.source != spec.to_json():
        update_pipeline(conn, pipeline, source=spec.to_json(), relisted_at=None, events_trouble=None)
        follow_source(conn, pipeline, spec)
        # Another source may replace versions, so `Results` must read from the start if it comes back.
        update_where(conn, sources, sources.c.pipeline_id == pipeline.id, position=None)
        if not spec.reruns_overwrites:  # Each was done before it changed, and changes no longer count.
            finished = OUT_OF_QUEUE | {"state": State.DONE, "error": None, "updated_at": pipeline.now}
            number = pipeline.results_made + 1
            if update_where(
                conn, items, *for_reason(pipeline, Reason.REWRITTEN), **finished, result_number=number
            ):
                update_pipeline(conn, pipeline, results_made=number)
    own = select(sources).where(sources.c.pipeline_id == pipeline.id)
    if (row := conn.execute(own.where(sources.c.key == spec.key)).first()) is not None:
        return row
    values = {"pipeline_id": pipeline.id, "key": spec.key, "spec": spec.to_json(), "guarded": True}
    last = conn.execute(own.order_by(sources.c.id.desc()).limit(1)).first()
    if last and last.start_from == str(definition.start_from):
        # The old cutoff is kept. Counted from today, an age left in the DAG would skip this week's uploads.
        guarded = last.guarded or (last.first_launch_at is not None and last.start_from != "all")
        values |= {"start_from": last.start_from, "cutoff": last.cutoff, "guarded": guarded}
    conn.execute(sources.insert(), values)
    return conn.execute(own.where(sources.c.key == spec.key)).one()


def familiar(conn: Connection, pipeline: Row) -> Callable[[str, str, str], bool]:
    """Tells the items that an earlier, launched source selects. For them, an edit of the pattern changes nothing."""
    launched = select(sources.c.spec).where(
        sources.c.pipeline_id == pipeline.id, sources.c.first_launch_at.is_not(None)
    )
    stored = conn.execute(launched.order_by(sources.c.id.desc()).limit(_SOURCES_REMEMBERED)).scalars()
    specs = list(map(SourceSpec.from_json, stored))
    return lambda key, version, scope: any(spec.selects(key, version, scope) for spec in specs)


def refuse_a_surprise_backlog(
    conn: Connection, pipeline: Row, source: Row, definition: Definition, files_per_run: int
) -> None:
    most = MOST_RUNS_UNASKED * files_per_run
    if source.first_launch_at or not source.guarded or (source.first_listing_size or math.inf) <= most:
        return
    pending = in_state(pipeline, State.PENDING)
    if count_rows(conn, items, *pending) <= most:
        return
    if (waiting := sum(map(len, _newcomers(conn, pipeline, definition, *pending)))) > most:
        anew = " Its present value was given for another source, so change it." if source.start_from else ""
        raise LargeBacklog(
            f"The first listing found {waiting:,} files, which would take {math.ceil(waiting / files_per_run):,} "
            "runs. Nothing was launched.",
            f"'all' to process every file, or an age such as '3h' or a time to skip the older ones.{anew}",
        )


def _source_row(conn: Connection, source_id: int) -> Row:
    return conn.execute(select(sources).where(sources.c.id == source_id)).one()


def _apply_start_from(conn: Connection, pipeline: Row, source: Row, definition: Definition) -> None:
    start_from = definition.start_from
    if start_from is None or str(start_from) == source.start_from:
        return
    if source.first_launch_at:
        log.warning("start_from= has no effect after the first launch. Use `batchmap skip` or `requeue`.")
        return
    cutoff = None if start_from == "all" else parse_moment(start_from, "start_from=", pipeline.now)
    if cutoff and source.first_listed_at:
        # The cutoff is for what was already there. A value such as now() would otherwise skip each new file in turn.
        cutoff = min(cutoff, source.first_listed_at)
    update_rows(conn, sources, [source.id], start_from=str(start_from), guarded=False)
    if cutoff == source.cutoff and source.cutoff_closed_at:
        return
    update_rows(conn, sources, [source.id], cutoff=cutoff, cutoff_closed_at=None)
    if cutoff != source.cutoff:
        update_pipeline(conn, pipeline, relisted_at=None)
    for ids in _newcomers(conn, pipeline, definition, *for_reason(pipeline, Reason.CUTOFF)):
        update_items(conn, pipeline, ids, lane_id=NO_LANE, **FRESH_START)
    if cutoff:
        older = (*in_state(pipeline, State.PENDING), items.c.modified_at < cutoff)
        for ids in _newcomers(conn, pipeline, definition, *older):
            update_items(conn, pipeline, ids, **BEFORE_CUTOFF)


def _unconfirmed_items(conn: Connection, listing: Listing, versions: Mapping[str, str]) -> list[str]:
    if not versions:
        return []
    bounds = {
        "pipeline": listing.pipeline_id,
        "scope": listing.period.scope,
        "first": min(versions),
        "last": max(versions),
        # The limit keeps a sparse listing from scanning every deleted file between its keys.
        "most": 4 * len(versions),
    }
    known = json.loads(conn.scalar(_KNOWN_IN_RANGE[conn.dialect.name], bounds) or "{}")
    if known == versions:
        return []
    return list(compress(versions, map(ne, versions.values(), map(known.get, versions))))


def _newcomers(
    conn: Connection, pipeline: Row, definition: Definition, *where: ColumnElement[bool]
) -> Iterator[list[int]]:
    """The ids of the items that today's source selects and no earlier, launched one does."""
    is_familiar, selects = familiar(conn, pipeline), definition.source.selects
    for rows in in_chunks(conn, (items.c.key, items.c.version, items.c.scope), *where):
        yield [
            r.id
            for r in rows
            if selects(r.key, r.version, r.scope) and not is_familiar(r.key, r.version, r.scope)
        ]
