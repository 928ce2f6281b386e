"""Handing out the files that are due to be moved or deleted, and recording what became of them.

A *to-do* is the ledger's row for such a file, and a *chore* is a to-do that a run has taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import and_, func, or_, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import Select

from batchmap.errors import BatchmapError, Unavailable
from batchmap.ledger.db.database import Row, rows_where, update_where, values_where
from batchmap.ledger.db.dialects import among, update_many
from batchmap.ledger.db.rows import (
    IS_CURRENT,
    MAY_BE_TIDIED,
    Event,
    add_events,
    add_todos,
    as_run,
    due_at,
    find_run,
    is_held,
    known_pipeline,
    load_items,
    lock_pipeline,
    makers_of,
    output_addresses,
    update_pipeline,
)
from batchmap.ledger.db.schema import batches, items, pipelines, runs, todos
from batchmap.ledger.work.companions import files_beside, review, spend
from batchmap.ledger.work.needs import File, Reader, holds_of, readers_of
from batchmap.model import PATIENCE, Doubt, Run, State
from batchmap.policy.needs import Hold
from batchmap.sources.archive import target_of
from batchmap.sources.spec import SourceSpec
from batchmap.storage.paths import key_of
from batchmap.storage.place import Chore, Retained
from batchmap.text import storable

# Few enough that the pipeline's lock is soon free again.
_ITEMS_A_SCAN = 5000
# The to-do's item is still done, at the same version.
_IS_WANTED = and_(IS_CURRENT, MAY_BE_TIDIED, items.c.version == todos.c.version)


class TidyingOutlook(NamedTuple):
    """What a run needs to know before it tidies."""

    now: datetime
    # How many files this run has finished.
    done: int
    # The runs that hold to-dos, by their rows' ids.
    holders: dict[int, Run]


@dataclass(frozen=True)
class Round:
    """One run's turn at tidying."""

    pipeline: str
    run: Run
    source: SourceSpec
    started_at: datetime
    # Rows of runs whose to-dos may be taken over.
    ended: Collection[int]
    # The sources of the DAG's other pipelines, by name.
    beside: Mapping[str, SourceSpec]


class Handout(NamedTuple):
    """The to-dos that one call of `take` went through."""

    wanted: list[Chore]
    # They were begun, and then the DAG changed or the file was requeued.
    abandoned: list[Chore]
    # Why each of the others is left where it is.
    holds: list[Hold]
    # For each chore's id: the outputs that must be there before its file is deleted, and each one's pipeline and key.
    outputs: dict[int, dict[str, tuple[str, str]]]
    # The last one's `since` and id, to go on from.
    end: tuple[datetime, int]


class ChoreEnding(NamedTuple):
    """What became of a chore.

    The kinds moved, deleted and missed end the to-do, with an event. Abandoned ends it without one. Failed and
    postponed leave it for later, and so does unseen: the file was not there, but its folder may only be unmounted.
    """

    chore: Chore
    kind: str
    moved_to: str | None = None
    error: BatchmapError | None = None


def has_tidying(conn: Connection, name: str) -> bool:
    has_todos = select(todos.c.id).where(todos.c.pipeline_id == pipelines.c.id).exists()
    busy = or_(pipelines.c.tidy_scan.is_not(None), has_todos)
    return bool(conn.execute(select(pipelines.c.id).where(pipelines.c.name == name, busy)).first())


def outlook(conn: Connection, name: str, run: Run) -> TidyingOutlook | None:
    """None for a run whose discovery did not complete: its folder may not be there at all."""
    pipeline = known_pipeline(conn, name)
    if (row := find_run(conn, pipeline.id, run)) is None or not row.discovered_at:
        return None
    done = conn.execute(select(func.sum(batches.c.done)).where(batches.c.run_id == row.id)).scalar()
    held = select(todos.c.run_id).where(todos.c.pipeline_id == pipeline.id, is_held(pipeline))
    holders = rows_where(conn, runs, runs.c.id.in_(held))
    return TidyingOutlook(pipeline.now, int(done or 0), {each.id: as_run(each) for each in holders})


def scan(conn: Connection, turn: Round) -> bool:
    """Give to-dos to some of the files that were done before the DAG asked for it. False at the end."""
    pipeline = lock_pipeline(conn, turn.pipeline)
    if pipeline.tidy_scan is None or not _may_tidy(pipeline, turn):
        return False
    rows = conn.execute(
        select(items.c.id, items.c.key, items.c.version, MAY_BE_TIDIED.label("may"))
        .where(items.c.pipeline_id == pipeline.id, items.c.scope == "", items.c.key > pipeline.tidy_scan)
        .order_by(items.c.key)
        .limit(_ITEMS_A_SCAN)
    ).all()
    add_todos(
        conn, pipeline, [row.id for row in rows if row.may and turn.source.selects(row.key, row.version, "")]
    )
    has_more = len(rows) == _ITEMS_A_SCAN
    update_pipeline(conn, pipeline, tidy_scan=rows[-1].key if has_more else None)
    return has_more


