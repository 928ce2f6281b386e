"""Which companions are there, and which items wait for one.

An item that waits is pending, names the first companion that it lacks in `awaits`, and is in no lane, so no
claim sees it. When that companion is recorded, the item is reviewed.

Each launch notes in `served` which version of its own companions a file was given. If that version had served
an earlier upload of the name, it is *borrowed*, and the file runs again once it is replaced. If the file is moved
or deleted, it is *spent*: a new upload of that name lacks the companion until it is written anew.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import Text, func, literal, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.chunks import chunks
from batchmap.ledger.db.database import Row, rows_where, update_where, values_where
from batchmap.ledger.db.dialects import (
    among,
    among_keys,
    for_each,
    has_text,
    inline,
    insert_many,
    packed,
    update_many,
)
from batchmap.ledger.db.rows import (
    BEFORE_ANY_LANE,
    FIRST_QUEUED_AT,
    FRESH_START,
    IS_PENDING,
    NO_LANE,
    OUT_OF_QUEUE,
    is_in_place,
    item_columns,
    load_items,
    record_action,
    schedule_rechecks,
    update_items,
)
from batchmap.ledger.db.schema import companions, items, todos
from batchmap.model import Listed, State
from batchmap.sources.companions import ReadyWhen
from batchmap.sources.spec import SourceSpec

AFTER_ANY_TEXT = "\U0010ffff"
_ROWS_A_READ = 20_000
# How long before its file a new companion may be uploaded.
_LONGEST_LEAD = timedelta(days=1)
_NEW_COMPANION = "It ran with the companion of an earlier upload, and now has its own."


class Served(NamedTuple):
    """What an item's `served` column says of one companion."""

    version: str
    # The version of the file that was first given it. Empty if no job was, and None once it is spent.
    first_file: str | None


def awaiting(pipeline_id: int) -> tuple[ColumnElement[bool], ...]:
    """The items that wait for a companion."""
    # SQLite takes IS NOT NULL for a range, and would scan the index by `awaits` to look up a key.
    return items.c.pipeline_id == pipeline_id, items.c.awaits != inline(""), IS_PENDING


def set_apart(source: SourceSpec, keys: Iterable[str]) -> tuple[list[str], set[str]]:
    """Of listed keys: those to record as companions, and those that are no items."""
    ready_when = source.companions
    alike = list(filter(ready_when.resembles, keys)) if ready_when else []
    return alike, {key for key in alike if ready_when.is_companion(key) or not source.selects(key, "", "")}


def known_companions(conn: Connection, pipeline_id: int, keys: Collection[str]) -> dict[str, str]:
    """The version of each of these companions that the ledger has."""
    query = select(companions.c.key, companions.c.version).where(*_named(conn, pipeline_id, keys))
    return dict(map(tuple, conn.execute(query).all())) if keys else {}


def lacking(
    conn: Connection, pipeline: Row, ready_when: ReadyWhen, rows: Sequence[Row]
) -> list[dict[str, bool]]:
    """For each row, with its id, key and `served`: the companions that it lacks, and whether each is only spent."""
    needs = [ready_when.companions_of(row.key) for row in rows]
    there = known_companions(conn, pipeline.id, {key for its in needs for key in its})
    # A run that was killed may have moved a file without recording it.
    begun = (todos.c.pipeline_id == pipeline.id, todos.c.tried_at.is_not(None), todos.c.run_id.is_not(None))
    may_have_gone = set(values_where(conn, todos.c.item_id, *begun))

    def is_spent(row: Row, key: str) -> bool:
        served = served_to(row).get(key)
        return bool(
            served and served.version == there[key] and (served.first_file is None or row.id in may_have_gone)
        )

    return [
        {key: key in there for key in its if key not in there or is_spent(row, key)}
        for row, its in zip(rows, needs, strict=True)
    ]


def served_to(item: Row) -> dict[str, Served]:
    return {key: Served(*each) for key, each in json.loads(item.served).items()} if item.served else {}


def was_served(item: Row, key: str, version: str) -> bool:
    return (served := served_to(item).get(key)) is not None and served.version == version


def borrowed_by(item: Row) -> dict[str, str]:
    """The version of each companion that the item was given after it had served another upload."""
    return {
        key: each.version for key, each in served_to(item).items() if each.first_file != item.claimed_version
    }


