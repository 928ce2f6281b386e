"""Which items a name, a glob or a filter means, and pages of them."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from sqlalchemy import Column, and_, case, exists, func, literal_column, or_, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.errors import ConfigError
from batchmap.ledger.db.database import NotFound, Row, public_id
from batchmap.ledger.db.dialects import (
    Wildcard,
    among,
    built_once,
    from_json,
    has_shape,
    has_text,
    inline,
    is_sqlite,
    matches_regex,
)
from batchmap.ledger.db.rows import IS_PENDING, is_in_place, known_pipeline, load_items, with_keys
from batchmap.ledger.db.schema import batches, executions, items, pipelines, runs
from batchmap.ledger.db.seeking import latest_runs_of
from batchmap.ledger.queries.failures import signatures_in
from batchmap.model import Priority, Reason, State
from batchmap.records.rows import ItemPage, ItemRecord, Window
from batchmap.selection import RETRYING, SHOWN, UNREADY, Selection
from batchmap.sources.patterns import alternatives, escape, matcher, pieces
from batchmap.storage import SERVICES, is_whole
from batchmap.storage.paths import address_of, key_of
from batchmap.text import composed, printable, sample_lines, spellings, storable, unquoted

# Sets that both databases read as the matcher does, and further ones that at least stand for one character.
_PORTABLE_SET = re.compile(r"\[([!^]?)((?:0-9|a-z|A-Z|[0-9A-Za-z])+)\]")
_SIMPLE_SET = re.compile(r"\[[!^]?[\w-]+\]")
_LEADING_STARS = re.compile(r"^(\*\*+/|\*)+")
# A regular expression, since it is tried on every key that a glob reads.
_SCHEME_AND_BUCKET = re.compile(f"^(?:{'|'.join(each.scheme or 'file://' for each in SERVICES)})[^/]*/")
_MOST_ALTERNATIVES = 50
# With more names than this, reading every key is quicker than having the database try each name on it.
_FEW_NAMES = 10

RECORD_COLUMNS = [items.c[each.name] for each in fields(ItemRecord)]
_IS_LONG = func.length(items.c.result) > 1000
_EXPORTED: list[Any] = [
    *(case((~_IS_LONG, each)) if each is items.c.result else each for each in RECORD_COLUMNS),
    _IS_LONG,
]
_ITEMS_A_PAGE = 5000
_LARGEST_READ = 50_000
_PRIORITY_WORDS = {each.value: each.word for each in Priority}
# Joins a scope to a key.
_BETWEEN = "\x1f"
# One that its job put off has a time to wait for too, but has not failed.
HAS_FAILED_BEFORE = and_(items.c.retry_at.is_not(None), items.c.reason.is_distinct_from(inline(Reason.LATER)))
_KINDS_OF_WAIT = {RETRYING: HAS_FAILED_BEFORE, UNREADY: and_(items.c.awaits.is_not(None), IS_PENDING)}
# It waits for its turn, and not for a retry.
IS_IN_LINE = and_(items.c.state == inline(State.PENDING), items.c.retry_at.is_(None))
# The database cannot count a glob's matches, so they are read, and only this many on each side of the page.
MOST_MATCHED = 10_000


class KeyGlob:
    """A glob that a person typed. SQL narrows the keys down with `sieve`, and `matches` decides."""

    def __init__(self, text: str) -> None:
        self._anchored = is_whole(text)
        # Pasted text such as "take [2].mp4" or "*[1080p].mp4" should find the files that have it.
        literal = "*".join(map(escape, text.split("*")))
        readings = dict.fromkeys([text, literal] if re.search(r"[\[{\\]", text) else [text])
        forms = (form.rstrip("/") for reading in readings for form in spellings(reading))
        self._globs = [glob for glob in forms if not glob.endswith("\\")]
        covered = ["/**"] if text.endswith("/") else ["", "/**"]
        start = "" if self._anchored else "**/"
        self._match = matcher([start + glob + end for glob in self._globs for end in covered])

    def matches(self, key: str) -> object:
        return self._match(key if self._anchored else _SCHEME_AND_BUCKET.sub("", key).lstrip("/"))

    def sieve(self, conn: Connection, column: Column[Any]) -> list[ColumnElement[bool]]:
        """Conditions that matching keys meet, and few others. The cheaper one comes first.

        Unlike the matcher, they take a doubled slash literally, as a bucket does.
        """
        globs = [each for glob in self._globs for each in alternatives(glob)]
        if not 0 < len(globs) <= _MOST_ALTERNATIVES:
            return []
        shaped = or_(*(self._shaped(conn, column, glob) for glob in globs))
        # The search starts anywhere, so a leading star adds nothing, and it would make the search quadratic.
        either = "|".join(
            "".join(regex for _, regex in _in_sql(_LEADING_STARS.sub("", glob))) for glob in globs
        )
        # PostgreSQL takes a regular expression to be as cheap as LIKE, and would try it first. A CASE
        # around the whole condition would make it expect many rows, and scan with one process.
        key = column if is_sqlite(conn) else case((shaped, column))
        return [shaped, matches_regex(conn, key, f"{'^' if self._anchored else ''}(?:{either})(?:/|$)")]

    def _shaped(self, conn: Connection, column: Column[Any], glob: str) -> ColumnElement[bool]:
        shape = [piece for piece, _ in _in_sql(glob)]
        if not self._anchored:
            return has_shape(conn, column, [Wildcard.ANY, *shape, Wildcard.ANY])
        if "**" in glob or "[" in glob:
            return has_shape(conn, column, [*shape, Wildcard.ANY])
        # A star at the wrong depth is the usual mistake, and a wildcard in SQL crosses folders.
        folder: list[str | Wildcard] = [Wildcard.ANY, "/"]
        deeper = has_shape(conn, column, [*folder * (glob.count("/") + 1), Wildcard.ANY])
        inside = has_shape(conn, column, [*shape, "/", Wildcard.ANY])
        return case((deeper, inside), else_=has_shape(conn, column, shape))


@built_once
def changed_by(conn: Connection) -> dict[str, ColumnElement[bool]]:
    """The items that each action changes."""
    state, is_pending = items.c.state, items.c.state == inline(State.PENDING)
    # A new version is new work, which no requeue asked for.
    is_same = from_json(conn, items.c.before_requeue, items.c.version) == items.c.version
    can_go_back = and_(items.c.before_requeue.is_not(None), is_same)
    return {
        "requeue": and_(state != inline(State.RUNNING), or_(~is_pending, items.c.retry_at.is_not(None))),
        "skip": or_(
            is_pending,
            state == inline(State.FAILED),
            items.c.reason.is_not_distinct_from(inline(Reason.OUTSIDE)),
        ),
        "undo": and_(is_pending, can_go_back),
        "unskip": and_(state == inline(State.SKIPPED), items.c.reason.is_(None), can_go_back),
    }


def _offers(conn: Connection, pipeline: Row) -> dict[str, ColumnElement[bool]]:
    """The items for which the page has each of its buttons."""
    changes, before = changed_by(conn), partial(from_json, conn, items.c.before_requeue)
    was_requeued = or_(before(items.c.state) != inline(State.PENDING), before(items.c.retry_at).is_not(None))
    return changes | {
        "requeue": and_(changes["requeue"], is_in_place(pipeline)),
        "undo": and_(changes["undo"], was_requeued),
        "prioritize": and_(IS_IN_LINE, items.c.priority != Priority.HIGH.value),
        "reset": and_(IS_IN_LINE, items.c.priority != Priority.NORMAL.value),
    }


def _with_text(conn: Connection, column: Column[Any], text: str) -> ColumnElement[bool]:
    return or_(*(has_text(conn, column, each) for each in spellings(text)))


def _known_among(conn: Connection, pipeline: Row, keys: Collection[str]) -> set[str]:
    return set(conn.scalars(select(items.c.key).where(with_keys(conn, pipeline.id, keys))))


def resolved(conn: Connection, pipeline: Row, selection: Selection) -> Selection:
    """With the ledger's own key for each name. A name that fits no key stays, and one that fits several raises."""
    if selection.release:
        selection = replace(selection, release=_release_meant(conn, pipeline, selection.release))
    doubtful = {name for name in selection.keys or () if not _has_one_reading(name)}
    if not doubtful:
        return selection
    meant = keys_meant(conn, pipeline, doubtful)
    if several := sorted(name for name, keys in meant.items() if len(keys) > 1):
        keys, more = meant[several[0]], f" {len(several) - 1:,} more names fit several." * (len(several) > 1)
        listed = ", ".join(sample_lines(keys[:SHOWN], len(keys), indent=""))
        raise ConfigError(f"Several files have the name {several[0]}: {listed}. Give the whole key.{more}")
    return replace(selection, keys=tuple(meant.get(name, [name])[0] for name in selection.keys or ()))


