"""Keeping each waiting item in the lane that today's definition gives it.

A lane holds the items that may share a batch. It belongs to one layout, so after an edit of the DAG every
item that waits in an older lane is sorted again, or set aside, before anything is claimed.
Items of different priorities never share a batch, so a lane waits once for each priority that it holds.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Integer, bindparam, literal_column, select, union_all
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.chunks import chunks
from batchmap.ledger.db.database import Row
from batchmap.ledger.db.dialects import among, built_once, inline, insert_many, update_many
from batchmap.ledger.db.rows import (
    BEFORE_ANY_LANE,
    NO_LANE,
    OUT_OF_QUEUE,
    for_reason,
    in_state,
    item_columns,
    load_items,
    lock_pipeline,
    update_items,
    update_pipeline,
)
from batchmap.ledger.db.schema import items, lanes
from batchmap.ledger.work.companions import review, unsort_awaiting
from batchmap.model import Priority, Reason, State
from batchmap.policy.definition import NO_SHARE, Definition

SET_ASIDE = OUT_OF_QUEUE | {"state": State.SKIPPED, "error": "Outside the pattern.", "reason": Reason.OUTSIDE}
AGE = (items.c.queued_at, items.c.modified_at, items.c.id)
# The order of the index `batchmap_items_lanes`.
# Items that have not failed have no `retry_at`, and without fair_by= all have one share.
QUEUE_ORDER = (items.c.retry_at, items.c.share, *AGE)
# What a claim reads of an item.
CANDIDATE = (items.c.size, items.c.max_batch, items.c.key, *QUEUE_ORDER)
IS_NEW = items.c.retry_at.is_(None)
WAITS = (items.c.pipeline_id == bindparam("pipeline"), items.c.state == inline(State.PENDING))
_ROWS_A_READ, _A_TURN = 50_000, 2500
_LANE = ("route", "scope", "interval_start")
# What decides an item's lane: its key, size, scope and the start of its interval.
Placed = tuple[str, int, str, datetime | None]


def lanes_of(
    conn: Connection, pipeline: Row, definition: Definition, placed: Collection[Placed]
) -> list[int]:
    """The id of each item's lane, which is created if need be."""
    by_interval, route_of = definition.source.by_interval, definition.route_of
    wanted = [
        (route_of(key, size), scope, start if by_interval else None) for key, size, scope, start in placed
    ]
    if not (distinct := dict.fromkeys(wanted)):
        return []
    own = {"pipeline_id": pipeline.id, "layout": definition.layout}
    starts, column = [start for *_, start in distinct if start], lanes.c.interval_start
    query = (
        select(lanes.c.id, *(lanes.c[name] for name in _LANE))
        .filter_by(**own)
        .where(
            among(conn, lanes.c.scope, {scope for _, scope, _ in distinct}),
            column.between(min(starts), max(starts)) | column.is_(None) if starts else column.is_(None),
        )
    )
    ids = {row[1:]: row.id for row in conn.execute(query)}
    if new := [lane for lane in distinct if lane not in ids]:
        insert_many(conn, lanes, _LANE, new, own)
        ids = {row[1:]: row.id for row in conn.execute(query)}
    return [ids[lane] for lane in wanted]


def waiting_lanes(conn: Connection, pipeline: Row) -> Sequence[Row]:
    """Each lane that holds a pending item, once for each priority.

    `new_since` and `share` are of its first new item, which with fair_by= is the oldest of one share only.
    `retry_at` is when its first retry is due.
    """
    return conn.execute(_waiting_lanes(conn), {"pipeline": pipeline.id}).all()


def in_lane(pipeline: Row, lane: Row) -> tuple[ColumnElement[bool], ...]:
    """The pending items of one of the `waiting_lanes`."""
    return *in_state(pipeline, State.PENDING), items.c.priority == lane.priority, items.c.lane_id == lane.id


def sort_into_lanes(
    conn: Connection, pipeline: Row, definition: Definition, most: int | None = None
) -> Sequence[Row]:
    """Sort the items whose lane is of another layout, or unknown. Returns the `waiting_lanes` as they then stand."""
    if pipeline.layout != definition.layout:
        update_pipeline(conn, pipeline, layout=definition.layout)
        unsort_awaiting(conn, pipeline, definition.source.companions)
        for reason in (Reason.OUTSIDE, Reason.REWRITTEN):
            _sort(conn, pipeline, definition, *for_reason(pipeline, reason))
    waiting = waiting_lanes(conn, pipeline)
    if not (outdated := {lane.id for lane in waiting if lane.layout != definition.layout}):
        return waiting
    # With each priority named, the index leads to the lanes.
    theirs = (items.c.priority.in_(list(map(int, Priority))), among(conn, items.c.lane_id, outdated))
    _sort(conn, pipeline, definition, *in_state(pipeline, State.PENDING), *theirs, most=most)
    return waiting_lanes(conn, pipeline)