def serve_companions(conn: Connection, pipeline: Row, ready_when: ReadyWhen, rows: Sequence[Row]) -> set[int]:
    """Before a launch: note which companions each item is given. Returns those that lack one, and now wait."""
    lacks = lacking(conn, pipeline, ready_when, rows)
    unready = {row.id for row, its in zip(rows, lacks, strict=True) if its}
    needs = {row: ready_when.own_companions_of(row.key) for row in rows if row.id not in unready}
    there = known_companions(conn, pipeline.id, set().union(*needs.values()))
    served = {row.id: {key: _serving(row, key, there[key]) for key in keys} for row, keys in needs.items()}
    _store_served(conn, served)
    update_items(conn, pipeline, unready, state=State.PENDING)
    review(conn, pipeline, ready_when, list(unready))
    return unready


def note_old_companions(
    conn: Connection, pipeline: Row, ready_when: ReadyWhen, found: Mapping[str, Listed]
) -> None:
    """Before new versions of files are recorded, note which companions came with the old versions.

    A companion that no job was given goes with the upload that is nearer to it in time.
    """
    rows = conn.execute(
        select(*item_columns("id key version modified_at served tidied_at"))
        .filter_by(pipeline_id=pipeline.id, scope="")
        .where(among_keys(conn, items.c.key, found))
    )
    changed = [row for row in rows if row.version != found[row.key].version or row.tidied_at]
    if not (keys := {key for row in changed for key in ready_when.own_companions_of(row.key)}):
        return
    there = {each.key: each for each in rows_where(conn, companions, *_named(conn, pipeline.id, keys))}
    notes = {}
    for row in changed:
        served, new_upload = served_to(row), found[row.key].modified
        for companion in filter(None, map(there.get, ready_when.own_companions_of(row.key))):
            written = companion.modified_at or row.modified_at
            # One that has replaced what a job was given may simply be ahead of its file.
            lead = _LONGEST_LEAD if companion.key in served else timedelta(0)
            is_old = abs(new_upload - written) > max(abs(written - row.modified_at), lead)
            if is_old and not was_served(row, companion.key, companion.version):
                served[companion.key] = Served(companion.version, first_file="")
                notes[row.id] = served
    _store_served(conn, notes)


def spend(conn: Connection, rows: Iterable[Row]) -> None:
    """These items' files were moved or deleted, so their companions can serve no further upload."""
    _store_served(
        conn,
        {
            row.id: {key: each._replace(first_file=None) for key, each in served_to(row).items()}
            for row in rows
        },
    )


def redo_with_new_companions(
    conn: Connection, pipeline: Row, ready_when: ReadyWhen, ids: Collection[int]
) -> int:
    """Requeue those that ended with a borrowed companion which has since been replaced. Returns how many."""
    ended = select(items.c.id, items.c.served, items.c.claimed_version).where(
        among(conn, items.c.id, ids),
        items.c.served.is_not(None),
        items.c.state.in_([State.DONE, State.FAILED]),
        items.c.version == items.c.claimed_version,
        is_in_place(pipeline),
    )
    borrowed = {row.id: borrowed_by(row) for row in conn.execute(ended)} if ids and ready_when else {}
    there = known_companions(conn, pipeline.id, {key for its in borrowed.values() for key in its})
    outdated = [
        id_ for id_, its in borrowed.items() if any(there.get(key, old) != old for key, old in its.items())
    ]
    if outdated:
        record_action(conn, pipeline, "requeued", outdated, "batchmap", _NEW_COMPANION)
        anew = FRESH_START | {"queued_at": pipeline.now, "updated_at": pipeline.now}
        update_many(conn, items, dict.fromkeys(outdated, anew), found_at=FIRST_QUEUED_AT)
        review(conn, pipeline, ready_when, outdated)
    return len(outdated)


def files_beside(
    conn: Connection, pipeline_id: int, starts: Collection[str], *where: ColumnElement[bool]
) -> list[int]:
    """The ids of the items whose keys have one of these starts."""

    def from_start(start: ColumnElement[str]) -> Select[Any]:
        its = (items.c.key >= start, items.c.key < start.op("||")(literal(AFTER_ANY_TEXT, Text)))
        # The offset keeps PostgreSQL to one range scan for each start.
        return select(items.c.id).filter_by(pipeline_id=pipeline_id, scope="").where(*its, *where).offset(0)

    query = for_each(conn, literal(packed(conn, starts), Text), Text, items, from_start)
    return sorted(set(conn.scalars(query))) if starts else []


def in_another_case(conn: Connection, pipeline_id: int, key: str) -> str | None:
    """A file in the same folder whose name differs only in letter case."""
    folder, column = key[: key.rfind("/") + 1], companions.c.key
    beside = (companions.c.pipeline_id == pipeline_id, column >= folder, column < folder + AFTER_ANY_TEXT)
    alike = has_text(conn, column, key) & (func.length(column) == len(key))
    return conn.execute(select(column).where(*beside, alike, column != key).limit(1)).scalar()