def keys_meant(conn: Connection, pipeline: Row, names: Collection[str]) -> dict[str, list[str]]:
    """For each name that fits any: the key that it is, or else all the keys that end with it."""
    readings = {name: [name, name.strip(), *spellings(unwrapped(name))] for name in names}
    known = _known_among(conn, pipeline, {each for its in readings.values() for each in its})
    meant = {
        name: keys[:1] for name, its in readings.items() if (keys := [each for each in its if each in known])
    }
    rest = {name: unwrapped(name) for name in names if name not in meant}
    # A whole key that is not ASCII is searched for too: its parts may be in different Unicode forms.
    endings = {
        name: composed(text if is_whole(text) else f"/{text}")
        for name, text in rest.items()
        if not (is_whole(text) and text.isascii())
    }
    found = _ending_with(conn, pipeline, set(endings.values())) if endings else {}
    fits = {
        name: sorted(
            key for key in found.get(ending, ()) if not is_whole(rest[name]) or composed(key) == ending
        )
        for name, ending in endings.items()
    }
    return meant | {name: keys for name, keys in fits.items() if keys}


def keys_like(conn: Connection, pipeline: Row, name: str) -> list[str]:
    """A few keys that hold the last part of the name, in either letter case. One more than is shown."""
    part = name.rstrip("/").rpartition("/")[2] or name
    query = select(items.c.key).where(items.c.pipeline_id == pipeline.id, _with_text(conn, items.c.key, part))
    return sorted(conn.execute(query.distinct().limit(SHOWN + 1)).scalars())


