"""Pages of an export, whose size in memory does not follow the size of the results."""

from __future__ import annotations

from itertools import islice
from typing import Any

from sqlalchemy import case, func
from sqlalchemy.engine import Connection

from batchmap.ledger.db.rows import known_pipeline, load_items
from batchmap.ledger.db.schema import items
from batchmap.ledger.queries.selecting import RECORD_COLUMNS, as_record, selected
from batchmap.records.rows import ItemRecord
from batchmap.selection import Selection

_ITEMS_A_PAGE = 5000
_IS_LONG = func.length(items.c.result) > 1000
_SHORT_COLUMNS = [case((~_IS_LONG, each)) if each is items.c.result else each for each in RECORD_COLUMNS]


def next_page(
    conn: Connection, name: str, selection: Selection, after: int | None
) -> dict[int, ItemRecord | None]:
    """The next items by id, with None for those that have a long result."""
    columns: list[Any] = [*_SHORT_COLUMNS, _IS_LONG]
    rows = selected(
        conn, known_pipeline(conn, name), selection, columns, after=after, first_read=_ITEMS_A_PAGE
    )
    return {row[-1]: None if row[-2] else as_record(row) for row in islice(rows, _ITEMS_A_PAGE)}


def records(conn: Connection, ids: list[int]) -> dict[int, ItemRecord]:
    return {row[0]: as_record(row[1:]) for row in load_items(conn, ids, *RECORD_COLUMNS)}