def record_companions(
    conn: Connection, pipeline: Row, ready_when: ReadyWhen, found: Sequence[Listed], at: datetime
) -> int:
    """Store companions that a listing found. Returns how many items became ready, or run again."""
    versions = {file.key: (file.key, file.version, file.modified) for file in found}
    if not versions:
        return 0
    conn.execute(companions.delete().where(*_named(conn, pipeline.id, versions)))
    shared = {"pipeline_id": pipeline.id, "listing": pipeline.listings}
    insert_many(conn, companions, ("key", "version", "modified_at"), list(versions.values()), shared)
    starts = {start for key in versions for start in ready_when.starts_of_files(key) if start[-1] != "/"}
    launched = files_beside(conn, pipeline.id, starts, items.c.served.is_not(None))
    redone = redo_with_new_companions(conn, pipeline, ready_when, launched)
    waiting = values_where(
        conn,
        items.c.id,
        items.c.pipeline_id == pipeline.id,
        items.c.awaits.is_not(None),
        among_keys(conn, items.c.awaits, versions),
    )
    return redone + review(conn, pipeline, ready_when, waiting, at)


def forget_companions(conn: Connection, pipeline: Row, ready_when: ReadyWhen, keys: Collection[str]) -> None:
    """These companions are absent or still being written, so the pending items that need them wait again."""
    known = known_companions(conn, pipeline.id, keys)
    conn.execute(companions.delete().where(*_named(conn, pipeline.id, known)))
    # One may have come back meanwhile, and its message may already have been acknowledged.
    schedule_rechecks(conn, pipeline, dict.fromkeys(known, pipeline.now))
    starts = {start for key in known for start in ready_when.starts_of_files(key)}
    review(conn, pipeline, ready_when, files_beside(conn, pipeline.id, starts, IS_PENDING))


def review(
    conn: Connection, pipeline: Row, ready_when: ReadyWhen, ids: Sequence[int], at: datetime | None = None
) -> int:
    """Make the items that lack a companion wait, and queue the others as of `at`. Returns how many it queued."""
    queued, waiting = 0, OUT_OF_QUEUE | {"lane_id": BEFORE_ANY_LANE, "updated_at": pipeline.now}
    for some in chunks(ids if ready_when else (), _ROWS_A_READ):
        rows = load_items(
            conn, some, items.c.key, items.c.served, items.c.state, items.c.awaits, items.c.lane_id
        )
        changes: dict[int, Mapping[str, object]] = {}
        ready: dict[int, Mapping[str, object]] = {}
        for row, lacks in zip(rows, lacking(conn, pipeline, ready_when, rows), strict=True):
            first_lacking = next(iter(lacks), None) if row.state == State.PENDING else None
            if first_lacking and (row.awaits, row.lane_id) != (first_lacking, BEFORE_ANY_LANE):
                changes[row.id] = waiting | {"awaits": first_lacking}
            elif row.awaits and row.state != State.PENDING:
                # Should it become pending again, it is sorted into a lane, which reviews it.
                changes[row.id] = {"awaits": None, "lane_id": NO_LANE}
            elif row.awaits and not first_lacking:
                ready[row.id] = {"lane_id": max(row.lane_id, NO_LANE)}
        update_many(conn, items, changes)
        update_many(conn, items, ready, awaits=None, queued_at=at or pipeline.now, found_at=FIRST_QUEUED_AT)
        queued += len(ready)
    return queued


def unsort_awaiting(conn: Connection, pipeline: Row, ready_when: ReadyWhen) -> None:
    """Have the waiting items sorted into lanes anew: an edit of the DAG may ask for other companions, or none."""
    if not ready_when:
        update_where(conn, items, *awaiting(pipeline.id), queued_at=pipeline.now, found_at=FIRST_QUEUED_AT)
    awaits = items.c.awaits if ready_when else None
    update_where(
        conn,
        items,
        items.c.pipeline_id == pipeline.id,
        items.c.awaits.is_not(None),
        lane_id=NO_LANE,
        awaits=awaits,
    )


def _serving(item: Row, key: str, version: str) -> Served:
    """A companion's version keeps the file that it was first given to."""
    return served_to(item)[key] if was_served(item, key, version) else Served(version, item.version)


def _store_served(conn: Connection, by_item: Mapping[int, Mapping[str, Served]]) -> None:
    update_many(conn, items, {id_: {"served": json.dumps(its)} for id_, its in by_item.items() if its})


def _named(conn: Connection, pipeline_id: int, keys: Collection[str]) -> tuple[ColumnElement[bool], ...]:
    return companions.c.pipeline_id == pipeline_id, among_keys(conn, companions.c.key, keys)
