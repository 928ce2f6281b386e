"""Opening the ledger, and running transactions on it."""

from __future__ import annotations

import logging
import random
import sqlite3
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from sqlalchemy import Table, func, select
from sqlalchemy.engine import Connection
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError
from sqlalchemy.sql.expression import ColumnElement

from batchmap.errors import BatchmapError, ConfigError, Unavailable
from batchmap.ledger.db import versions
from batchmap.ledger.db.engine import open_engine, parse_url, sql_state, without_secrets
from batchmap.ledger.db.life_locks import holds_a_connection
from batchmap.ledger.db.refusals import was_full
from batchmap.ledger.db.schema import identity

log = logging.getLogger(__name__)

# A row of a result, whose columns are attributes. SQLAlchemy 1.4 and 2 spell its type differently.
Row = Any
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Operation = Callable[Concatenate[Connection, Arguments], Result]

_UTF8_DATABASE = "createdb --encoding=UTF8 --locale=C --template=template0 NAME"
_UNTRANSLATABLE_CHARACTER = "22P05"
_TRIES = 5
_LONGEST_PAUSE = 8


class NotFound(ConfigError):
    """The ledger, pipeline or run that was asked for does not exist."""


class Condition(NamedTuple):
    location: str
    # None where there are no tables yet.
    revision: str | None
    is_current: bool
    # On PostgreSQL, where the user may not create tables: the statement that allows it.
    missing_grant: str | None = None


