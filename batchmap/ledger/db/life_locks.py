"""A lock for each execution that is held no longer than the process that took it lives.

Holders share it, so it keeps nobody out. It only answers whether anyone is still there.

A forked child lets go of the ledger's connections and lock files. An orphaned member of a process pool can wait
for ever, and must not keep its dead parent's locks held.
"""

from __future__ import annotations

import fcntl
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakSet

from sqlalchemy.engine import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from batchmap.errors import ConfigError

# The server drops a machine that has vanished after about a minute, and never one that is merely busy.
_SETTINGS = (
    "SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL tcp_keepalives_idle = 30; "
    "SET LOCAL tcp_keepalives_interval = 10; SET LOCAL tcp_keepalives_count = 3"
)
log = logging.getLogger(__name__)
_ours: WeakSet[Any] = WeakSet()
_held: WeakSet[TransactionLock] = WeakSet()


class FileLock:
    """A lock file beside a SQLite ledger."""

    def __init__(self, ledger: Path, token: str) -> None:
        self._path = Path(f"{ledger.resolve()}-{token}.lock")

    def hold(self) -> None:
        self._file = self._open()
        fcntl.flock(self._file, fcntl.LOCK_SH)

    def release(self) -> None:
        self._file.close()

    def is_held(self) -> bool:
        if not self._path.exists():
            return False
        with self._open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _open(self) -> BinaryIO:
        try:
            file = os.fdopen(os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o644), "rb", buffering=0)
        except OSError as error:
            raise ConfigError(
                f"Cannot open {self._path}: {error.strerror}. Make the ledger's folder writable."
            ) from None
        keep_from_children(file)
        return file


class TransactionLock:
    """An advisory lock of a PostgreSQL transaction, on a connection that also does all of its holder's work.

    Behind PgBouncer, a session's lock would stay with the server's connection. Between two pieces of work the
    open transaction has touched no table, so it holds up neither vacuuming nor an upgrade.
    """

    _conn: Connection | None = None

    def __init__(self, engine: Engine, token: str) -> None:
        self._engine, self._key = engine, int(token[:15], 16)
        # One message, so one round trip. The session's lock covers the moment between the two transactions.
        self._commit = (
            f"SELECT pg_advisory_lock_shared({self._key}); COMMIT; BEGIN; {_SETTINGS}; "
            f"SELECT pg_advisory_xact_lock_shared({self._key}); SELECT pg_advisory_unlock_shared({self._key})"
        )

    def hold(self) -> None:
        self.run("")
        _held.add(self)

    def run(self, work: Callable[[Connection], Any] | str) -> Any:
        """Do and commit the work, which may be a statement. It takes the lock again if the connection was lost."""
        try:
            if self._conn is None:
                self._conn, self._pool = self._engine.connect(), self._engine.pool
            statement, result = (work, None) if isinstance(work, str) else ("", work(self._conn))
            self._conn.exec_driver_sql(f"{statement}; {self._commit}").close()
        except BaseException:
            self._disconnect(is_usable=False)
            raise
        return result

    def release(self) -> None:
        """The connection goes back to the pool, so that the task need not queue for one to settle its batch."""
        _held.discard(self)
        self._disconnect(is_usable=True)

    def is_held(self) -> bool:
        with self._engine.begin() as conn:
            return not conn.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({self._key})").scalar()

    def _disconnect(self, *, is_usable: bool) -> None:
        if (conn := self._conn) is not None:
            self._conn = None
            with suppress(SQLAlchemyError):
                # It would stay open in a pool that has been given up since.
                if not is_usable or self._pool is not self._engine.pool:
                    conn.invalidate()
                conn.close()


def holds_a_connection() -> bool:
    """Whether this process keeps one for as long as its work takes."""
    return bool(_held)


def keep_from_children(file_or_connection: object) -> None:
    _ours.add(file_or_connection)


def _let_go() -> None:
    """In a forked child. It does not close them: a driver would say goodbye on the parent's connection."""
    for each in list(_ours):
        try:
            with open(os.devnull, "rb") as nothing:  # noqa: PTH123
                # pg8000 has no fileno() and no public name for its socket. A test fails if this one goes.
                os.dup2(nothing.fileno(), getattr(each, "_usock", each).fileno(), inheritable=False)
        except Exception as error:  # Each driver raises its own error for a closed connection.
            log.debug("A forked process could not let go of a %s: %r", type(each).__name__, error)
    _ours.clear()


os.register_at_fork(after_in_child=_let_go)
