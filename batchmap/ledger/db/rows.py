"""Conditions on rows and changes to them, which several of the ledger's operations share."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Column, Text, and_, bindparam, exists, func, literal, or_, select, union_all
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.ledger.db.database import NotFound, Row, update_where, values_where
from batchmap.ledger.db.dialects import (
    among,
    among_parameter,
    built_once,
    clock,
    inline,
    insert_if_absent,
    insert_many,
    is_sqlite,
    packed,
    update_many,
    update_rows,
)
from batchmap.ledger.db.schema import Utc, events, executions, items, looks, pipelines, runs, sources, todos
from batchmap.model import Doubt, Execution, Interval, Item, Reason, Run, State
from batchmap.policy.new_versions import FRESH_START as FRESH_START
from batchmap.policy.new_versions import OUT_OF_QUEUE as OUT_OF_QUEUE
from batchmap.sources.archive import SHORTEST_WAIT
from batchmap.sources.spec import SourceSpec
from batchmap.text import storable

# The `listing` of an imported key whose version no listing has supplied yet.
NEVER_LISTED = 0
# The `lane_id` of an item whose lane the next claim must find, and of one that waits for a companion.
NO_LANE, BEFORE_ANY_LANE = 0, -1
# The concatenation keeps the planner off the queue's indexes, which hold the whole backlog.
IS_PENDING = items.c.state + inline("") == inline(State.PENDING)
# For `found_at`, in any update that changes `queued_at`.
FIRST_QUEUED_AT = func.coalesce(items.c.found_at, items.c.queued_at)
UNFINISHED = (State.PENDING, State.RUNNING, State.FAILED)
_MANY_KEYS = 20_000
# What an Item is built from, besides its version.
ITEM_COLUMNS = (items.c.key, items.c.size, items.c.scope, items.c.interval_start, items.c.interval_end)
# After this a to-do is taken from a run that may still live. Two runs at one to-do do no harm.
LEASE = timedelta(hours=1)
# A job finished the very version that was last listed, and it has not been moved or deleted.
MAY_BE_TIDIED = and_(
    items.c.state == inline(State.DONE),
    items.c.version == items.c.claimed_version,
    items.c.reason.is_(None),
    items.c.tidied_at.is_(None),
)
IS_DELETED = and_(items.c.tidied_at.is_not(None), items.c.moved_to.is_(None))
# The to-do is for the last time that the item was done.
IS_CURRENT = and_(todos.c.item_id == items.c.id, todos.c.done_at == items.c.updated_at)


class Event(NamedTuple):
    """A row of an item's history. The fields are named after the columns."""

    item_id: int
    kind: str
    version: str
    size: int
    detail: str | None = None
    seconds: float | None = None
    result: str | None = None
    output: str | None = None


def lock_pipeline(conn: Connection, name: str) -> Row:
    """The pipeline's row, created if need be, with the database's time as `now`.

    One lock for each pipeline is what keeps claims apart and caps true; SKIP LOCKED alone does neither.
    """
    if (row := conn.execute(_locking_query(conn), {"name": name}).first()) is None:
        conn.execute(insert_if_absent(conn, pipelines).values(name=name))
        row = conn.execute(_locking_query(conn), {"name": name}).one()
    return row


def known_pipeline(conn: Connection, name: str) -> Row:
    """Like `lock_pipeline`, but it takes no lock and creates nothing."""
    query = select(pipelines, clock(conn)).where(pipelines.c.name == storable(name))
    if (row := conn.execute(query).first()) is None:
        known = ", ".join(pipeline_names(conn))
        raise NotFound(
            f"The ledger has no pipeline {name[:120]!r}. "
            + (f"It has: {known}." if known else "None has run with this ledger yet.")
        )
    return row


def id_of(name: str) -> ColumnElement[int]:
    """A pipeline's id, for use in a query."""
    return select(pipelines.c.id).where(pipelines.c.name == name).scalar_subquery()


def pipeline_names(conn: Connection) -> list[str]:
    return sorted(values_where(conn, pipelines.c.name))


def lock_known(conn: Connection, name: str) -> Row:
    return lock_pipeline(conn, known_pipeline(conn, name).name)


def update_pipeline(conn: Connection, pipeline: Row, **values: object) -> None:
    if changed := {name: value for name, value in values.items() if getattr(pipeline, name) != value}:
        update_where(conn, pipelines, pipelines.c.id == pipeline.id, **changed)


def find_run(conn: Connection, pipeline_id: int, run: Run) -> Row | None:
    return conn.execute(
        select(runs).filter_by(pipeline_id=pipeline_id, name=run.id, dag_id=run.dag_id)
    ).first()


def as_run(row: Row) -> Run:
    return Run(row.name, row.dag_id, process=row.process)


