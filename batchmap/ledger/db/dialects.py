"""The few statements that differ between SQLite and PostgreSQL."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum
from functools import wraps
from itertools import groupby
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Integer,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    func,
    literal,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Insert, Select, Update

from batchmap.ledger.db.schema import Key, Utc

Shape = ParamSpec("Shape")
Statement = TypeVar("Statement")
# SQLite gives milliseconds; the zeros match the microseconds that SQLAlchemy stores.
NOW = {"sqlite": "strftime('%Y-%m-%d %H:%M:%f000', 'now')", "postgresql": "clock_timestamp()"}


class Wildcard(Enum):
    """As GLOB and LIKE spell them."""

    ANY = ("*", "%")
    ONE = ("?", "_")


def is_sqlite(conn: Connection) -> bool:
    return conn.dialect.name == "sqlite"


def built_once(
    build: Callable[Concatenate[Connection, Shape], Statement],
) -> Callable[Concatenate[Connection, Shape], Statement]:
    """Keep a statement for each dialect and set of arguments. Building one takes longer than running it."""
    statements: dict[object, Statement] = {}

    @wraps(build)
    def statement(conn: Connection, /, *args: Shape.args, **kwargs: Shape.kwargs) -> Statement:
        key = (conn.dialect.name, *args, *kwargs.items())
        if key not in statements:
            statements[key] = build(conn, *args, **kwargs)
        return statements[key]

    return statement


def clock(conn: Connection) -> ColumnElement[datetime]:
    return literal_column(NOW[conn.dialect.name], Utc).label("now")


def inline(word: str) -> ColumnElement[str]:
    """One of our own constants, written into the SQL: a bound value cannot use a partial index."""
    return literal_column(f"'{word}'", Text)


def among(conn: Connection, column: Column[Any], values: Collection[Any]) -> ColumnElement[bool]:
    """`column IN values` with a single parameter, however many values there are."""
    return among_parameter(conn, column, literal(packed(conn, values), Text))


def among_parameter(conn: Connection, column: Column[Any], values: ColumnElement[str]) -> ColumnElement[bool]:
    """`among`, for a parameter that will hold `packed` values."""
    if is_sqlite(conn):
        return column.in_(select(func.json_each(values).table_valued("value").c.value))
    is_number = isinstance(column.type, Integer) or column.name.endswith("id")
    return column == any_(cast(values, postgresql.ARRAY(BigInteger() if is_number else Text())))


def packed(conn: Connection, values: Collection[Any]) -> str:
    """A JSON list, or PostgreSQL's text for an array, which it reads far faster than ARRAY[…]."""
    if is_sqlite(conn):
        return _to_json(list(values))
    quoted = (
        str(each) if isinstance(each, int) else '"' + re.sub(r'["\\]', r"\\\g<0>", each) + '"'
        for each in values
    )
    return "{" + ",".join(quoted) + "}"


def for_each(
    conn: Connection,
    values: ColumnElement[str],
    kind: type[BigInteger | Text],
    table: Table,
    query: Callable[[ColumnElement[Any]], Select[Any]],
) -> Select[Any]:
    """The rows of `table` that `query`, with a limit or offset of its own, finds for each `packed` value."""
    if is_sqlite(conn):  # It has no LATERAL.
        each, outer = func.json_each(values).table_valued("value"), table.alias()
        own = query(each.c.value).correlate(each)
        columns = [outer.c[column.name] for column in own.selected_columns]
        return select(*columns).select_from(
            each.join(outer, outer.c.id.in_(own.with_only_columns(table.c.id)))
        )
    each = func.unnest(cast(values, postgresql.ARRAY(kind()))).table_valued("value").render_derived()
    found = query(each.c.value).correlate(each).lateral()
    return select(found).select_from(each.join(found, true()))


def among_keys(conn: Connection, column: Column[Any], keys: Collection[Any]) -> ColumnElement[bool]:
    """`among`, with bounds. Without them PostgreSQL may scan a whole table, as before it has analysed its growth."""
    found = among(conn, column, keys)
    return found if is_sqlite(conn) or not keys else found & (column >= min(keys)) & (column <= max(keys))


