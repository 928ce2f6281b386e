"""Recording the files that a listing found new, changed, absent or still being written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import case, func, select
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import Row, count_rows, rows_where, update_where, values_where
from batchmap.ledger.db.dialects import among, among_keys, insert_many, update_many
from batchmap.ledger.db.rows import (
    FIRST_QUEUED_AT,
    IS_DELETED,
    IS_PENDING,
    NEVER_LISTED,
    NO_LANE,
    Event,
    add_events,
    item_columns,
    lock_pipeline,
    makers_of,
    mark_gone,
    output_addresses,
    schedule_rechecks,
)
from batchmap.ledger.db.schema import executions, items, pipelines, runs, todos
from batchmap.ledger.work import companions
from batchmap.ledger.work.lanes import lanes_of
from batchmap.ledger.work.listings import (
    BEFORE_CUTOFF,
    Listing,
    familiar,
)
from batchmap.model import Listed, Priority, Reason, State, maker_of
from batchmap.policy.new_versions import after_new_version, inherited_priority
from batchmap.storage.paths import changed_at

_OWN_OUTPUT = {
    "state": State.SKIPPED,
    "error": "An output or a moved file of this pipeline.",
    "reason": Reason.OUTPUT,
}
COMPARED = item_columns(
    "reason scope key version claimed_version state listing modified_at batch_id attempts failures rewrites "
    "tidied_at priority moved_to earlier_uploads"
)


class Origin(NamedTuple):
    """The columns that an item has from its period or, with `Results`, from the earlier pipeline's item."""

    scope: str
    interval_start: datetime | None
    interval_end: datetime | None
    priority: int = Priority.NORMAL
    earlier_uploads: int | None = None


Found = tuple[Listed, Origin]


def record(conn: Connection, listing: Listing, found: Sequence[Listed]) -> tuple[int, int]:
    """Add what is new and note what changed. Returns how many items joined the queue, and were skipped.

    `found` may hold companions, and need not be a whole page.
    """
    pipeline = lock_pipeline(conn, listing.pipeline)
    record_them = _record_with_companions if listing.definition.source.ready_when else _record_items
    new, skipped = record_them(conn, pipeline, listing, found)
    count_for_run(conn, listing, new)
    return new, skipped


def count_for_run(conn: Connection, listing: Listing, new: int) -> None:
    if listing.run_row is not None and new:
        update_where(conn, runs, runs.c.id == listing.run_row, new_items=runs.c.new_items + new)


def record_absence(conn: Connection, listing: Listing, keys: Collection[str]) -> None:
    """These names are not there. That matters for companions, and for the items that wait for one."""
    if ready_when := listing.definition.source.companions:
        pipeline = lock_pipeline(conn, listing.pipeline)
        companions.forget_companions(conn, pipeline, ready_when, keys)
        waits = (*companions.awaiting(pipeline.id), among(conn, items.c.key, keys))
        mark_gone(conn, pipeline, rows_where(conn, items, *waits, items.c.listing < listing.number))


def withdraw(conn: Connection, listing: Listing, young: Sequence[Listed]) -> None:
    """Take waiting items out of the queue whose file is being written anew. They return once it is old enough."""
    pipeline, versions = lock_pipeline(conn, listing.pipeline), {file.key: file.version for file in young}
    same = (items.c.pipeline_id == pipeline.id, items.c.scope == "", among(conn, items.c.key, versions))
    min_age = timedelta(seconds=listing.definition.source.min_age)
    schedule_rechecks(conn, pipeline, {file.key: file.modified + min_age for file in young})
    rows = rows_where(conn, items, *same, items.c.listing < listing.number)
    mark_gone(conn, pipeline, [r for r in rows if r.state == State.PENDING and r.version != versions[r.key]])
    if ready_when := listing.definition.source.companions:
        companions.forget_companions(conn, pipeline, ready_when, versions)


def _record_with_companions(
    conn: Connection, pipeline: Row, listing: Listing, found: Sequence[Listed]
) -> tuple[int, int]:
    source, by_key = listing.definition.source, {file.key: file for file in found}
    alike, no_items = companions.set_apart(source, by_key)
    arrived = [by_key[key] for key in alike]
    freed = companions.record_companions(conn, pipeline, source.companions, arrived, listing.started_at)
    files = {key: file for key, file in by_key.items() if key not in no_items}
    companions.note_old_companions(conn, pipeline, source.companions, files)
    its = (*listing.own_items, among_keys(conn, items.c.key, files))
    ready = (*its, IS_PENDING, items.c.awaits.is_(None))
    ready_before = count_rows(conn, items, *ready)
    _, skipped = _record_items(conn, pipeline, listing, list(files.values()))
    companions.review(conn, pipeline, source.companions, values_where(conn, items.c.id, *its))
    return freed + max(count_rows(conn, items, *ready) - ready_before, 0), skipped