def record_run(conn: Connection, pipeline: Row, run: Run, **values: object) -> int:
    """Create or update the run's row, and return its id."""
    if (row := find_run(conn, pipeline.id, run)) is not None:
        update_where(conn, runs, runs.c.id == row.id, process=run.process, **values)
        return int(row.id)
    start, end = run.interval or (None, None)
    new = {
        "pipeline_id": pipeline.id,
        "dag_id": run.dag_id,
        "name": run.id,
        "process": run.process,
        "started_at": pipeline.now,
        "interval_start": start,
        "interval_end": end,
    }
    return int(conn.execute(runs.insert(), new | values).inserted_primary_key[0])  # type: ignore[index]


def in_state(pipeline: Row, state: State) -> tuple[ColumnElement[bool], ...]:
    return items.c.pipeline_id == pipeline.id, items.c.state == inline(state)


def for_reason(pipeline: Row, reason: Reason) -> tuple[ColumnElement[bool], ...]:
    return items.c.pipeline_id == pipeline.id, items.c.reason == inline(reason)


def in_doubt(pipeline: Row, doubt: Doubt) -> tuple[ColumnElement[bool], ...]:
    return items.c.pipeline_id == pipeline.id, items.c.doubt == inline(doubt)


def with_keys(conn: Connection, pipeline_id: int | None, keys: Collection[str]) -> ColumnElement[bool]:
    """The rows of these keys in any scope. Each kind of scope has its own index."""
    own = (items.c.pipeline_id == pipeline_id, among(conn, items.c.key, keys))
    scopes = (items.c.scope == inline(""), items.c.scope > inline(""))
    if len(keys) > _MANY_KEYS and not is_sqlite(conn):  # PostgreSQL then does better with one scan.
        return and_(*own, or_(*scopes))
    return items.c.id.in_(union_all(*(select(items.c.id).where(*own, scope) for scope in scopes)))


def item_columns(names: str) -> list[Column[Any]]:
    return [items.c[name] for name in names.split()]


def load_items(conn: Connection, ids: Sequence[int], *columns: Column[Any]) -> list[Row]:
    """The rows of `ids`, in that order."""
    if not ids:
        return []
    found = {row[0]: row for row in conn.execute(_select(conn, *columns), {"ids": packed(conn, ids)}).all()}
    return [found[each] for each in ids]


def members_of(conn: Connection, execution: Execution) -> list[int]:
    """The ids of its items, in the manifest's order."""
    return list(conn.scalars(select(executions.c.members).filter_by(token=execution.token)).one())


def output_addresses(key: str) -> list[str]:
    """What the `output` of the item that made this file may be: the file, or a folder around it."""
    return [key, *(key[: slash.end()] for slash in re.finditer("/", key))]


def makers_of(conn: Connection, keys: Collection[str]) -> dict[str, list[Row]]:
    """For each file, the items of any pipeline whose output it is."""
    query = select(items.c.id, items.c.pipeline_id, items.c.output, items.c.updated_at).where(
        items.c.pipeline_id.in_(select(pipelines.c.id)),
        items.c.output.is_not(None),
        among(conn, items.c.output, {address for key in keys for address in output_addresses(key)}),
    )
    by_output = defaultdict(list)
    for row in conn.execute(query) if keys else ():
        by_output[row.output].append(row)
    return {key: [row for each in output_addresses(key) for row in by_output.get(each, ())] for key in keys}


def update_items(conn: Connection, pipeline: Row, ids: Collection[int], **values: object) -> None:
    update_rows(conn, items, ids, **{"updated_at": pipeline.now, **values})


def hold_items(conn: Connection, pipeline: Row, members: Mapping[int, Collection[int]]) -> None:
    """Give each batch its items, at the version last seen."""
    holders = {id_: {"batch_id": batch} for batch, ids in members.items() for id_ in ids}
    update_many(
        conn, items, holders, state=State.RUNNING, claimed_version=items.c.version, updated_at=pipeline.now
    )


def add_events(
    conn: Connection,
    pipeline: Row,
    rows: Sequence[Event],
    token: str | None = None,
    release: str | None = None,
) -> None:
    shared = {"pipeline_id": pipeline.id, "at": pipeline.now, "token": token, "release": release}
    insert_many(conn, events, Event._fields, rows, shared)


def mark_gone(conn: Connection, pipeline: Row, rows: Sequence[Row]) -> None:
    """Only a listing that starts after this may bring the items back."""
    gone = OUT_OF_QUEUE | {"state": State.GONE, "listing": pipeline.listings, "error": None}
    update_items(conn, pipeline, [row.id for row in rows], **gone, before_requeue=None)
    add_events(conn, pipeline, [Event(row.id, State.GONE, row.version, row.size) for row in rows])


