"""Recording files that were processed before the pipeline existed."""

from __future__ import annotations

import posixpath
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from sqlalchemy import select
from sqlalchemy.engine import Connection

from batchmap.errors import ConfigError
from batchmap.ledger.db.database import Database, Row
from batchmap.ledger.db.dialects import among_keys, insert_many, update_rows
from batchmap.ledger.db.rows import (
    IS_DELETED,
    NEVER_LISTED,
    OUT_OF_QUEUE,
    lock_pipeline,
    record_action,
    update_items,
)
from batchmap.ledger.db.schema import items, pipelines
from batchmap.ledger.queries.selecting import names_that_have_run, never_run
from batchmap.ledger.work.following import first_source
from batchmap.model import LONGEST_KEY, Priority, Reason, State
from batchmap.records.changes import Import, whole_key
from batchmap.selection import SHOWN, check_text
from batchmap.sources.spec import SourceSpec
from batchmap.storage import is_key
from batchmap.storage.paths import address_of, key_of
from batchmap.text import count

# Few enough that the pipeline's lock is soon free again.
_KEYS_A_WRITE = 2500
# Version "0" is valid but no file has it. So an item that is requeued, and never listed, ends as gone.
_UNLISTED = {"version": "0", "size": 0, "listing": NEVER_LISTED, "scope": ""}
_DONE = {"state": State.DONE, "imported": True, "result_priority": Priority.NORMAL}
# Whatever makes an item done sets this for good, whereas pruning removes its events.
_WAS_DONE = items.c.result_priority.is_not(None)


def import_keys(
    ledger: Database,
    name: str,
    names: Iterable[str],
    prefix: str | None,
    actor: str,
    reason: str | None,
    dry_run: bool,
) -> Import:
    """Check the whole list, and then mark it a part at a time. A preview or a bad list creates no ledger."""
    condition = ledger.condition()
    source, notes = ledger.read(_source_of, name) if condition.revision else (SourceSpec(), [])
    if not condition.revision:
        creates = f"There is no ledger at {condition.location} yet, so this creates one."
        notes = [creates if dry_run else never_run(name, [])]
    tally, sample = Counter[str](), list[str]()
    with _without_repeats(_checked(whole_key(each, prefix), source) for each in names) as parts:
        notes[:0] = _check_against(source, (key for keys in parts() for key in keys))
        deleted = set() if dry_run else ledger.read(_deleted_names)
        for keys in parts():
            if dry_run:
                known = ledger.read(_fates, name, keys) if condition.revision else {}
            else:
                known = ledger.write(_import, name, keys, deleted, actor, reason)
            fates = dict.fromkeys(keys, "added") | known
            tally.update(fates.values())
            sample = [*sample, *(key for key, fate in fates.items() if fate in ("added", "marked"))][:SHOWN]
    return Import(name, dry_run, **tally, sample=sample, notes=notes)


@contextmanager
def _without_repeats(keys: Iterable[str]) -> Iterator[Callable[[], Iterator[list[str]]]]:
    """Gives a way to go through the keys in order, a part at a time. They are sorted on disk, not in memory."""
    with closing(sqlite3.connect("")) as scratch:

        def parts() -> Iterator[list[str]]:
            rows = scratch.execute("SELECT key FROM keys GROUP BY key ORDER BY key")
            while some := rows.fetchmany(_KEYS_A_WRITE):
                yield [key for (key,) in some]

        try:
            scratch.execute("CREATE TABLE keys (key TEXT)")
            scratch.executemany("INSERT INTO keys VALUES (?)", zip(keys))
            yield parts
        except sqlite3.Error as error:
            raise ConfigError(
                f"Cannot sort the list: {error}. Set TMPDIR to a folder with room for it."
            ) from None


def _checked(key: str, source: SourceSpec) -> str:
    check_text(key, "A key in the list", None)
    if len(key.encode()) > LONGEST_KEY:
        raise ConfigError(f"The key {key[:40]!r}… is over {LONGEST_KEY:,} bytes. Give one key on each line.")
    address = address_of(key)
    # As a listing spells it. In a bucket or a value, dots and doubled slashes are part of the name.
    return key_of(posixpath.normpath(address) if address.startswith("/") and not source.once else address)


