"""From a URL as someone typed it to a SQLAlchemy engine: for SQLite, PostgreSQL, or Cloud SQL's connector."""

from __future__ import annotations

import atexit
import os
import re
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import create_engine, event
from sqlalchemy.engine import URL, Connection, Engine, ExceptionContext, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError, OperationalError
from sqlalchemy.pool import QueuePool

from batchmap.clouds import commands
from batchmap.errors import ConfigError, missing_extra
from batchmap.ledger.db.life_locks import keep_from_children
from batchmap.text import unquoted

CONNECT_SECONDS = 10
_SQLITE_LOCK_SECONDS = 60
_DRIVERS = ("psycopg2", "psycopg", "pg8000")
# Without these, a peer that vanishes would hold its pipeline's lock, or our task, for hours.
_LIBPQ_OPTIONS = {"connect_timeout": CONNECT_SECONDS, "keepalives_idle": 30, "application_name": "batchmap"}
_SESSION_SETTINGS = (
    "SET idle_in_transaction_session_timeout = '5min'; SET client_encoding = 'UTF8'; "
    # Taking the lock and then reading needs READ COMMITTED, whatever the server's default is.
    "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL READ COMMITTED"
)
_INSTANCE = "cloud_sql_instance"
_ROLES = ("roles/cloudsql.client", "roles/cloudsql.instanceUser")
_IP_TYPES = ("public", "private", "psc")
# SQLSTATE classes: a lost connection, a deadlock, a full server, a restart.
_MAY_PASS = ("08", "40", "53", "57")


def parse_url(text: str, setting: str) -> URL:
    text = unquoted(text)
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    # The text is never echoed: it may hold a password where no parser would find it.
    if url is None or "@" in (url.host or "") or (url.host and url.host not in _after_the_password(text)):
        raise ConfigError(
            f"The value of {setting} is not a database URL. Write postgresql://USER:PASSWORD@HOST/DATABASE, "
            "with @, / and : in the password percent-encoded, or sqlite:///FILE."
        )
    backend, _, driver = url.drivername.lower().partition("+")
    if backend in ("postgres", "postgresql"):
        if _INSTANCE in url.query:
            return url.set(drivername="postgresql+pg8000")
        if driver not in ("", *_DRIVERS):
            raise ConfigError(
                f"The value of {setting} names the driver {driver}. Use postgresql alone, or with one of "
                f"{', '.join(_DRIVERS)}."
            )
        # SQLAlchemy 2.1 changed its default driver. Composer ships this one.
        return url.set(drivername=f"postgresql+{driver or 'psycopg2'}")
    if backend != "sqlite":
        raise ConfigError(
            f"The value of {setting} names a {backend} database. The ledger needs PostgreSQL or SQLite."
        )
    if url.host or url.database in (None, "", ":memory:"):
        raise ConfigError(
            f"The value of {setting} names no SQLite file. Write sqlite:///relative.db or sqlite:////absolute.db."
        )
    return url.set(drivername="sqlite", database=str(Path(str(url.database)).expanduser().absolute()))


def without_secrets(url: URL) -> str:
    """The query goes too: libpq takes `password=` and `sslpassword=` there."""
    return str(URL.create(url.get_backend_name(), url.username, None, url.host, url.port, url.database))


def open_engine(url: URL) -> Engine:
    how: dict[str, Any] = (
        {"creator": _connect_function(url)} if _INSTANCE in url.query else {"connect_args": _options(url)}
    )
    try:
        engine = create_engine(
            url, future=True, poolclass=QueuePool, pool_size=1, hide_parameters=True, **how
        )
    except (ImportError, NoSuchModuleError):
        if (driver := url.get_driver_name()) == "psycopg2":
            raise missing_extra("postgres", "A PostgreSQL ledger") from None
        raise ConfigError(
            f"The ledger's URL, or sqlalchemy_scheme in its connection, names the driver {driver}, which is not "
            "installed. Install it, or use postgresql."
        ) from None
    if engine.dialect.name == "sqlite":
        event.listen(engine, "begin", _begin_sqlite)
    else:
        event.listen(engine, "connect", _configure_postgres)
    if url.get_driver_name() == "pg8000":
        event.listen(engine, "handle_error", _mark_passing_errors)
    return engine