def take(
    conn: Connection, turn: Round, most: int, *, again: bool, after: tuple[datetime, int] | None
) -> Handout | None:
    """The to-dos that are due or, with `again`, those that were tried before. None if there are no more."""
    pipeline, source = lock_pipeline(conn, turn.pipeline), turn.source
    if not _may_tidy(pipeline, turn) or (run := find_run(conn, pipeline.id, turn.run)) is None:
        return None
    if not (rows := conn.execute(_next_todos(pipeline, turn, run, again, after).limit(most)).all()):
        return None
    due = due_at(conn, pipeline, source)
    files = {row.id: File(row.key, row.version, row.done_at) for row in rows}
    # What today's DAG asks for.
    asked_for = {
        row.id
        for row in rows
        if source.tidies and due(row.since) <= pipeline.now and source.selects(row.key, row.version, "")
    }
    candidates = [files[row.id] for row in rows if row.wanted and row.id in asked_for]
    readers = readers_of(conn, pipeline.now, turn.beside) if candidates else []
    holds = holds_of(conn, readers, pipeline, source, candidates)
    handout, outdated, changes = Handout([], [], [], {}, end=(rows[-1].since, rows[-1].id)), [], {}
    begun = {"tried_at": pipeline.now, "run_id": run.id}
    for row in rows:
        target, hold = target_of(source, row.key), holds.get(files[row.id])
        chore = Chore(row.id, row.key, row.version, row.size, target, again)
        target_key = target and key_of(target)
        held = dict(zip(("held_for", "held_by"), hold or (None, None), strict=True))
        # One that was cut short is seen through even if its name has a new version, which it cannot touch.
        is_wanted = ((row.wanted or row.replaced) and row.target == target_key) if again else row.wanted
        if is_wanted and row.id in asked_for and not hold:
            handout.wanted.append(chore)
            handout.outputs[row.id] = {
                output: (each.name, key)
                for each in readers
                for output, key in each.outputs[files[row.id]].items()
            }
            changes[row.id] = held | begun | {"target": target_key}
        elif again:  # What its last try did is undone, and then it waits like the others.
            handout.abandoned.append(chore._replace(target=row.target))
            changes[row.id] = held | begun
        elif not row.wanted:
            outdated.append(row.id)
        else:
            handout.holds.extend([hold] if hold else [])
            changes |= {row.id: held} if (row.held_for, row.held_by) != tuple(held.values()) else {}
    conn.execute(todos.delete().where(among(conn, todos.c.id, outdated)))
    update_many(conn, todos, changes)
    return handout


def tidied_outputs(conn: Connection, outputs: Collection[str]) -> set[str]:
    """The outputs that a later pipeline has moved or deleted since they were made. Of a folder, any one file."""
    makers, found = makers_of(conn, outputs), set()
    for pipeline_id in values_where(conn, pipelines.c.id, pipelines.c.source.is_not(None)):
        ids = files_beside(conn, pipeline_id, outputs, items.c.tidied_at.is_not(None))
        for row in load_items(conn, ids, items.c.key, items.c.tidied_at):
            found |= {
                output
                for output in output_addresses(row.key)
                if output in makers and any(each.updated_at <= row.tidied_at for each in makers[output])
            }
    return found