def record_action(
    conn: Connection, pipeline: Row, kind: str, ids: list[int], actor: str, reason: str | None
) -> None:
    history: dict[str, Any] = {
        "pipeline_id": items.c.pipeline_id,
        "item_id": items.c.id,
        "version": items.c.version,
        "size": items.c.size,
        "at": literal(pipeline.now, Utc),
        "kind": literal(kind),
        "actor": literal(storable(actor)),
        "detail": literal(storable(reason) if reason else None, Text),
    }
    rows = select(*history.values()).where(among(conn, items.c.id, ids))
    conn.execute(events.insert().from_select(list(history), rows))


def signed(actor: str, reason: str | None) -> str:
    return storable(f"by {actor}: {reason}" if reason else f"by {actor}.")


def as_item(row: Row, version: str, imported: bool = False) -> Item:
    """From a row that starts with the id and ITEM_COLUMNS. By position, which is several times as fast."""
    _, key, size, scope, start, end = row[:6]
    return Item(key, version, size, scope, Interval(start, end) if start else None, imported)


def uses_events(pipeline: Row) -> bool:
    return "subscription" in (pipeline.source or {})


def schedule_rechecks(conn: Connection, pipeline: Row, due: Mapping[str, datetime]) -> None:
    """With events=: have each name read again at its time, since no further message may announce it."""
    if due and uses_events(pipeline):
        conn.execute(looks.delete().where(looks.c.pipeline_id == pipeline.id, among(conn, looks.c.key, due)))
        shared = {"pipeline_id": pipeline.id, "listing": pipeline.listings}
        insert_many(conn, looks, ("key", "due_at"), list(due.items()), shared)


def is_held(pipeline: Row) -> ColumnElement[bool]:
    """A run is working on the to-do, and its lease has not expired."""
    return and_(todos.c.run_id.is_not(None), todos.c.tried_at > pipeline.now - LEASE)


def is_in_place(pipeline: Row) -> ColumnElement[bool]:
    """The item's file was not moved or deleted, and no run is doing that. Only then can it run again."""
    under_way = select(todos.c.item_id).where(todos.c.pipeline_id == pipeline.id, is_held(pipeline))
    is_leaving = and_(items.c.state == inline(State.DONE), items.c.id.in_(under_way))
    return and_(items.c.tidied_at.is_(None), ~is_leaving)


def add_todos(conn: Connection, pipeline: Row, ids: Collection[int]) -> None:
    """Give a to-do to each of the items that may be tidied and has no current one."""
    current = select(items.c.id).where(IS_CURRENT).correlate(todos).exists()
    conn.execute(
        todos.delete().where(among(conn, todos.c.item_id, ids), todos.c.tried_at.is_(None), ~current)
    )
    columns = (items.c.pipeline_id, items.c.id, items.c.version, items.c.size, items.c.updated_at)
    rows = select(*columns, literal(pipeline.now, Utc)).where(
        among(conn, items.c.id, ids), MAY_BE_TIDIED, ~exists().where(IS_CURRENT)
    )
    conn.execute(
        todos.insert().from_select(["pipeline_id", "item_id", "version", "size", "done_at", "since"], rows)
    )


def follow_source(conn: Connection, pipeline: Row, spec: SourceSpec) -> None:
    """Adapt the to-dos to an edit of the DAG. A to-do that was tried stays, since it may have a file to put back."""
    update_pipeline(conn, pipeline, tidy_scan="" if spec.tidies else None)
    before, untried = SourceSpec.from_json(pipeline.source), todos.c.tried_at.is_(None)
    if before.tidies and not spec.tidies:
        conn.execute(todos.delete().where(todos.c.pipeline_id == pipeline.id, untried))
    if spec.delete_after and before.delete_after is None:
        update_where(conn, todos, todos.c.pipeline_id == pipeline.id, since=pipeline.now)
    if before.written != spec.written or (spec.delete_after or 0) < (before.delete_after or math.inf):
        update_where(conn, sources, sources.c.pipeline_id == pipeline.id, deleting_since=None)


def due_at(conn: Connection, pipeline: Row, source: SourceSpec) -> Callable[[datetime], datetime]:
    """From a to-do's `since` to when its file may go. Any edit that could make more deletions due gives a week."""
    if source.delete_after is None:
        return lambda since: since
    told: datetime = (
        conn.scalar(select(sources.c.deleting_since).filter_by(pipeline_id=pipeline.id, key=source.key))
        or pipeline.now
    )
    wait = timedelta(seconds=source.delete_after)
    return lambda since: max(since + wait, max(since, told) + SHORTEST_WAIT)


@built_once
def _locking_query(conn: Connection) -> Select[Any]:
    query = select(pipelines, clock(conn)).where(pipelines.c.name == bindparam("name"))
    return query if is_sqlite(conn) else query.with_for_update(key_share=True)


@built_once
def _select(conn: Connection, *columns: Column[Any]) -> Select[Any]:
    return select(items.c.id, *columns).where(among_parameter(conn, items.c.id, bindparam("ids", type_=Text)))
