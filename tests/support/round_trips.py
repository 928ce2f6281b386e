"""Counts what this process asks of its ledgers, as it would cost on a server across a network."""

import sqlite3
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import event
from sqlalchemy.engine import Engine


@dataclass
class Seen:
    trips: int = 0
    """Statements, each row of an executemany, and each transaction's beginning and end."""
    rows: int = 0
    """Rows that came back."""
    statements: list = field(default_factory=list)


@contextmanager
def counted():
    seen = Seen()

    def one_more_row(cursor, row):
        seen.rows += 1
        return row

    def before(conn, cursor, statement, parameters, context, executemany):
        if isinstance(cursor, sqlite3.Cursor):
            cursor.row_factory = one_more_row
        if not statement.startswith("BEGIN"):
            seen.statements.append(statement)
            seen.trips += len(parameters) if executemany and isinstance(parameters, list) else 1

    def after(conn, cursor, *_):
        if cursor.description and not isinstance(cursor, sqlite3.Cursor):
            seen.rows += max(cursor.rowcount, 0)

    def boundary(conn):
        if getattr(conn.connection.dbapi_connection, "autocommit", False) is not True:
            seen.trips += 1

    listeners = {"before_cursor_execute": before, "after_cursor_execute": after}
    listeners |= dict.fromkeys(["begin", "commit", "rollback"], boundary)
    for name, listener in listeners.items():
        event.listen(Engine, name, listener)
    try:
        yield seen
    finally:
        for name, listener in listeners.items():
            event.remove(Engine, name, listener)
