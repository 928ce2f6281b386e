"""What the ledger has learnt of each route's job: whether it writes receipts, starts, and works."""

from __future__ import annotations

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.ledger.db.database import Row, rows_where, update_where
from batchmap.ledger.db.dialects import among
from batchmap.ledger.db.rows import UNFINISHED, Event, add_events, for_reason, in_doubt, update_items
from batchmap.ledger.db.schema import items, lanes, routes, todos
from batchmap.model import Doubt, Reason, State


def route_rows(conn: Connection, pipeline: Row) -> dict[str, Row]:
    return {row.name: row for row in rows_where(conn, routes, routes.c.pipeline_id == pipeline.id)}


def is_troubled(route: Row) -> bool:
    return bool(route.broken_since or route.stall)


def route_row(conn: Connection, pipeline: Row, name: str) -> Row:
    if name not in (known := route_rows(conn, pipeline)):
        conn.execute(routes.insert(), {"pipeline_id": pipeline.id, "name": name})
        known = route_rows(conn, pipeline)
    return known[name]


def update_route(conn: Connection, route: Row, **values: object) -> None:
    if changed := {name: value for name, value in values.items() if getattr(route, name) != value}:
        conn.execute(
            routes.update().filter_by(pipeline_id=route.pipeline_id, name=route.name).values(changed)
        )


def forget_other_routes(conn: Connection, pipeline: Row, names: Collection[str]) -> None:
    """End the outages of routes that the DAG no longer has, since no success will ever end them."""
    for route in route_rows(conn, pipeline).values():
        if route.name not in names:
            end_outage(conn, pipeline, route)
            update_route(conn, route, streak=None, broken_since=None, stall=None)


def trust_exit_codes(conn: Connection, pipeline: Row, names: Collection[str]) -> None:
    """These routes have receipts=False. What they finished before that was set may be deleted, after a new wait."""
    if names:
        elsewhere = select(lanes.c.id).where(lanes.c.pipeline_id == pipeline.id, lanes.c.route.not_in(names))
        unproven = (*in_doubt(pipeline, Doubt.UNPROVEN), items.c.lane_id.not_in(elsewhere))
        update_where(
            conn, todos, todos.c.item_id.in_(select(items.c.id).where(*unproven)), since=pipeline.now
        )
        update_where(conn, items, *unproven, doubt=None)


def begin_outage(conn: Connection, pipeline: Row, streak: Collection[int]) -> None:
    """Give the items of `streak` their attempts back: the failures that revealed the outage were part of it."""
    _give_attempts_back(
        conn, pipeline, Reason.OUTAGE, among(conn, items.c.id, streak), items.c.error.is_not(None)
    )


def end_outage(conn: Connection, pipeline: Row, route: Row) -> None:
    """Give back the attempts that the outage used. It does use them, or ten bad files would be retried for ever."""
    if route.broken_since:
        elsewhere = select(lanes.c.id).where(lanes.c.pipeline_id == pipeline.id, lanes.c.route != route.name)
        _give_attempts_back(
            conn, pipeline, None, *for_reason(pipeline, Reason.OUTAGE), items.c.lane_id.not_in(elsewhere)
        )


def _give_attempts_back(
    conn: Connection, pipeline: Row, reason: Reason | None, *where: ColumnElement[bool]
) -> None:
    found = conn.execute(
        select(items.c.id, items.c.state, items.c.attempts, items.c.version, items.c.size).where(*where)
    )
    rows = [row for row in found if row.state in UNFINISHED]
    update_items(conn, pipeline, [row.id for row in rows], attempts=0, reason=reason)
    waiting = [row.id for row in rows if row.state != State.RUNNING]
    update_items(conn, pipeline, waiting, state=State.PENDING, retry_at=pipeline.now)
    add_events(conn, pipeline, [Event(r.id, "pardoned", r.version, r.size) for r in rows if r.attempts])