def not_among(conn: Connection, column: Column[Any], values: Collection[Any]) -> ColumnElement[bool]:
    """Not `~among`: SQLAlchemy 1.4 turns that into `!= ANY`, which is nearly always true."""
    return among(conn, column, values).is_not(True)


def has_shape(conn: Connection, column: Column[Any], shape: Sequence[str | Wildcard]) -> ColumnElement[bool]:
    """Literal text and wildcards, in exact letter case, which SQLite's LIKE ignores."""
    if is_sqlite(conn):
        glob = (
            each.value[0] if isinstance(each, Wildcard) else re.sub(r"[*?[]", r"[\g<0>]", each)
            for each in shape
        )
        return column.op("GLOB", is_comparison=True)("".join(glob))
    return column.like(
        "".join(each.value[1] if isinstance(each, Wildcard) else _for_like(each) for each in shape)
    )


def has_text(conn: Connection, column: Column[Any], text: str) -> ColumnElement[bool]:
    """Literal text anywhere, with A to Z in either case."""
    pattern = f"%{_for_like(text)}%"
    return column.like(pattern, escape="\\") if is_sqlite(conn) else column.collate("C").ilike(pattern)


def matches_regex(conn: Connection, column: ColumnElement[Any], regex: str) -> ColumnElement[bool]:
    """Anywhere in the text, with a dot that takes line breaks too. On SQLite, once in a statement."""
    if not is_sqlite(conn):
        return column.regexp_match(regex)
    # Twice as fast as SQLAlchemy's REGEXP, which looks the pattern up for every row.
    search = re.compile(regex, re.DOTALL).search
    conn.connection.create_function("batchmap_matches", 1, lambda text: search(text) is not None)
    return func.batchmap_matches(column, type_=Boolean)


def step_number(
    conn: Connection, column: Column[Any], start: datetime, step: timedelta
) -> ColumnElement[Any]:
    """How many whole steps after `start` a later time lies."""
    first, seconds = int(start.timestamp()), int(step.total_seconds())
    if is_sqlite(conn):
        # In milliseconds, from julianday, which is faster than strftime.
        since_1970 = f"CAST((julianday({column}) - 2440587.5) * 86400000 + 0.5 AS INTEGER)"
        return literal_column(f"({since_1970} - {first * 1000}) / {seconds * 1000}")
    return literal_column(f"floor((date_part('epoch', {column}) - {first}) / {seconds})")


def as_json(conn: Connection, columns: Sequence[Column[Any]]) -> ColumnElement[str]:
    """The text of a JSON object that holds a row's values by name."""
    pairs = [each for column in columns for each in (inline(column.name), column)]
    return cast((func.json_object if is_sqlite(conn) else func.json_build_object)(*pairs), Text)


def from_json(conn: Connection, text: Column[Any], column: Column[Any]) -> ColumnElement[Any]:
    """The value that `as_json` kept of a column."""
    if is_sqlite(conn):
        return func.json_extract(text, inline(f"$.{column.name}"))
    value = cast(text, postgresql.JSON).op("->>", return_type=Text)(inline(column.name))
    return value if column.type is Key else cast(value, column.type)


def insert_if_absent(conn: Connection, table: Table) -> Insert:
    return (sqlite if is_sqlite(conn) else postgresql).insert(table).on_conflict_do_nothing()  # type: ignore[no-any-return]


