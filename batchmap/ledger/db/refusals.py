"""Telling a full PostgreSQL from one that refuses a login, or is down.

The drivers that are built on libpq give no SQLSTATE for a refused connection, only words in the server's
language. So the same libpq is asked again, and told to give the code in place of the words.
"""

from __future__ import annotations

import sys
from ctypes import CDLL, c_char_p, c_void_p, util
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector

from sqlalchemy.engine import Engine
from sqlalchemy.exc import DBAPIError

from batchmap.ledger.db.engine import CONNECT_SECONDS, sql_state

_TOO_MANY_CONNECTIONS = "53300"
_LINKED_TO_LIBPQ = ("psycopg2._psycopg", "psycopg_binary.pq", "psycopg_c.pq")
# From libpq-fe.h: PQERRORS_SQLSTATE, and what PQconnectPoll answers.
_CODES_ONLY, _CONNECTED, _READING, _WRITING = 3, 3, 1, 2
_EVENTS = {_READING: EVENT_READ, _WRITING: EVENT_WRITE}


def was_full(engine: Engine, error: BaseException) -> bool:
    """Whether the error is a refusal for want of a free connection."""
    if not isinstance(error, DBAPIError) or error.statement or error.connection_invalidated:
        return False
    if sql_state(error) or not engine.driver.startswith("psycopg"):
        return sql_state(error) == _TOO_MANY_CONNECTIONS
    library = next((sys.modules[name].__file__ for name in _LINKED_TO_LIBPQ if name in sys.modules), None)
    libpq = CDLL(library or util.find_library("pq"))
    libpq.PQconnectStartParams.restype, libpq.PQerrorMessage.restype = c_void_p, c_char_p
    given = engine.dialect.create_connect_args(engine.url)[1]
    settings = {
        "dbname" if name == "database" else name: str(value)  # SQLAlchemy 1.4 leaves that to the driver.
        for name, value in given.items()
        if isinstance(value, str | int)
    }
    names, values = (
        (c_char_p * (len(settings) + 1))(*map(str.encode, each)) for each in (settings, settings.values())
    )
    connection = c_void_p(libpq.PQconnectStartParams(names, values, 0))
    try:
        libpq.PQsetErrorVerbosity(connection, _CODES_ONLY)
        state = _WRITING
        while state in _EVENTS and _is_ready(libpq.PQsocket(connection), _EVENTS[state]):
            state = libpq.PQconnectPoll(connection)
        # If it connects, a place has just come free.
        return state == _CONNECTED or _TOO_MANY_CONNECTIONS in _codes_in(libpq.PQerrorMessage(connection))
    finally:
        libpq.PQfinish(connection)


def _is_ready(socket: int, event: int) -> bool:
    with DefaultSelector() as selector:
        return socket >= 0 and bool(selector.register(socket, event) and selector.select(CONNECT_SECONDS))


def _codes_in(refusals: bytes) -> list[str]:
    """There is a line for each address that was tried, and it ends in the code."""
    return [line.rpartition(" ")[2] for line in refusals.decode(errors="replace").splitlines()]