def unwrapped(name: str) -> str:
    """Without the spaces, quotes, ./ or file:// that pasting adds."""
    text = name.strip()
    if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"`":
        text = text[1:-1]
    text = text.removeprefix("./")
    return key_of(address) if is_whole(address := address_of(text)) else text


def page_of_items(
    conn: Connection, name: str, selection: Selection, limit: int, after: int | None
) -> ItemPage:
    found = selected(
        conn, known_pipeline(conn, name), selection, RECORD_COLUMNS, after=after, first_read=limit + 1
    )
    rows = list(islice(found, limit + 1))
    return ItemPage([as_record(row) for row in rows[:limit]], rows[limit - 1].id if rows[limit:] else None)


def with_whole_keys(conn: Connection, name: str, selection: Selection) -> Selection:
    return resolved(conn, known_pipeline(conn, name), selection)


def next_page(
    conn: Connection, name: str, selection: Selection, after: int | None
) -> dict[int, ItemRecord | None]:
    """The next items of an export by id. Those with a long result are None, so that memory stays flat."""
    rows = selected(
        conn, known_pipeline(conn, name), selection, _EXPORTED, after=after, first_read=_ITEMS_A_PAGE
    )
    return {row[-1]: None if row[-2] else as_record(row) for row in islice(rows, _ITEMS_A_PAGE)}


def whole_records(conn: Connection, ids: list[int]) -> dict[int, ItemRecord]:
    return {row[0]: as_record(row[1:]) for row in load_items(conn, ids, *RECORD_COLUMNS)}