def _record_items(
    conn: Connection, pipeline: Row, listing: Listing, found: Sequence[Listed]
) -> tuple[int, int]:
    origin = Origin(listing.period.scope, *(listing.period.interval or (None, None)))
    rows = conn.execute(
        select(items.c.id, *COMPARED).where(
            *listing.own_items, among(conn, items.c.key, {f.key for f in found})
        )
    ).all()
    listed_before = {row.key for row in rows if row.listing != NEVER_LISTED and not maker_of(row.version)}
    keys = [file.key for file in found if file.key not in listed_before and not origin.scope]
    reused = {key: origin._replace(earlier_uploads=n) for key, n in _earlier_uploads(conn, pipeline, keys)}
    return merge(conn, pipeline, listing, [(file, reused.get(file.key, origin)) for file in found], rows)


def _earlier_uploads(conn: Connection, pipeline: Row, keys: Collection[str]) -> Sequence[Row]:
    """Of names that are new to this pipeline: those that others know to have been deleted, and how often.

    A later stage keeps its outputs when the first is renamed or replaced, so the count must not start again.
    """
    if not keys:
        return []
    is_file = items.c.scope == ""
    near = select(items.c.id).where(
        items.c.pipeline_id == pipelines.c.id, is_file, items.c.key >= min(keys), items.c.key <= max(keys)
    )
    # Not EXISTS, for which PostgreSQL may read the whole table.
    has_some = near.order_by(items.c.key).limit(1).scalar_subquery().is_not(None)
    others = values_where(conn, pipelines.c.id, pipelines.c.id != pipeline.id, has_some)
    uploads = func.coalesce(items.c.earlier_uploads, 0) + case((IS_DELETED, 1), else_=0)
    query = select(items.c.key, func.max(uploads)).where(
        items.c.pipeline_id.in_(others), is_file, among_keys(conn, items.c.key, keys), uploads > 0
    )
    return conn.execute(query.group_by(items.c.key)).all() if others else []


def merge(
    conn: Connection, pipeline: Row, listing: Listing, found: Sequence[Found], rows: Sequence[Row]
) -> tuple[int, int]:
    """As `record`, given the `COMPARED` columns of the items that the ledger already has."""
    unknown = {(each[1].scope, each[0].key): each for each in found}
    known = [(row, *unknown.pop((row.scope, row.key))) for row in rows]
    differing = [
        (row, file, origin)
        for row, file, origin in known
        if row.version != file.version
        or row.state == State.GONE
        # Its file was moved or deleted before the listing began, so what was found is a new upload.
        or (row.tidied_at and row.tidied_at < listing.started_at)
    ]
    changed = [each for each in differing if each[0].listing < listing.number]
    # These were written since this listing began, so either version may be the newer. No message may follow.
    schedule_rechecks(
        conn, pipeline, {row.key: pipeline.now for row, *_ in differing if row.listing >= listing.number}
    )
    made = _own_outputs(conn, pipeline, [key for _, key in unknown])
    outputs = [unknown.pop(name) for name in list(unknown) if name[1] in made]
    old = []
    if listing.cutoff:
        is_familiar = familiar(conn, pipeline)
        older = [(file, its.scope) for file, its in unknown.values() if file.modified < listing.cutoff]
        old = [unknown.pop((scope, f.key)) for f, scope in older if not is_familiar(f.key, f.version, scope)]
    _insert(conn, pipeline, listing, unknown.values(), {"state": State.PENDING})
    _insert(conn, pipeline, listing, old, BEFORE_CUTOFF)
    _insert(conn, pipeline, listing, outputs, _OWN_OUTPUT)
    return len(unknown) + _update(conn, pipeline, listing, changed), len(old)


def _own_outputs(conn: Connection, pipeline: Row, keys: Collection[str]) -> set[str]:
    """The keys that this pipeline wrote or moved itself. Only a pattern that was widened later selects any."""
    found: set[str] = set()
    for column in (items.c.output, items.c.moved_to):
        made = select(column).where(items.c.pipeline_id == pipeline.id, column.is_not(None))
        if keys and conn.execute(made.limit(1)).first():
            addresses = {address for key in keys for address in output_addresses(key)}
            found.update(conn.execute(made.where(among(conn, column, addresses))).scalars())
    return {key for key in keys if found and not found.isdisjoint(output_addresses(key))}


def _other_documents(conn: Connection, rows: Sequence[Row]) -> set[int]:
    """Of items with a new version: those that are another document, whose outputs must not replace the old ones.

    An item with no output counts too, since a later stage may have made one.
    """
    if not rows:
        return set()
    # A run that was killed may have deleted a file without recording it.
    deleting = (
        select(items.c.key, todos.c.version)
        .join_from(todos, items, items.c.id == todos.c.item_id)
        .where(todos.c.pipeline_id.in_(select(pipelines.c.id)))
        .where(todos.c.tried_at.is_not(None), todos.c.target.is_(None), todos.c.needs_person.is_not(True))
    )
    deleted = set(map(tuple, conn.execute(deleting)))
    makers = makers_of(conn, [row.key for row in rows if row.moved_to])

    def is_another(row: Row) -> bool:
        if not row.moved_to:
            return bool(row.tidied_at) or (row.key, row.version) in deleted
        # An earlier stage's output. Once it was moved, nothing kept another input from writing there.
        its = makers.get(row.key, [])
        return len(its) > 1 or any(maker.updated_at < row.tidied_at for maker in its)

    return {row.id for row in rows if is_another(row)}