class Database:
    # Not a cached_property: on Python 3.11, one ledger that waits would hold up every other.
    _id: str | None = None

    def __init__(
        self, url: str, *, setting: str = "the ledger's URL", create: bool = True, upgrade: bool = True
    ) -> None:
        self._create = create
        self._may_upgrade = create and upgrade
        self._url = parse_url(url, setting)
        self._setting = setting
        self._engine = open_engine(self._url)
        # Where a SQLite ledger is.
        self.file = Path(str(self._url.database)) if self._engine.dialect.name == "sqlite" else None
        self._location = str(self.file or without_secrets(self._url))
        self._engine.update_execution_options(database=weakref.proxy(self))
        self._writer = self._engine.execution_options(writes=True)

    def __repr__(self) -> str:
        return f"Ledger({without_secrets(self._url)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def disconnect(self) -> None:
        """Give up the connection, as before a wait. The next call opens another."""
        self._engine.dispose()

    @property
    def id(self) -> str:
        """The ledger's own random id. Reading it first creates or upgrades the tables, where that is allowed."""
        if self._id:
            return self._id
        if self.file and not self._create and not self.file.is_file():  # Connecting would make the file.
            raise self._no_ledger()
        if self.file and not self.file.parent.is_dir():
            raise ConfigError(
                f"The folder {self.file.parent} does not exist. Create it, or correct {self._setting}."
            )
        self._id = self._persistently(self._open)
        return self._id

    def _open(self) -> str:
        with self._engine.begin() as conn:
            if (revision := versions.revision_of(conn)) is None:
                if not self._create:
                    raise self._no_ledger()
                self._require_utf8(conn)
        if revision != versions.REVISIONS[-1]:
            if revision and not self._may_upgrade:
                raise ConfigError(
                    f"The ledger at {self._location} has the older format {revision}, and this batchmap reads "
                    f"{versions.REVISIONS[-1]}. It was left untouched, because an older batchmap cannot use an "
                    "upgraded ledger. Use the release that your DAGs run. Or install this one wherever they run, "
                    "and then their next run, or `batchmap ledger upgrade`, upgrades the ledger."
                )
            versions.upgrade(self._engine)
        with self._engine.begin() as conn:
            return str(conn.execute(select(identity.c.id)).scalar_one())

    def _require_utf8(self, conn: Connection) -> None:
        """Only of a new ledger. One that is already in another encoding must still open."""
        if (
            not self.file
            and (encoding := conn.scalar(select(func.current_setting("server_encoding")))) != "UTF8"
        ):
            raise ConfigError(
                f"The database at {without_secrets(self._url)} has the encoding {encoding}, and names and errors "
                f"need UTF8. Make another with `{_UTF8_DATABASE}`, and name it in {self._setting}."
            )

    def _no_ledger(self) -> NotFound:
        return NotFound(
            f"There is no ledger at {self._location}. Check {self._setting}. "
            "A pipeline's first run creates its ledger."
        )

    def condition(self) -> Condition:
        """Inspect the database without changing it. This works also where the ledger is missing or older."""
        if self.file and not self.file.exists():  # Connecting would make the file.
            return Condition(self._location, None, is_current=False)
        return self._persistently(self._inspect)

    def _inspect(self) -> Condition:
        with self._engine.begin() as conn:
            if (revision := versions.revision_of(conn)) is None:
                self._require_utf8(conn)
            grant = None if self.file else _missing_grant(conn)
        return Condition(self._location, revision, revision == versions.REVISIONS[-1], grant)

    def upgrade(self) -> tuple[str | None, str]:
        """Create or upgrade the tables now. Returns the format before, if there was one, and after."""
        before = self.condition().revision
        self._may_upgrade = True
        _ = self.id
        return before, versions.REVISIONS[-1]

    def read(
        self, operation: Operation[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return self._transact(lambda conn: operation(conn, *args, **kwargs), False)

    def write(
        self, operation: Operation[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """On SQLite it takes the write lock at once."""
        return self._transact(lambda conn: operation(conn, *args, **kwargs), True)

    def _transact(self, work: Callable[[Connection], Result], writes: bool) -> Result:
        def once() -> Result:
            with (self._writer if writes else self._engine).begin() as conn:
                return work(conn)

        _ = self.id
        return self._persistently(once)

    def _persistently(self, work: Callable[[], Result]) -> Result:
        """Ride out a restart or a full server. Every transaction here is safe to repeat."""
        tries = 0
        while True:
            try:
                return work()
            except (DBAPIError, sqlite3.Error) as error:
                tries += 1
                if not _may_pass(error) or (tries % _TRIES == 0 and not self._waits_for_room(error)):
                    raise self._explain(error) from None
            time.sleep(random.uniform(0.1, min(2 ** min(tries, 10) / 8, _LONGEST_PAUSE)))

    def _waits_for_room(self, error: Exception) -> bool:
        """A run waits for as long as the server is full, since the tasks that fill it may work for hours.

        A person who inspects does not. Nor does one of those tasks, or they could all wait for each other.
        """
        if waits := self._create and not holds_a_connection() and was_full(self._engine, error):
            log.warning("The database at %s has no free connection. Waiting for one.", self._location)
        return waits

    def _explain(self, error: Exception) -> BatchmapError:
        said = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        if self._url.password and len(str(self._url.password)) > 3:
            said = said.replace(str(self._url.password), "***")
        start = f"Cannot use the ledger at {without_secrets(self._url)}: {said}."
        if sql_state(error) == _UNTRANSLATABLE_CHARACTER:
            return ConfigError(
                f"{start} Nothing is lost. Make a database with `{_UTF8_DATABASE}`, copy the ledger into it with "
                f"pg_dump and psql, and name it in {self._setting}."
            )
        if _may_pass(error):
            return Unavailable(f"{start} Check {self._setting}, and that the database is up and reachable.")
        return ConfigError(f"{start} Check {self._setting}, and that its user may create and change tables.")


def _missing_grant(conn: Connection) -> str | None:
    may_create = func.has_schema_privilege(func.current_schema(), "CREATE")
    user, schema, allowed = conn.execute(select(func.current_user(), func.current_schema(), may_create)).one()
    quote = conn.dialect.identifier_preparer.quote
    return None if allowed else f"GRANT USAGE, CREATE ON SCHEMA {quote(schema or 'public')} TO {quote(user)}"


def _may_pass(error: BaseException) -> bool:
    lost_connection = isinstance(error, DBAPIError) and error.connection_invalidated
    return lost_connection or isinstance(error, OperationalError | InterfaceError | sqlite3.OperationalError)


def public_id(conn: Connection, batch: int) -> str:
    return f"{conn.get_execution_options()['database'].id}-{batch}"


def batch_number(conn: Connection, batch_id: str) -> int:
    database, (ledger, _, number) = conn.get_execution_options()["database"], batch_id.partition("-")
    if ledger != database.id or not number.isdecimal():
        raise ConfigError(
            f"Batch {batch_id!r} was not claimed in the ledger at {without_secrets(database._url)}, whose id is "
            f"{database.id}. Make {database._setting} name the same database on every worker."
        )
    return int(number)


def count_rows(conn: Connection, table: Table, *where: ColumnElement[bool]) -> int:
    return conn.execute(select(func.count()).select_from(table).where(*where)).scalar_one()


def values_where(conn: Connection, column: ColumnElement[Any], *where: ColumnElement[bool]) -> Sequence[Any]:
    return conn.scalars(select(column).where(*where)).all()


def rows_where(conn: Connection, table: Table, *where: ColumnElement[bool]) -> Sequence[Row]:
    return conn.execute(select(table).where(*where)).all()


def update_where(conn: Connection, table: Table, *where: ColumnElement[bool], **values: object) -> int:
    """Returns how many rows it changed."""
    return conn.execute(table.update().where(*where).values(values)).rowcount