def record(conn: Connection, turn: Round, endings: Sequence[ChoreEnding]) -> None:
    """Store what became of the chores."""
    pipeline = known_pipeline(conn, turn.pipeline)
    # Another run may have finished some, and this transaction may be a repeat.
    rows = {
        row.id: row for row in rows_where(conn, todos, among(conn, todos.c.id, [e.chore.id for e in endings]))
    }
    give_up_before = pipeline.now - PATIENCE - timedelta(seconds=turn.source.delete_after or 0)
    by_kind: dict[str, list[ChoreEnding]] = defaultdict(list)
    for each in endings:
        if row := rows.get(each.chore.id):
            by_kind["missed" if each.kind == "unseen" and row.since < give_up_before else each.kind].append(
                each
            )
    gone = {
        File(e.chore.key, e.chore.version, pipeline.now): e.moved_to
        for e in by_kind["moved"] + by_kind["deleted"]
    }
    # The pipelines' locks are taken in the order of their ids, so that no two runs can deadlock.
    for reader in readers_of(conn, pipeline.now, {}):
        names = reader.names_of(gone)
        if reader.name == turn.pipeline or any(reader.rows_of(names).values()) or reader.archived_as(names):
            _note_gone(conn, lock_pipeline(conn, reader.name), reader, gone)
    # Read again under the lock, so that of two runs at one to-do only the first adds an event.
    still_there = set(values_where(conn, todos.c.id, among(conn, todos.c.id, rows)))
    history = [
        Event(rows[each.chore.id].item_id, kind, each.chore.version, each.chore.size, detail=each.moved_to)
        for kind in ("moved", "deleted", "missed")
        for each in by_kind[kind]
        if each.chore.id in still_there
    ]
    add_events(conn, pipeline, history)
    ended = [each.chore.id for kind in ("moved", "deleted", "missed", "abandoned") for each in by_kind[kind]]
    conn.execute(todos.delete().where(among(conn, todos.c.id, ended)))
    if turn.source.tidies:
        add_todos(conn, pipeline, [rows[each.chore.id].item_id for each in by_kind["abandoned"]])
    left = by_kind["failed"] + by_kind["postponed"] + by_kind["unseen"]
    update_many(conn, todos, {each.chore.id: _left_for_later(each) for each in left}, run_id=None)
    review(conn, pipeline, turn.source.companions, [row.item_id for row in rows.values()])
    counts = {
        kind: runs.c[kind] + sum(event.kind == kind for event in history) for kind in ("moved", "deleted")
    }
    conn.execute(
        runs.update()
        .filter_by(pipeline_id=pipeline.id, name=turn.run.id, dag_id=turn.run.dag_id)
        .values(counts)
    )


def _next_todos(
    pipeline: Row, turn: Round, run: Row, again: bool, after: tuple[datetime, int] | None
) -> Select[Any]:
    query = (
        select(todos, items.c.key, _IS_WANTED.label("wanted"))
        .add_columns((items.c.version != todos.c.version).label("replaced"))
        .where(items.c.id == todos.c.item_id, todos.c.pipeline_id == pipeline.id)
        .order_by(todos.c.tried_at, todos.c.since, todos.c.id)
    )
    if again:
        is_free = or_(~is_held(pipeline), todos.c.run_id.in_([run.id, *turn.ended]))
        return query.where(todos.c.tried_at < turn.started_at, is_free)
    query = query.where(todos.c.tried_at.is_(None))
    if wait := turn.source.delete_after:  # Only to read fewer rows: every file of a pipeline may be unproven.
        is_old = todos.c.since <= pipeline.now - timedelta(seconds=wait)
        query = query.where(is_old, items.c.doubt.is_distinct_from(Doubt.UNPROVEN))
    if after:
        since, id_ = after
        query = query.where(todos.c.since >= since, or_(todos.c.since > since, todos.c.id > id_))
    return query


def _note_gone(conn: Connection, pipeline: Row, reader: Reader, gone: Mapping[File, str | None]) -> None:
    """Tell one pipeline that files have gone, so that it takes the next upload of a name for a new file.

    `gone` says where each was moved, or None if it was deleted.
    """
    names = reader.names_of(gone)
    had = [(row, file) for file, its in reader.rows_of(names).items() for row in its if not row.tidied_at]
    spend(conn, [row for row, file in had if row.claimed_version == file.version])
    same = [(row, file) for row, file in had if row.version == file.version]
    moved_to = {row.id: gone[file] for row, file in same if row.state == State.DONE}
    moved_to |= {row.id: gone[file] for file, its in reader.archived_as(names).items() for row in its}
    update_many(conn, items, {id_: {"moved_to": to} for id_, to in moved_to.items()}, tidied_at=pipeline.now)
    # An item that is not done may still have outputs, as when it was done, requeued and then skipped.
    # With its input deleted, the next upload must not replace those.
    orphaned = [row.id for row, file in same if not gone[file] and row.id not in moved_to]
    one_more = func.coalesce(items.c.earlier_uploads, 0) + 1
    update_where(conn, items, among(conn, items.c.id, orphaned), earlier_uploads=one_more)
    review(conn, pipeline, SourceSpec.from_json(pipeline.source).companions, [row.id for row, _ in had])


def _left_for_later(ending: ChoreEnding) -> dict[str, object]:
    if error := ending.error:
        return {"error": storable(str(error)), "needs_person": not isinstance(error, Unavailable | Retained)}
    # A first try that did nothing leaves nothing to resume.
    return {} if ending.chore.resumed else {"tried_at": None}


def _may_tidy(pipeline: Row, turn: Round) -> bool:
    """Both this task's DAG and the one that last listed must ask for the same."""
    return not pipeline.paused_at and pipeline.source == turn.source.to_json()