def _lanes(conn: Connection, pipeline: Row, listing: Listing, found: Collection[Found]) -> list[int]:
    placed = [(file.key, file.size, origin.scope, origin.interval_start) for file, origin in found]
    return lanes_of(conn, pipeline, listing.definition, placed)


def _insert(
    conn: Connection, pipeline: Row, listing: Listing, found: Collection[Found], state: Mapping[str, object]
) -> None:
    share_of, lanes = listing.definition.share_of, _lanes(conn, pipeline, listing, found)
    names = ("key", "version", "size", "modified_at", *Origin._fields, "lane_id", "share")
    rows = [(*file, *its, lane, share_of(file.key)) for (file, its), lane in zip(found, lanes, strict=True)]
    shared = {"pipeline_id": pipeline.id, "listing": pipeline.listings, "updated_at": pipeline.now}
    insert_many(conn, items, names, rows, {**shared, "queued_at": listing.started_at, **state})


def _update(
    conn: Connection, pipeline: Row, listing: Listing, changed: list[tuple[Row, Listed, Origin]]
) -> int:
    """Apply new versions and returns of gone files. Returns how many items became pending."""
    source, rows = listing.definition.source, [row for row, *_ in changed]
    # No job rewrites a result, however often the earlier pipeline makes a new one meanwhile.
    spans = _spans(conn, [row.batch_id for row in rows if row.batch_id and not source.results_of])
    lanes = _lanes(conn, pipeline, listing, [each[1:] for each in changed])
    history, new, others = [], 0, _other_documents(conn, rows)
    adopted, replaced = {}, {}
    for (row, file, origin), lane in zip(changed, lanes, strict=True):
        values = {
            "version": file.version,
            "size": file.size,
            "modified_at": file.modified,
            # Its size may now give it another lane, which the next claim finds.
            "lane_id": NO_LANE,
            "share": listing.definition.share_of(file.key),
        }
        if source.results_of or origin.earlier_uploads:
            values["earlier_uploads"] = origin.earlier_uploads
        queued = {
            "queued_at": listing.started_at,
            "lane_id": lane,
            "interval_start": origin.interval_start,
            "interval_end": origin.interval_end,
        }
        if _counts_as_done(pipeline, listing, row, file):
            adopted[row.id] = values | queued
            continue
        during_job = any(
            start <= file.modified <= (end or file.modified) for start, end in spans[row.batch_id]
        )
        change = after_new_version(
            row, file.version, reruns_overwrites=source.reruns_overwrites, during_job=during_job
        )
        values |= change.columns | (queued | {"updated_at": pipeline.now} if change.requeues else {})
        if source.reruns_overwrites and (row.version != file.version or row.tidied_at):
            values["result_number"] = None  # Its result describes what is no longer there, and is withdrawn.
        if source.results_of:
            values["priority"] = inherited_priority(row, origin.priority)
        elif row.id in others:
            values["earlier_uploads"] = (row.earlier_uploads or 0) + 1
        kind = "returned" if row.version == file.version else "overwritten"
        history.append(Event(row.id, kind, file.version, file.size))
        new += values.get("state") == State.PENDING != row.state
        replaced[row.id] = values
    update_many(conn, items, adopted, listing=pipeline.listings)
    update_many(conn, items, replaced, listing=pipeline.listings, found_at=FIRST_QUEUED_AT)
    add_events(conn, pipeline, history)
    return new


def _spans(conn: Connection, batch_ids: list[int]) -> dict[int, list[tuple[datetime, datetime | None]]]:
    """When each batch's executions were sent, and ended."""
    spans = defaultdict(list)
    sent = select(executions.c.batch_id, executions.c.sent_at, executions.c.ended_at).where(
        among(conn, executions.c.batch_id, batch_ids), executions.c.sent_at.is_not(None)
    )
    for row in conn.execute(sent) if batch_ids else ():
        spans[row.batch_id].append((row.sent_at, row.ended_at))
    return spans


def _counts_as_done(pipeline: Row, listing: Listing, row: Row, file: Listed) -> bool:
    """Whether an item that was done without a version from this source takes this one, and stays done."""
    if row.state != State.DONE:
        return False
    # With `Results`, start_from= also covers the keys that were done under another source.
    is_old = listing.cutoff and file.modified < listing.cutoff
    if is_old and maker_of(file.version) not in (None, maker_of(row.version)):
        return True
    if row.listing != NEVER_LISTED:
        return False
    # An import names no version. It means the first one listed, unless that was written afterwards.
    is_value = listing.definition.source.once is not None  # Values are dated when they are listed.
    # A local file can arrive with an old time. Before a first listing, a chmod would look the same.
    arrived = pipeline.listed_at and not is_value and changed_at(file.key)
    return is_value or max(file.modified, arrived or file.modified) <= row.modified_at
