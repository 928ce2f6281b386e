"""Requeueing or skipping the items that a `Selection` names, and undoing either.

The table `requests` keeps what a preview showed and what a change did, so that no other file changes, and none twice.
"""

from __future__ import annotations

import base64
import hashlib
import json
import secrets
import zlib
from collections import Counter
from collections.abc import Container
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from itertools import accumulate, zip_longest
from operator import sub
from typing import Any, NamedTuple

from sqlalchemy import JSON, and_, case, func, literal, or_, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.chunks import chunks
from batchmap.errors import ConfigError
from batchmap.ledger.db.database import Database, Row
from batchmap.ledger.db.dialects import among, as_json, from_json, inline, is_sqlite
from batchmap.ledger.db.rows import (
    FIRST_QUEUED_AT,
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
from batchmap.text import storable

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
_PREVIEWS_KEPT = timedelta(days=1)
# An age such as "1h" would mean a later time when the preview is applied.
_TIMES = ("since", "until", "previewed_at")


class NoPreview(ConfigError):
    """It was never made, is someone else's, or is no longer kept."""


class Request(NamedTuple):
    action: Action
    selection: Selection
    priority: Priority | None
    actor: str
    reason: str | None
    # Any JSON that tells this person's preview from all others. Then only what that showed can be applied.
    ticket: object = None
    # What applies it. It does so once, even if it is repeated after a newer preview, as a cleared task can be.
    sender: str | None = None

    @property
    def preview_id(self) -> str:
        asked = json.dumps([self.ticket, self.action, self.priority])
        return f"preview {hashlib.sha256(asked.encode()).hexdigest()}"


def submit(
    ledger: Database, name: str, request: Request, dry_run: bool, request_id: str | None = None
) -> Change:
    # Made outside the transaction, which is repeated when the reply to its commit is lost.
    call = storable(f"{request.action} {request_id or secrets.token_hex(12)}")
    if not dry_run:
        return ledger.write(_apply_preview if request.ticket else _carry_out, name, request, call)
    change, shown = ledger.read(_preview, name, request)
    if shown:
        ledger.write(lambda conn: _store(conn, lock_known(conn, name), request.preview_id, shown))
    return change


def _preview(conn: Connection, name: str, request: Request) -> tuple[Change, dict[str, Any]]:
    """With what is to be kept of it, if it has a ticket. It only reads, so a large one holds up no run."""
    pipeline = known_pipeline(conn, name)
    change, ids = _plan(conn, pipeline, request, dry_run=True)
    if not request.ticket:
        return change, {}
    shown = replace(request.selection, previewed_at=pipeline.now)
    times = {each: moment.isoformat() for each in _TIMES if (moment := getattr(shown, each))}
    # The gaps between a million ids shrink to a few kilobytes.
    gaps = zlib.compress(json.dumps(list(map(sub, ids, [0, *ids]))).encode(), 1)
    return change, {"times": times, "gaps": base64.b64encode(gaps).decode()}


def _apply_preview(conn: Connection, name: str, request: Request, call: str) -> Change:
    """Change those of the preview's files that still stand as it showed them.

    `call` tells a person's repeat from one of this transaction, whose first commit went unanswered.
    """
    pipeline = lock_known(conn, name)
    if not (kept := _kept(conn, pipeline, request.sender) or _preview_of(conn, pipeline, request)):
        raise NoPreview("You have no preview of this from the last 24 hours, so nothing was changed.")
    if "change" in kept:
        return replace(Change(**kept["change"]), repeated=kept["call"] != call)
    ids = set(accumulate(json.loads(zlib.decompress(base64.b64decode(kept["gaps"])))))
    times: dict[str, Any] = {each: datetime.fromisoformat(text) for each, text in kept["times"].items()}
    as_shown = request._replace(selection=replace(request.selection, previewed_files=len(ids), **times))
    change = _change_items(conn, pipeline, as_shown, only=ids)
    for id_ in filter(None, [request.preview_id, request.sender]):
        _store(conn, pipeline, id_, {"change": asdict(change), "call": call})
    return change


def outcome(conn: Connection, name: str, request: Request) -> Change | None:
    """What applying the preview did. None if it was not applied, or is no longer kept."""
    change = _preview_of(conn, known_pipeline(conn, name), request).get("change")
    return Change(**change) if change else None


def _carry_out(conn: Connection, name: str, request: Request, id_: str) -> Change:
    """With no preview. A second time with that id changes nothing."""
    pipeline = lock_known(conn, name)
    if earlier := _kept(conn, pipeline, id_):
        return Change(**earlier)
    change = _change_items(conn, pipeline, request)
    conn.execute(
        requests.insert().values(pipeline_id=pipeline.id, id=id_, at=pipeline.now, result=asdict(change))
    )
    return change


def _preview_of(conn: Connection, pipeline: Row, request: Request) -> dict[str, Any]:
    return _kept(conn, pipeline, request.preview_id, requests.c.at > pipeline.now - _PREVIEWS_KEPT)


def _kept(conn: Connection, pipeline: Row, id_: str | None, *where: ColumnElement[bool]) -> dict[str, Any]:
    return (
        conn.scalar(select(requests.c.result).filter_by(pipeline_id=pipeline.id, id=id_).where(*where)) or {}
    )


def _store(conn: Connection, pipeline: Row, id_: str, result: dict[str, Any]) -> None:
    expired = and_(requests.c.id.startswith("preview"), requests.c.at <= pipeline.now - _PREVIEWS_KEPT)
    conn.execute(
        requests.delete().filter_by(pipeline_id=pipeline.id).where(or_(requests.c.id == id_, expired))
    )
    conn.execute(requests.insert().values(pipeline_id=pipeline.id, id=id_, at=pipeline.now, result=result))


def _change_items(
    conn: Connection, pipeline: Row, request: Request, only: Container[int] | None = None
) -> Change:
    change, ids = _plan(conn, pipeline, request, dry_run=False, only=only)
    for some in chunks(ids, _ROWS_A_STATEMENT):
        _apply(conn, pipeline, request, list(some))
    return replace(change, moved_on=max((request.selection.previewed_files or 0) - change.total, 0))


def _plan(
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
    return sum(1 for _ in selected(conn, pipeline, replace(selection, release=None), [items.c.key], held))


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
    query = select(items.c.key, items.c.scope).where(with_keys(conn, pipeline.id, {key for key, _ in listed}))
    known = {(key, each) for key, scope in conn.execute(query) for each in (scope, None)}
    return [f"{key} ({scope})" if scope else key for key, scope in listed if (key, scope) not in known]


def _apply(conn: Connection, pipeline: Row, request: Request, ids: list[int]) -> None:
    action, _, priority, actor, reason, *_ = request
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
        # max_wait= counts from `updated_at`, and must not count the time that a file was meant to wait.
        since = case(
            (items.c.priority == Priority.LOW.value, literal(pipeline.now, Utc)), else_=items.c.updated_at
        )
        ranked = {"priority": priority, "updated_at": since, "before_requeue": before_first}
        update(sorted(in_line), "prioritized", f"Now {priority.word}. {reason or ''}".strip(), **ranked)
        ids = [each for each in ids if each not in in_line]
    # Ending a wait for a retry is no reason to change a file's priority.
    as_it_was = case((items.c.state == inline(State.PENDING), items.c.priority), else_=Priority.NORMAL.value)
    anew = FRESH_START | {
        "priority": as_it_was if priority is None else priority,
        "queued_at": pipeline.now,
        "updated_at": pipeline.now,
        "found_at": FIRST_QUEUED_AT,
    }
    update(ids, "requeued", reason, **anew, before_requeue=before_first)
    review(conn, pipeline, source.companions, ids)