def sql_state(error: BaseException) -> str | None:
    """PostgreSQL's code for an error, wherever the driver keeps it."""
    original = getattr(error, "orig", error)
    if original.args and isinstance(original.args[0], dict):
        return original.args[0].get("C")
    return getattr(original, "pgcode", None) or getattr(original, "sqlstate", None)


def _options(url: URL) -> dict[str, Any]:
    if url.get_backend_name() == "sqlite":
        # The driver's own BEGIN comes too late to take the write lock, so we issue ours.
        return {"timeout": _SQLITE_LOCK_SECONDS, "isolation_level": None, "check_same_thread": False}
    options = {name: value for name, value in _LIBPQ_OPTIONS.items() if name not in url.query}
    # Without an encoding the driver takes the database's, which may be ASCII.
    return {**options, "client_encoding": "utf8"} if url.get_driver_name().startswith("psycopg") else {}


def _connect_function(url: URL) -> Callable[[], Any]:
    """Connects through Google's connector, which needs pg8000. With no password in the URL, the login is by IAM."""
    options = {name: str(value).strip() for name, value in url.query.items()}
    instance, ip_type = options.pop(_INSTANCE), options.pop("ip_type", "public").lower()
    is_complete = instance.count(":") in (2, 3) and url.username and url.database
    if options or ip_type not in _IP_TYPES or not is_complete:
        raise ConfigError(
            f"A Cloud SQL ledger needs a user, a database and {_INSTANCE}=PROJECT:REGION:NAME. "
            f"Its only other option is ip_type, one of {', '.join(_IP_TYPES)}."
        )
    try:
        import pg8000
        from aiohttp import ClientError, ClientResponseError
        from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
        from google.cloud.sql.connector import exceptions
    except ImportError:
        raise missing_extra("cloudsql", "The Cloud SQL connector") from None
    wrong_settings = (exceptions.CloudSQLIPTypeError, exceptions.AutoIAMAuthNotSupported, ValueError)
    # PostgreSQL knows a service account by its address without this ending.
    user = str(url.username).removesuffix(".gserviceaccount.com")
    login = {"password": url.password} if url.password else {"enable_iam_auth": True}

    def connect() -> Any:
        try:
            return _connector(os.getpid()).connect(
                instance, "pg8000", user=user, db=url.database, ip_type=ip_type, **login
            )
        except (ClientError, GoogleAuthError, OSError, *wrong_settings) as error:
            refused = isinstance(error, ClientResponseError) and error.status in (400, 401, 403, 404)
            if refused or isinstance(error, (DefaultCredentialsError, *wrong_settings)):
                raise ConfigError(
                    f"Cannot connect to the Cloud SQL instance {instance}. Check its name, ip_type and the "
                    f"credentials, which need roles/cloudsql.client and roles/cloudsql.instanceUser. {error}",
                    fix=" && ".join(commands.grant_in_project("PROJECT", None, role) for role in _ROLES),
                ) from None
            # As the driver's own error, it is retried and explained like any lost connection.
            raise pg8000.InterfaceError(f"{instance}: {str(error) or type(error).__name__}") from None

    return connect


def _mark_passing_errors(context: ExceptionContext) -> None:
    """pg8000 reports a restart or a full server as a programming error, which would not be retried."""
    error = context.original_exception
    if (sql_state(error) or "").startswith(_MAY_PASS):
        raise OperationalError(None, None, error)


def _after_the_password(text: str) -> str:
    """From the last @ that is not inside an option's value."""
    return re.sub(r"[?&]\w+=[^&]*", "", text).rpartition("@")[2]


def _begin_sqlite(conn: Connection) -> None:
    conn.exec_driver_sql("BEGIN IMMEDIATE" if conn.get_execution_options().get("writes") else "BEGIN")


def _configure_postgres(connection: Any, _: object) -> None:
    keep_from_children(connection)
    with closing(connection.cursor()) as cursor:
        cursor.execute(_SESSION_SETTINGS)
    connection.commit()


@cache
def _connector(process_id: int) -> Any:
    """One for each process, since its thread does not survive a fork and each new one spends API quota."""
    from google.cloud.sql.connector import Connector

    connector = Connector(refresh_strategy="lazy")
    atexit.register(connector.close)
    return connector