def _check_against(source: SourceSpec, keys: Iterable[str]) -> list[str]:
    """Refuse a list that would match nothing, since every file would then run again. Returns remarks."""
    if source.once is False:
        raise ConfigError("This pipeline's Items run in every interval. Only once=True has a use for a list.")
    outside, example = Counter[bool](), ""
    for key in () if source.once else keys:
        if not is_key(key):
            raise ConfigError(
                f"The list holds {key[:200]!r}, which is not a whole URI or absolute path. Give the prefix that "
                "its names lack, such as gs://bucket/. For Items, pause the pipeline and let it run once first."
            )
        outside[is_stray := source.absence_of(key) == "pattern"] += 1
        if is_stray and not example:
            example = f"the pattern {source.pattern}, such as {key!r}"
    if example and not outside[False]:
        raise ConfigError(f"Every key in the list is outside {example}. Check the list and its prefix.")
    return [f"Outside {example}: {count(outside[True], 'key')}."] if example else []


def _source_of(conn: Connection, name: str) -> tuple[SourceSpec, list[str]]:
    """The source that the pipeline's keys come from, with a remark if it has never run."""
    if source := conn.scalar(select(pipelines.c.source).where(pipelines.c.name == name)):
        its = SourceSpec.from_json(source)
        return first_source(conn, its) if its.results_of else its, []
    return SourceSpec(), [never_run(name, [each for each in names_that_have_run(conn) if each != name])]


def _deleted_names(conn: Connection) -> set[str]:
    """Only the last part of each key, since an import follows a change of the pipeline's name or the folder."""
    return {key.rpartition("/")[2] for key in conn.scalars(select(items.c.key).where(IS_DELETED))}


def _import(
    conn: Connection, name: str, keys: Sequence[str], deleted: Collection[str], actor: str, reason: str | None
) -> dict[str, str]:
    """Returns the `_fates` that the keys had before."""
    pipeline, known = lock_pipeline(conn, name), _fates(conn, name, keys)
    new = _UNLISTED | _DONE | dict.fromkeys(("modified_at", "queued_at", "updated_at"), pipeline.now)
    insert_many(
        conn, items, ["key"], [(key,) for key in keys if key not in known], new | {"pipeline_id": pipeline.id}
    )
    rows = _with_keys(conn, name, keys, items.c.id, items.c.listing, items.c.claimed_version)
    changing = [row.id for row in rows if known.get(row.key, "marked") == "marked"]
    record_action(conn, pipeline, "imported", changing, actor, reason)
    marked = [row for row in rows if known.get(row.key) == "marked"]
    done = OUT_OF_QUEUE | _DONE | {"error": None, "before_requeue": None}
    update_items(conn, pipeline, [row.id for row in marked], **done)
    update_rows(
        conn, items, [row.id for row in marked if row.claimed_version is not None], reason=Reason.UNPROCESSED
    )
    # A name that is not there may be a deleted file's, whose output its next upload must not take over.
    absent = [row.id for row in rows if row.listing == NEVER_LISTED and row.key.rpartition("/")[2] in deleted]
    update_rows(conn, items, absent, imported=None)
    return known


def _with_keys(conn: Connection, name: str, keys: Sequence[str], *columns: Any) -> Sequence[Row]:
    own = items.c.pipeline_id == conn.scalar(select(pipelines.c.id).where(pipelines.c.name == name))
    return conn.execute(
        select(items.c.key, *columns).where(own, items.c.scope == "", among_keys(conn, items.c.key, keys))
    ).all()


def _fates(conn: Connection, name: str, keys: Sequence[str]) -> dict[str, str]:
    """For each key that the ledger holds, the field of `Import` that counts it."""
    settled = {State.DONE: "already_done", State.RUNNING: "left_running"}
    return {
        key: settled.get(state, "left_queued" if was_done else "marked")
        for key, state, was_done in _with_keys(conn, name, keys, items.c.state, _WAS_DONE)
    }
