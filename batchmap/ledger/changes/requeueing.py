"""Requeueing or skipping the items that a `Selection` names, and undoing either."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import asdict, replace
from itertools import zip_longest
from typing import Any, NamedTuple

from sqlalchemy import JSON, and_, case, func, literal, or_, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.chunks import chunks
from batchmap.errors import ConfigError
from batchmap.ledger.db.database import Row
from batchmap.ledger.db.dialects import among, as_json, from_json, inline, is_sqlite
from batchmap.ledger.db.rows import (
    FRESH_START,
    OUT_OF_QUEUE,
    add_todos,
    is_in_place,
    known_pipeline,
    load_items,
    lock_known,
    record_action,
    signed,
    with_keys,
)
from batchmap.ledger.db.schema import Utc, executions, items, requests
from batchmap.ledger.queries.selecting import IS_IN_LINE, changed_by, conditions, resolved, selected
from batchmap.ledger.work.companions import redo_with_new_companions, review
from batchmap.model import Priority, State
from batchmap.records.changes import UNDOING, Action, Change
from batchmap.selection import SHOWN, Selection
from batchmap.sources.spec import SourceSpec

# A key, and its scope if the selection names one.
_Listed = tuple[str, str | None]
_ROWS_A_STATEMENT = 50_000
# What a requeue, or an attempt that does not finish the item, can change. Without `claimed_version`, a
# version that a job was only given would pass for one that it finished, and be tidied.
_RESTORED = [
    items.c[name]
    for name in (*FRESH_START, "release", "claimed_version", "served", "batch_id", "queued_at", "updated_at")
]
# Counted like a state: pending, and not for a retry. A requeue can change only the priority of these.
_IN_LINE = "in line"


class Request(NamedTuple):
    action: Action
    selection: Selection
    priority: Priority | None
    actor: str = ""
    reason: str | None = None


def preview(
    conn: Connection, name: str, action: Action, selection: Selection, priority: Priority | None
) -> Change:
    return plan(conn, known_pipeline(conn, name), Request(action, selection, priority), dry_run=True)[0]


def carry_out(
    conn: Connection,
    name: str,
    action: Action,
    selection: Selection,
    priority: Priority | None,
    actor: str,
    reason: str | None,
    request: str,
) -> Change:
    pipeline = lock_known(conn, name)
    own = {"pipeline_id": pipeline.id, "id": request}
    if earlier := conn.execute(select(requests.c.result).filter_by(**own)).scalar():
        return Change(**earlier)
    change = change_items(conn, pipeline, Request(action, selection, priority, actor, reason))
    conn.execute(requests.insert().values(**own, at=pipeline.now, result=asdict(change)))
    return change


def change_items(
    conn: Connection, pipeline: Row, request: Request, only: Container[int] | None = None
) -> Change:
    change, ids = plan(conn, pipeline, request, dry_run=False, only=only)
    for some in chunks(ids, _ROWS_A_STATEMENT):
        _apply(conn, pipeline, request, list(some))
    return replace(change, moved_on=max((request.selection.previewed_files or 0) - change.total, 0))


def plan(
    conn: Connection, pipeline: Row, request: Request, *, dry_run: bool, only: Container[int] | None = None
) -> tuple[Change, list[int]]:
    """What the request would do, and the ids to change, in order. `only` are those that its preview showed."""
    action, priority, previewed_at = request.action, request.priority, request.selection.previewed_at
    selection = resolved(conn, pipeline, replace(request.selection, previewed_at=None))
    changes, keys, late = _changed_by(conn, pipeline, request), selection.keys or (), 0
    unseen: dict[_Listed, None] = dict.fromkeys(zip_longest(keys, selection.scopes or ()))
    if selection.match or keys or previewed_at or action in UNDOING:
        tally, ids = Counter[tuple[str, bool]](), []
        before = (changes, from_json(conn, items.c.before_requeue, items.c.state))
        kind = case(before if action in UNDOING else (IS_IN_LINE, inline(_IN_LINE)), else_=items.c.state)
        is_late = items.c.updated_at > (previewed_at or items.c.updated_at)
        columns: list[Any] = [items.c.key, items.c.scope, kind, changes.label("changes"), is_late]
        # Each read searches for every key, so one read should hold them all.
        rows = selected(conn, pipeline, selection, columns, first_read=len(keys) + _ROWS_A_STATEMENT)
        for key, scope, state, changed, has_changed, row_id in rows:
            unseen.pop((key, scope if selection.scopes else None), None)
            if has_changed or (changed and only is not None and row_id not in only):
                late += bool(changed)
            else:
                tally[state, bool(changed)] += 1
                ids += [row_id] if changed else []
    else:
        tally, ids = _tally(conn, conditions(conn, pipeline, selection), changes)
    ids.sort()
    tally.update({(State.PENDING, changed): tally[_IN_LINE, changed] for changed in (False, True)})
    left_tidied = tally.pop((State.DONE, False), 0) if action == "requeue" else 0
    change = Change(
        pipeline.name,
        action,
        dry_run,
        changed={each.value: tally[each, True] for each in State if tally[each, True]},
        unchanged={
            each.value: tally[each, False] for each in State if tally[each, False] and each != State.RUNNING
        },
        left_running=tally[State.RUNNING, False] + _running_under(conn, pipeline, selection),
        left_tidied=left_tidied,
        unknown_keys=_unknown(conn, pipeline, list(unseen)),
        sample=sorted(row.key for row in load_items(conn, ids[-SHOWN:], items.c.key)),
        priority=priority.word if priority is not None and action == "requeue" else None,
        not_previewed=late,
        prioritized=tally[_IN_LINE, True] if action == "requeue" else 0,
        paused=bool(pipeline.paused_at),
    )
    return change, ids


def _changed_by(conn: Connection, pipeline: Row, request: Request) -> ColumnElement[bool]:
    changes, priority = changed_by(conn)[request.action], request.priority
    if priority is not None and request.action in UNDOING:
        raise ConfigError("An undo gives each file the priority that it had. Leave the priority out.")
    if request.action != "requeue":
        return changes
    is_pending = items.c.state == inline(State.PENDING)
    if priority is not None:
        changes = or_(changes, and_(is_pending, items.c.priority != priority))
    if priority is Priority.LOW and request.selection.release:  # A new upload is no redo of what that made.
        changes = and_(changes, or_(~is_pending, items.c.version == items.c.claimed_version))
    return and_(changes, is_in_place(pipeline))


def _running_under(conn: Connection, pipeline: Row, selection: Selection) -> int:
    """The files that the selected release is working on. They get its name only when their job ends."""
    if not selection.release:
        return 0
    # A job whose image is not known yet may be of that release.
    may_be = func.coalesce(executions.c.release, selection.release) == selection.release
    live = select(executions.c.batch_id).filter_by(pipeline_id=pipeline.id, ended_at=None).where(may_be)
    held = and_(
        items.c.state == inline(State.RUNNING),
        items.c.batch_id.in_(live),
        items.c.release.is_distinct_from(selection.release),
    )
    rest = replace(selection, release=None)
    return sum(1 for _ in selected(conn, pipeline, rest, [items.c.key], held, first_read=_ROWS_A_STATEMENT))


def _tally(
    conn: Connection, where: list[ColumnElement[bool]], changes: ColumnElement[bool]
) -> tuple[Counter[tuple[str, bool]], list[int]]:
    """Items by state and by whether they would change, and the ids of those that would.

    The database does this several times as fast as reading a million rows. It is one pass with no grouping,
    which SQLite does by sorting.
    """
    listed = func.json_group_array if is_sqlite(conn) else func.json_agg
    states: dict[str, Any] = {state: items.c.state == inline(state) for state in State}
    states |= {State.PENDING: states[State.PENDING] & items.c.retry_at.is_not(None), _IN_LINE: IS_IN_LINE}
    columns = [
        column
        for its in states.values()
        for column in (func.count().filter(its), listed(items.c.id, type_=JSON).filter(its, changes))
    ]
    found = conn.execute(select(*columns).where(*where)).one()
    tally, ids = Counter[tuple[str, bool]](), list[int]()
    for state, total, changed in zip(states, found[::2], found[1::2], strict=True):
        tally.update({(state, True): len(changed or ()), (state, False): total - len(changed or ())})
        ids += changed or ()
    return tally, ids


def _unknown(conn: Connection, pipeline: Row, listed: list[_Listed]) -> list[str]:
    if not listed:
        return []
    query = select(items.c.key, items.c.scope).where(with_keys(conn, pipeline, {key for key, _ in listed}))
    known = {(key, each) for key, scope in conn.execute(query) for each in (scope, None)}
    return [f"{key} ({scope})" if scope else key for key, scope in listed if (key, scope) not in known]


def _apply(conn: Connection, pipeline: Row, request: Request, ids: list[int]) -> None:
    action, _, priority, actor, reason = request
    source, stands = SourceSpec.from_json(pipeline.source), as_json(conn, [items.c.version, *_RESTORED])
    # After several requeues, an undo goes back to before the first.
    before_first = case((changed_by(conn)["undo"], items.c.before_requeue), else_=stands)

    def update(ids: list[int], kind: str, detail: str | None, **values: object) -> None:
        record_action(conn, pipeline, kind, ids, actor, detail)
        conn.execute(items.update().where(among(conn, items.c.id, ids)).values(values))

    if action == "skip":
        skipped = OUT_OF_QUEUE | {"state": State.SKIPPED, "error": f"Skipped {signed(actor, reason)}"}
        return update(ids, "skipped", reason, **skipped, updated_at=pipeline.now, before_requeue=stands)
    if action != "requeue":
        values = {column.name: from_json(conn, items.c.before_requeue, column) for column in _RESTORED}
        update(ids, "undone" if action == "undo" else "unskipped", reason, **values, before_requeue=None)
        review(conn, pipeline, source.companions, ids)
        redo_with_new_companions(conn, pipeline, source.companions, ids)
        return add_todos(conn, pipeline, ids) if source.tidies else None
    if priority is not None:  # Those that already wait keep their time in the queue.
        in_line = set(conn.scalars(select(items.c.id).where(among(conn, items.c.id, ids), IS_IN_LINE)))
        detail = f"Now {priority.word}. {reason or ''}".strip()
        # max_wait= counts from `updated_at`, and must not count the time that a file was meant to wait.
        since = case(
            (items.c.priority == Priority.LOW.value, literal(pipeline.now, Utc)), else_=items.c.updated_at
        )
        ranked = {"priority": priority, "updated_at": since, "before_requeue": before_first}
        update(sorted(in_line), "prioritized", detail, **ranked)
        ids = [each for each in ids if each not in in_line]
    # Ending a wait for a retry is no reason to change a file's priority.
    as_it_was = case((items.c.state == inline(State.PENDING), items.c.priority), else_=Priority.NORMAL.value)
    anew = FRESH_START | {
        "priority": as_it_was if priority is None else priority,
        "queued_at": pipeline.now,
        "updated_at": pipeline.now,
        "found_at": func.coalesce(items.c.found_at, items.c.queued_at),
    }
    update(ids, "requeued", reason, **anew, before_requeue=before_first)
    review(conn, pipeline, source.companions, ids)
