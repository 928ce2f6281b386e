"""Staging inside the ledger, for work that has no bucket and whose retry may land on another machine."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

from sqlalchemy import Column, func, select
from sqlalchemy.engine import Connection

from batchmap.errors import ConfigError, Unavailable
from batchmap.ledger.db.database import Database, Row, count_rows
from batchmap.ledger.db.dialects import NOW, among, clock
from batchmap.ledger.db.life_locks import FileLock, TransactionLock
from batchmap.ledger.db.schema import executions, staging
from batchmap.storage.place import Entry

# One statement, so that a receipt costs one round trip. Once the execution has ended there is no time to store,
# which the table refuses. On PostgreSQL the row's lock keeps a write from landing after the folder was cleared.
_WRITE = """INSERT INTO batchmap_staging (token, name, data, written_at)
VALUES ({0}, {1}, {2}, (SELECT {now} FROM batchmap_executions WHERE token = {0} AND ended_at IS NULL {lock}))
ON CONFLICT (token, name) DO {action}"""
_REPLACE = "UPDATE SET data = excluded.data, written_at = excluded.written_at"


class LedgerStaging:
    """Each folder's name ends in an execution's token. Once that has ended, nothing more can be written."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._patience = 0.0
        self._one_connection = threading.Lock()  # Several threads read and write.
        self._locks: dict[str, FileLock | TransactionLock] = {}

    @property
    def can_lose_locks(self) -> bool:
        return self._database.file is None

    def patient(self, seconds: float) -> Self:
        twin = copy.copy(self)
        twin._patience = seconds
        return twin

    def read(self, uri: str) -> bytes | None:
        row = self._row(uri, staging.c.data)
        return None if row is None else bytes(row.data)

    def write(self, uri: str, data: bytes, *, create_only: bool = False) -> None:
        folder, _, name = uri.rpartition("/")
        token, action = _token(folder), "NOTHING" if create_only else _REPLACE
        try:
            if self._database.file:
                statement = _WRITE.format("?1", "?2", "?3", action=action, now=NOW["sqlite"], lock="")
                self._patiently(
                    self._database._persistently, partial(self._on_sqlite, statement, token, name, data)
                )
            else:  # A message of several statements takes no parameters.
                literals = (_literal(token), _literal(name), f"decode('{data.hex()}', 'hex')")
                statement = _WRITE.format(*literals, action=action, now=NOW["postgresql"], lock="FOR SHARE")
                self._run(folder, statement, writes=True)
        except ConfigError:
            live = (executions.c.token == token, executions.c.ended_at.is_(None))
            if self._run(folder, lambda conn: count_rows(conn, executions, *live)):
                raise
            if not create_only:
                raise ConfigError(
                    "The batch was settled while this task worked on it, so the task has stopped."
                ) from None

    def names(self, folder: str) -> dict[str, Entry]:
        query = select(staging.c.name, staging.c.written_at, func.length(staging.c.data))
        rows = self._run(
            folder, lambda conn: conn.execute(query.where(staging.c.token == _token(folder))).all()
        )
        return {name: Entry(written.timestamp(), size) for name, written, size in rows}

    def remove_folder(self, folder: str) -> None:
        """It goes with its last row."""

    def delete(self, folder: str, names: Sequence[str]) -> None:
        rows = staging.delete().where(staging.c.token == _token(folder))
        self._run(
            folder, lambda conn: conn.execute(rows.where(among(conn, staging.c.name, names))), writes=True
        )
        if self._database.file:
            FileLock(self._database.file, _token(folder)).remove()

    def age(self, uri: str) -> float | None:
        row = self._row(uri, staging.c.written_at)
        return None if row is None else (row.now - row.written_at).total_seconds()

    def hold_lock(self, token: str) -> None:
        self._database._persistently((lock := self._new_lock(token)).hold)
        self._locks[token] = lock

    def release_lock(self, token: str) -> None:
        with self._one_connection:
            self._locks.pop(token).release()

    def is_locked(self, token: str) -> bool:
        return self._database._persistently(self._new_lock(token).is_held)

    def _row(self, uri: str, column: Column[Any]) -> Row | None:
        """The file's column, and the time as `now`."""
        folder, _, name = uri.rpartition("/")
        query = select(column).filter_by(token=_token(folder), name=name)
        return self._run(folder, lambda conn: conn.execute(query.add_columns(clock(conn))).first())

    def _on_sqlite(self, statement: str, *values: object) -> None:
        """As its own transaction and straight to the driver, which takes a third of the time."""
        with closing(self._database._engine.raw_connection()) as connection:
            connection.cursor().execute(statement, values)

    def _new_lock(self, token: str) -> FileLock | TransactionLock:
        file = self._database.file
        return FileLock(file, token) if file else TransactionLock(self._database._engine, token)

    def _run(self, folder: str, work: Callable[[Connection], Any] | str, *, writes: bool = False) -> Any:
        """Whoever holds the folder's lock has a connection already, and must not wait for another."""
        if isinstance(lock := self._locks.get(_token(folder)), TransactionLock):
            return self._patiently(self._database._persistently, partial(lock.run, work))
        return self._patiently(self._database._transact, partial(_perform, work), writes)

    def _patiently(self, request: Callable[..., Any], *arguments: object) -> Any:
        give_up_at = time.monotonic() + self._patience
        while True:
            try:
                with self._one_connection:
                    return request(*arguments)
            except Unavailable:
                if time.monotonic() >= give_up_at:
                    raise
            time.sleep(0.5)


def _perform(work: Callable[[Connection], Any] | str, conn: Connection) -> Any:
    return conn.exec_driver_sql(work) if isinstance(work, str) else work(conn)


def _literal(text: str) -> str:
    """In hexadecimal, so that nothing in it can be taken for SQL."""
    return "E'" + "".join(f"\\x{byte:02x}" for byte in text.encode()) + "'"


def _token(folder: str) -> str:
    return folder.rpartition("/")[2]
