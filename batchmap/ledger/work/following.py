"""For `Results`: turning what one pipeline has finished into the items of another.

Results are numbered under their pipeline's lock, so they become visible in the order of their numbers. They are
read, recorded and passed in one transaction under the follower's lock, so no crash or other run can skip one.
A result is not copied: a launch reads it from the earlier pipeline's item.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.ledger.db.database import Row, count_rows, update_where
from batchmap.ledger.db.dialects import among
from batchmap.ledger.db.rows import id_of, item_columns, load_items, lock_pipeline, members_of
from batchmap.ledger.db.schema import items, pipelines, sources
from batchmap.ledger.work.listings import Listing
from batchmap.ledger.work.recording import COMPARED, Origin, count_for_run, merge
from batchmap.model import Discovery, Execution, Item, Listed, Period, maker_of, result_version
from batchmap.policy.definition import Definition
from batchmap.sources.spec import SourceSpec

# Few enough that the follower's lock is soon free again.
_ROWS_A_WRITE = 2500
_COLUMNS = item_columns(
    "key scope size updated_at interval_start interval_end result_number result_priority earlier_uploads"
)


def source_of(conn: Connection, name: str) -> SourceSpec | None:
    """As the pipeline last ran. None if the ledger does not know it."""
    row = conn.execute(select(pipelines.c.source).where(pipelines.c.name == name)).first()
    return None if row is None else SourceSpec.from_json(row.source)


def first_source(conn: Connection, source: SourceSpec) -> SourceSpec:
    """The source at the start of the chain, whose pattern the keys match. No companions are passed on."""
    seen = set()
    while (name := source.results_of) and name not in seen:
        seen.add(name)
        source = source_of(conn, name) or SourceSpec()
    return replace(source, ready_when=())


def count_results(conn: Connection, name: str) -> int:
    return count_rows(conn, items, *_results_of(conn, name))


def makes_no_outputs(conn: Connection, name: str) -> bool:
    """Whether the pipeline has finished files, and none with an output."""
    own = _results_of(conn, name)[0]
    has_results, has_outputs = (
        conn.execute(select(column).where(own, column.is_not(None)).order_by(column).limit(1)).first()
        for column in (items.c.result_number, items.c.output)
    )
    return bool(has_results and not has_outputs)


def has_unread(conn: Connection, name: str, source: SourceSpec) -> bool:
    position = conn.scalar(select(sources.c.position).filter_by(pipeline_id=id_of(name), key=source.key))
    return bool(_after(conn, str(source.results_of), position, 1))


def read_on(conn: Connection, listing: Listing) -> tuple[Discovery, bool]:
    """Record the next results, and say whether there may be more."""
    pipeline, own = lock_pipeline(conn, listing.pipeline), sources.c.id == listing.source_id
    position = conn.execute(select(sources.c.position).where(own)).scalar()
    rows = _after(conn, str(listing.definition.source.results_of), position, _ROWS_A_WRITE)
    if rows:
        update_where(conn, sources, own, position=[rows[-1].result_number, rows[-1].id])
    return _record(conn, pipeline, listing, rows), len(rows) == _ROWS_A_WRITE


def with_results(conn: Connection, execution: Execution, given: Sequence[Item]) -> list[Item]:
    """The execution's items, each at its latest result. Its version differs if that came after the claim.

    Those whose result has been withdrawn since then are left out.
    """
    if not (name := given[0].result_of):
        return list(given)
    ids = members_of(conn, execution)
    rows = standing_results(conn, name, ids, items.c.result, items.c.output)
    return [
        replace(item, version=result_version(name, row.result_number), result=row.result, output=row.output)
        for item, row in zip(given, map(rows.get, ids), strict=True)
        if row
    ]


def standing_results(
    conn: Connection, name: str, ids: Collection[int], *columns: Any, seen: Collection[str] = ()
) -> dict[int, Row]:
    """For each of a follower's items whose result still stands: the item of the pipeline `name` that has it.

    A result that was made from another stands only while that one does, also before its pipeline has noticed.
    """
    behind = _counterparts(conn, ids, name)
    rows = load_items(conn, list(behind.values()), items.c.version, *_COLUMNS, *columns)
    found = {id_: row for id_, row in zip(behind, rows, strict=True) if row.result_number is not None}
    earlier = (source_of(conn, name) or SourceSpec()).results_of
    if not earlier or earlier in seen:
        return found
    theirs = {row.id for row in found.values() if maker_of(row.version) == earlier}
    inputs = standing_results(conn, earlier, theirs, seen={name, *seen})
    versions = {id_: result_version(earlier, row.result_number) for id_, row in inputs.items()}
    return {
        id_: row for id_, row in found.items() if row.id not in theirs or versions.get(row.id) == row.version
    }


def catch_up(conn: Connection, execution: Execution, definition: Definition) -> None:
    """Record the latest results of an execution's items, ahead of the next discovery."""
    pipeline = lock_pipeline(conn, execution.pipeline)
    listing = Listing(
        pipeline.name, pipeline.id, 0, 0, pipeline.now, None, None, definition, Period(), None, {}
    )
    rows = standing_results(conn, str(definition.source.results_of), members_of(conn, execution))
    _record(conn, pipeline, listing, rows.values())


def _results_of(conn: Connection, name: str) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
    id_ = conn.execute(select(pipelines.c.id).where(pipelines.c.name == name)).scalar()
    return items.c.pipeline_id == id_, items.c.result_number.is_not(None)


def _after(conn: Connection, name: str, position: Sequence[int] | None, most: int) -> list[Row]:
    """`position` is the number and item id of the last result that was read.

    It reads two ranges of the index. SQLite would seek by the number alone in a comparison of pairs.
    """
    number, id_ = position or (-1, 0)
    ordered = (
        select(items.c.id, *_COLUMNS)
        .where(*_results_of(conn, name))
        .order_by(items.c.result_number, items.c.id)
    )
    rest = ordered.where(items.c.result_number == number, items.c.id > id_)
    rows = conn.execute(rest.limit(most)).all()
    return [*rows, *conn.execute(ordered.where(items.c.result_number > number).limit(most - len(rows)))]


def _counterparts(conn: Connection, ids: Collection[int], name: str) -> dict[int, int]:
    """For each of these items, the one of the pipeline `name` with its scope and key, if there is one."""
    other = items.alias()
    same = select(other.c.id).filter_by(pipeline_id=id_of(name), scope=items.c.scope, key=items.c.key)
    query = select(items.c.id, same.scalar_subquery()).where(among(conn, items.c.id, ids))
    return {id_: its for id_, its in conn.execute(query) if its is not None} if ids else {}


def _record(conn: Connection, pipeline: Row, listing: Listing, rows: Collection[Row]) -> Discovery:
    name = str(listing.definition.source.results_of)
    found = [
        (
            Listed(row.key, result_version(name, row.result_number), row.size, row.updated_at),
            Origin(
                row.scope, row.interval_start, row.interval_end, row.result_priority or 0, row.earlier_uploads
            ),
        )
        for row in rows
    ]
    known = _counterparts(conn, [row.id for row in rows], pipeline.name)
    # They were read under the lock, so no other listing can have recorded anything newer.
    latest = replace(listing, number=sys.maxsize)
    new, skipped = merge(conn, pipeline, latest, found, load_items(conn, list(known.values()), *COMPARED))
    count_for_run(conn, listing, new)
    return Discovery(matched=len(rows), new=new, skipped=skipped)