def as_record(row: Row) -> ItemRecord:
    """From a row that starts with `RECORD_COLUMNS`. By position, since building it by name takes a quarter longer."""
    key, state, *plain, result, output, awaits, release, priority = row[: len(RECORD_COLUMNS)]
    rest: list[Any] = [
        *plain,
        result and json.loads(result),
        output,
        awaits if state == State.PENDING else None,
        release,
        _PRIORITY_WORDS[priority],
    ]
    return ItemRecord(key, State(state), *rest)


def selected(
    conn: Connection,
    pipeline: Row,
    selection: Selection,
    columns: Sequence[Column[Any]],
    *also: ColumnElement[bool],
    after: int | None = None,
    first_read: int = _LARGEST_READ,
    upwards: bool = False,
) -> Iterator[Row]:
    """Rows of `columns`, which start with the key, and then the id. The highest id comes first, unless `upwards`."""
    glob = KeyGlob(selection.match) if selection.match else None
    where = conditions(conn, pipeline, selection) + (glob.sieve(conn, items.c.key) if glob else [])
    query = (
        select(*columns, items.c.id)
        .where(*where, *also)
        .order_by(items.c.id if upwards else items.c.id.desc())
    )
    size = first_read
    while True:
        rest = query if after is None else query.where(items.c.id > after if upwards else items.c.id < after)
        rows = conn.execute(rest.limit(size)).all()
        yield from (row for row in rows if glob.matches(row[0])) if glob else rows
        if len(rows) < size:
            return
        after, size = rows[-1].id, min(size * 8, _LARGEST_READ)


def conditions(conn: Connection, pipeline: Row, selection: Selection) -> list[ColumnElement[bool]]:
    """Every filter but the glob, which SQL alone cannot decide."""
    selection = resolved(conn, pipeline, selection)
    where = _candidates(conn, pipeline, selection)
    if selection.keys and selection.scopes:
        rows = [scope + _BETWEEN + key for key, scope in zip(selection.keys, selection.scopes, strict=True)]
        both: Any = (items.c.scope + inline(_BETWEEN) + items.c.key).label("scope_and_key")
        where.append(among(conn, both, rows))
    texts = ((items.c.error, selection.error), (items.c.key, selection.contains))
    return [
        *where,
        *([items.c.updated_at >= selection.since] if selection.since else []),
        *(items.c.updated_at < end for end in (selection.until, selection.previewed_at) if end),
        *(_with_text(conn, column, text) for column, text in texts if text),
    ]


def find_runs(conn: Connection, pipeline: Row, run_id: str, dag_id: str | None = None) -> list[int]:
    """Two DAGs that share a pipeline may use the same run id."""
    query = select(runs.c.id).where(runs.c.pipeline_id == pipeline.id, runs.c.name == run_id)
    if found := conn.scalars(query if dag_id is None else query.where(runs.c.dag_id == dag_id)).all():
        return list(found)
    names = ", ".join(map(repr, conn.scalars(latest_runs_of(pipeline.id, runs.c.name).limit(3))))
    raise NotFound(
        f"The pipeline {pipeline.name!r} has no run {run_id!r}, or it was pruned. "
        + (f"Its latest runs are {names}." if names else "It has no runs on record.")
    )


def window(conn: Connection, name: str, selection: Selection, *, limit: int, after: int | None) -> Window:
    """The same items as `page_of_items` gives, with what the web page shows around them."""
    pipeline = known_pipeline(conn, name)
    totals: Counter[str] = Counter()
    earlier = _side(conn, pipeline, selection, limit, totals, after - 1, upwards=True) if after else []
    before = totals["files"]
    later = _side(conn, pipeline, selection, limit, totals, after, upwards=False)
    page = select(*RECORD_COLUMNS).where(among(conn, items.c.id, later[:limit])).order_by(items.c.id.desc())
    return Window(
        items=[as_record(row) for row in conn.execute(page)],
        next=later[limit - 1] if later[limit:] else None,
        previous=earlier[limit] if earlier[limit:] else None,
        before=before,
        total=totals["files"],
        is_exact=not totals["uncounted"],
        actions=[action for action in _offers(conn, pipeline) if totals[action] or totals["uncounted"]],
    )