def insert_many(
    conn: Connection,
    table: Table,
    names: Sequence[str],
    rows: Sequence[Sequence[object]],
    shared: Mapping[str, object],
    *,
    if_absent: bool = False,
) -> None:
    """Insert rows in order, as one JSON parameter. Each also gets the `shared` values."""
    if not rows:
        return
    own, constants = {}, dict(shared)
    for name, values in zip(names, zip(*rows, strict=True), strict=True):
        if values.count(values[0]) == len(rows):  # A parameter is quicker than a field of every row.
            constants[name] = values[0]
        else:
            own[name] = values
    constants = {name: value for name, value in constants.items() if value is not None}
    text = _to_json(list(zip(*own.values(), strict=True)) or [()] * len(rows))
    conn.execute(
        _insert_from_json(conn, table, tuple(own), tuple(constants), if_absent),
        {f"all_{name}": value for name, value in constants.items()} | {"rows": text},
    )


def update_many(
    conn: Connection, table: Table, changes: Mapping[int, Mapping[str, object]], **shared: object
) -> None:
    """Give each row, by its id, its own values and the `shared` ones, which may be SQL expressions.

    It costs a round trip for each set of columns. PostgreSQL's drivers send one for each row of an executemany.
    """
    by_columns = defaultdict(list)
    for values, ids in groupby(changes, changes.__getitem__):
        by_columns[tuple(values)].append((list(ids), values))
    for names, alike in by_columns.items():
        if len(alike) == 1 or is_sqlite(conn):  # SQLite has no UPDATE FROM before 3.33, and no round trips.
            statement = _update_by_ids(conn, table)
            parameters: Any = [{"ids": packed(conn, ids), **values} for ids, values in alike]
        else:
            statement = _update_from_json(conn, table, names)
            parameters = {"rows": _to_json([(id_, *its.values()) for ids, its in alike for id_ in ids])}
        conn.execute(statement.values(shared) if shared else statement, parameters)


def update_rows(conn: Connection, table: Table, ids: Collection[int], **values: object) -> None:
    """Give all of these rows the same plain values."""
    if ids:
        conn.execute(_update_by_ids(conn, table), {"ids": packed(conn, ids), **values})


def _for_like(text: str) -> str:
    return re.sub(r"[%_\\]", r"\\\g<0>", text)


@built_once
def _insert_from_json(
    conn: Connection, table: Table, names: tuple[str, ...], shared: tuple[str, ...], if_absent: bool
) -> Insert:
    source, fields = _json_rows(conn, table, names)
    constants = [bindparam(f"all_{name}", type_=table.c[name].type) for name in shared]
    insert = insert_if_absent(conn, table) if if_absent else table.insert()
    # Without a WHERE, SQLite would read ON CONFLICT as the start of a join's condition.
    return insert.from_select(
        [*names, *shared], select(*fields, *constants).select_from(source).where(true())
    )


@built_once
def _update_by_ids(conn: Connection, table: Table) -> Update:
    return table.update().where(among_parameter(conn, table.c.id, bindparam("ids", type_=Text)))


@built_once
def _update_from_json(conn: Connection, table: Table, names: tuple[str, ...]) -> Update:
    _, (id_, *fields) = _json_rows(conn, table, ("id", *names))
    return table.update().where(table.c.id == id_).values(dict(zip(names, fields, strict=True)))


def _json_rows(conn: Connection, table: Table, names: Sequence[str]) -> tuple[Any, list[ColumnElement[Any]]]:
    """The parameter `rows` as a table, and its fields as values for these columns."""
    rows = bindparam("rows", type_=Text)
    if is_sqlite(conn):
        source = func.json_each(rows).table_valued("value")
        return source, [func.json_extract(source.c.value, inline(f"$[{n}]")) for n in range(len(names))]
    source = func.jsonb_array_elements(cast(rows, postgresql.JSONB)).table_valued("value")
    field = source.c.value.op("->>", return_type=Text)
    return source, [_from_text(field(literal_column(str(n))), table.c[name]) for n, name in enumerate(names)]


def _from_text(value: ColumnElement[str], column: Column[Any]) -> ColumnElement[Any]:
    if isinstance(column.type, Utc):
        return cast(value + inline("+00"), Utc)
    return value if column.type is Key or isinstance(column.type, Text) else cast(value, column.type)


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_time_as_stored)


def _time_as_stored(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(" ", "microseconds").removesuffix("+00:00")