def sort_some(conn: Connection, pipeline: Row, definition: Definition) -> bool:
    """Sort few enough that the pipeline's lock is soon free again, and say whether more are left."""
    return any(
        lane.layout != definition.layout for lane in sort_into_lanes(conn, pipeline, definition, _A_TURN)
    )


def sort_more(conn: Connection, name: str, definition: Definition) -> bool:
    """Go on with `sort_some`, unless a run with another definition has taken over."""
    pipeline = lock_pipeline(conn, name)
    return pipeline.layout == definition.layout and sort_some(conn, pipeline, definition)


def in_chunks(
    conn: Connection, columns: Sequence[Any], *where: ColumnElement[bool], most: int | None = None
) -> Iterator[Sequence[Row]]:
    """Rows of the id and `columns`, which the caller may change as it goes."""
    ids = conn.scalars(select(items.c.id).where(*where).limit(most)).all()
    for some in chunks(ids, _ROWS_A_READ):
        yield load_items(conn, some, *columns)


def _sort(
    conn: Connection,
    pipeline: Row,
    definition: Definition,
    *where: ColumnElement[bool],
    most: int | None = None,
) -> None:
    columns = item_columns("key size scope interval_start version state")
    for rows in in_chunks(conn, columns, *where, most=most):
        placed, aside, back, selects = {}, [], [], definition.source.selects
        # By position: this may be the whole backlog.
        for id_, key, size, scope, start, version, state in rows:
            is_aside = state == State.SKIPPED
            if selects(key, version, scope) and not (is_aside and start is None and definition.dates_files):
                placed[id_] = key, size, scope, start
                back += [id_] if is_aside else []
            elif not is_aside:
                aside.append(id_)
        found = zip(lanes_of(conn, pipeline, definition, placed.values()), placed.items(), strict=True)
        # Sorted, since neighbours with the same change are written together.
        moves = sorted((lane, definition.share_of(its[0]), id_) for lane, (id_, its) in found)
        update_many(conn, items, {id_: {"lane_id": lane, "share": share} for lane, share, id_ in moves})
        update_items(conn, pipeline, back, state=State.PENDING, error=None, reason=None)
        update_items(conn, pipeline, aside, **SET_ASIDE, lane_id=NO_LANE, share=NO_SHARE)
        review(conn, pipeline, definition.source.companions, [row[0] for row in rows])


@built_once
def _waiting_lanes(conn: Connection) -> Select[Any]:
    """It hops along the index from lane to lane, so the cost follows neither the backlog nor history."""

    def first(column: Any, *where: ColumnElement[bool], order: Sequence[Any]) -> Any:
        return select(column).where(*WAITS, *where).order_by(*order).limit(1).scalar_subquery()

    def lane_after(priority: Any, lane: Any) -> Any:
        return first(
            items.c.lane_id, items.c.priority == priority, items.c.lane_id > lane, order=[items.c.lane_id]
        )

    numbers = (select(literal_column(str(each.value), Integer).label("priority")) for each in Priority)
    priority = union_all(*numbers).subquery().c.priority
    hops = select(priority, lane_after(priority, BEFORE_ANY_LANE).label("id")).cte("hops", recursive=True)
    hops = hops.union_all(
        select(hops.c.priority, lane_after(hops.c.priority, hops.c.id)).where(hops.c.id.is_not(None))
    )
    own = (items.c.priority == hops.c.priority, items.c.lane_id == hops.c.id)
    return (
        select(
            hops.c.id,
            hops.c.priority,
            *(lanes.c[name] for name in ("layout", "route", "scope", "interval_start", "turns")),
            first(items.c.queued_at, *own, IS_NEW, order=QUEUE_ORDER).label("new_since"),
            first(items.c.share, *own, IS_NEW, order=QUEUE_ORDER).label("share"),
            first(items.c.retry_at, *own, items.c.retry_at.is_not(None), order=QUEUE_ORDER).label("retry_at"),
        )
        .select_from(hops.outerjoin(lanes, lanes.c.id == hops.c.id))
        .where(hops.c.id.is_not(None))
        .order_by(hops.c.priority, hops.c.id)
    )