def known_keys(conn: Connection, name: str, keys: Collection[str]) -> set[str]:
    pipeline = conn.execute(select(pipelines).where(pipelines.c.name == storable(name))).first()
    return _known_among(conn, pipeline, set(map(storable, keys))) if pipeline else set()


def names_that_have_run(conn: Connection) -> list[str]:
    """Not those that were only paused, or imported into."""
    has_run = or_(pipelines.c.source.is_not(None), exists().where(runs.c.pipeline_id == pipelines.c.id))
    return sorted(conn.execute(select(pipelines.c.name).where(has_run)).scalars())


def never_run(name: str, have_run: list[str]) -> str:
    others = f"These have: {', '.join(have_run)}." if have_run else "Nor has any other."
    return f"No pipeline named {name!r} has run with this ledger. {others} Check that the DAG spells it the same."


def _release_meant(conn: Connection, pipeline: Row, typed: str) -> str:
    own = select(items.c.release).where(items.c.pipeline_id == pipeline.id, items.c.release.is_not(None))
    if conn.execute(own.where(items.c.release == typed).limit(1)).first():
        return typed
    # A release whose files have all been redone is still known, until its runs are pruned.
    launched = select(executions.c.release).filter_by(pipeline_id=pipeline.id).group_by(executions.c.release)
    latest = conn.scalars(launched.order_by(func.max(executions.c.created_at).desc())).all()
    known: list[str] = [each for each in dict.fromkeys([*latest, *conn.scalars(own.distinct())]) if each]
    name = unquoted(typed)
    # In either case: all of it, an image's tag or last part, or the start of its digest.
    is_digest = re.fullmatch(r"(.*sha256:)?[0-9a-f]{7,}", name, re.IGNORECASE)
    digest = f"|(sha256:|(?=.*sha256:)){re.escape(name)}[0-9a-f]*$" if is_digest else ""
    alike = re.compile(f"(^|[:/@])({re.escape(name)}(@|$){digest})", re.IGNORECASE)
    fits = [each for each in known if each in (typed, name)] or list(filter(alike.search, known))
    if len(fits) == 1:
        return fits[0]
    listed = printable(", ".join(sample_lines((fits or known)[:SHOWN], len(fits or known), indent="")))
    if fits:
        raise ConfigError(f"Several releases fit {typed[:120]!r}: {listed}. Give the whole of one.")
    raise NotFound(
        f"The pipeline {pipeline.name!r} has no release {typed[:120]!r}. "
        + (
            f"It has: {listed}."
            if known
            else "None is on record. Set release= on the pipeline to record one."
        )
    )


def _in_sql(glob: str) -> Iterator[tuple[str | Wildcard, str]]:
    """Each piece of the glob as `has_shape` takes it, and as a regular expression that both databases read alike."""
    for kind, text in pieces(glob):
        if kind == "text":
            yield text, re.escape(text)
        elif kind in ("star", "globstar"):
            yield Wildcard.ANY, "[^/]*" if kind == "star" else ".*"
        elif portable := _PORTABLE_SET.fullmatch(text):
            yield Wildcard.ONE, f"[{'^' if portable[1] else ''}{portable[2]}]"
        elif kind == "one" or _SIMPLE_SET.fullmatch(text):
            yield Wildcard.ONE, "[^/]"
        else:  # Only the matcher knows where an unusual set ends.
            yield Wildcard.ANY, ".*"
            return


def _has_one_reading(name: str) -> bool:
    """Whether the name can mean only the key that is spelt exactly so."""
    return name.isascii() and is_whole(name) and unwrapped(name) == name


def _ending_with(conn: Connection, pipeline: Row, endings: set[str]) -> dict[str, set[str]]:
    last_parts = {ending.rpartition("/")[2] for ending in endings}
    query = select(items.c.key).where(items.c.pipeline_id == pipeline.id)
    if len(last_parts) <= _FEW_NAMES:
        ends = (f"/{each}" for part in last_parts for each in spellings(part))
        query = query.where(or_(*(has_shape(conn, items.c.key, [Wildcard.ANY, end]) for end in ends)))
    found: dict[str, set[str]] = defaultdict(set)
    pages = conn.execute(query.execution_options(stream_results=True)).scalars().partitions(_LARGEST_READ)
    for key in chain.from_iterable(pages):
        if composed(key.rpartition("/")[2]) in last_parts:
            whole = composed(key)
            tails = {whole, *(whole[at:] for at, character in enumerate(whole) if character == "/")}
            for ending in tails & endings:
                found[ending].add(key)
    return found


def _candidates(conn: Connection, pipeline: Row, selection: Selection) -> list[ColumnElement[bool]]:
    """The conditions that an index can serve."""
    named = [] if selection.keys is None else [with_keys(conn, pipeline.id, selection.keys)]
    if selection.run:
        own = select(batches.c.id, batches.c.members).where(
            batches.c.run_id.in_(find_runs(conn, pipeline, selection.run, selection.dag))
        )
        members = [
            ids for number, ids in conn.execute(own) if selection.batch in (None, public_id(conn, number))
        ]
        named.append(among(conn, items.c.id, [item for each in members for item in each]))
    signatures = signatures_in(conn, pipeline, selection.group) if selection.group else []
    standing = partial(_standing, conn, selection, signatures)
    indexed = [items.c.pipeline_id == pipeline.id, *standing(lambda column: column)]
    beyond_a_read = select(items.c.id).where(*indexed).offset(_LARGEST_READ).limit(1)
    if not is_sqlite(conn) or not (named or conn.scalar(beyond_a_read)):
        return named + indexed
    # SQLite has no statistics. It would sort a million index entries, where reading by id can stop early.
    # Adding 0 or "" to a column keeps it off that column's index.
    unindexed = items.c.pipeline_id + literal_column("0") == pipeline.id
    return [*named, unindexed, *standing(lambda column: column + inline(""))]


def _standing(
    conn: Connection, selection: Selection, signatures: Collection[str], read: Callable[[Column[Any]], Any]
) -> list[ColumnElement[bool]]:
    """The conditions on the state, the failure group and the release."""
    states = [inline(State(state)) for state in selection.states if state not in _KINDS_OF_WAIT]
    either = [read(items.c.state).in_(states)] if states else []
    either += [its for word, its in _KINDS_OF_WAIT.items() if word in selection.states]
    group = read(items.c.failure_group).label("failure_group")
    return [
        *([or_(*either)] if either else []),
        *([among(conn, group, signatures)] if selection.group else []),
        *([read(items.c.release) == selection.release] if selection.release else []),
    ]


def _side(
    conn: Connection,
    pipeline: Row,
    selection: Selection,
    limit: int,
    totals: Counter[str],
    beyond: int | None,
    *,
    upwards: bool,
) -> list[int]:
    """The ids nearest to `beyond`, above or below it. Every selected item on that side is counted in `totals`."""
    most, offers = max(MOST_MATCHED if selection.match else 0, limit) + 1, _offers(conn, pipeline)
    columns: list[Any] = [items.c.key, *(changes.label(action) for action, changes in offers.items())]
    found = selected(conn, pipeline, selection, columns, after=beyond, first_read=most, upwards=upwards)
    rows = list(islice(found, most))
    totals["files"] += len(rows)
    totals.update(action for row in rows for action in offers if getattr(row, action))
    if len(rows) == most and selection.match:
        totals["uncounted"] += 1
    elif len(rows) == most:
        rest = items.c.id > rows[-1].id if upwards else items.c.id < rows[-1].id
        offers = {action: changes for action, changes in offers.items() if not totals[action]}
        counts = select(func.count(), *(func.count().filter(changes) for changes in offers.values()))
        numbers = conn.execute(counts.where(rest, *conditions(conn, pipeline, selection))).one()
        totals.update(dict(zip(["files", *offers], numbers, strict=True)))
    return [row.id for row in rows]
