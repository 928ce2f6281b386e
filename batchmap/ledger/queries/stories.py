"""All that the ledger knows about one key: its history, and its position in the queue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from sqlalchemy import func, literal, select, tuple_
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.errors import ConfigError
from batchmap.ledger.db.database import Row, count_rows
from batchmap.ledger.db.dialects import among
from batchmap.ledger.db.rows import MAY_BE_TIDIED, known_pipeline, output_addresses, with_keys
from batchmap.ledger.db.schema import batches, events, executions, items, runs, sources
from batchmap.ledger.queries.failures import group_with
from batchmap.ledger.queries.history import execution_records
from batchmap.ledger.queries.selecting import (
    RECORD_COLUMNS,
    as_record,
    keys_like,
    keys_meant,
    unwrapped,
)
from batchmap.ledger.queries.status import awaiting_retry
from batchmap.ledger.queries.survey import Survey, limits_of
from batchmap.ledger.queries.todos import whereabouts
from batchmap.ledger.work.companions import in_another_case, lacking
from batchmap.ledger.work.lanes import AGE, IS_NEW, QUEUE_ORDER, in_lane, waiting_lanes
from batchmap.ledger.work.queue import Line, is_shared, lines_of, turn_of
from batchmap.ledger.work.routes import route_rows
from batchmap.limits import Limits
from batchmap.model import Doubt, Reason, State
from batchmap.policy.packing import Entitlement, forecast
from batchmap.records.status import files_in_a_job
from batchmap.records.story import Chapter, Event, Story
from batchmap.selection import SHOWN, as_stored, check_text
from batchmap.sources.spec import SourceSpec
from batchmap.storage import is_whole
from batchmap.storage.paths import address_of

_MOST_EVENTS = 100
_STORED = [each.name for each in fields(Event) if each.name in events.c]


class _Load(NamedTuple):
    files: int
    batches: int


class _Counter:
    """Counts waiting files, and the batches of `per_job` files that they would fill."""

    def __init__(self, conn: Connection, pipeline: Row, per_job: int) -> None:
        self._conn, self._pipeline, self._per_job = conn, pipeline, per_job

    def load_of(self, line: Line) -> _Load:
        """The files of the line that could run now, and the batches that they would fill."""
        loads = [self._load(self._new_in(lane)) for lane in line.lanes if line.takes_new]
        if line.takes_retries and (own := {(each.priority, each.id) for each in line.lanes if each.retry_at}):
            alike = (items.c.priority, items.c.lane_id, items.c.max_batch)
            due = select(*alike, func.count()).where(
                *awaiting_retry(self._pipeline), items.c.retry_at <= self._pipeline.now
            )
            loads += [
                self._load(files, most)
                for priority, lane, most, files in self._conn.execute(due.group_by(*alike))
                if (priority, lane) in own
            ]
        return _sum(loads)

    def ahead_in_line(self, item: Row, lane: Row, lanes: Sequence[Row]) -> _Load:
        """The files before the item, and the batches before its own."""
        files = self._ahead_in_shares(item, lane) if is_shared(lane) else self._new_in(lane, _before(item))
        batches = files // self._per_job
        others = [each for each in lanes if each.new_since and each is not lane]
        if is_shared(lane) or not others:
            turns = [
                (each, batches + ((turn_of(each), each.id) < (turn_of(lane), lane.id))) for each in others
            ]
        else:  # Lanes merge by the age of each batch's first item.
            own = select(*AGE).where(*in_lane(self._pipeline, lane), IS_NEW).order_by(*QUEUE_ORDER)
            first = self._conn.execute(own.offset(batches * self._per_job).limit(1)).first() or item
            turns = [
                (each, self._load(self._new_in(each, _before(first))).batches)
                for each in others
                if each.new_since <= first.queued_at
            ]
        loads = (self._load(min(self._new_in(other), number * self._per_job)) for other, number in turns)
        return _sum([_Load(files, batches), *loads])

    def _ahead_in_shares(self, item: Row, lane: Row) -> int:
        """Each share sends as many files first as the item's own does, or one more if its turn is earlier."""
        rounds, last = self._new_in(lane, items.c.share == item.share, _before(item)), turn_of(lane).share
        by_share = select(items.c.share, func.count()).where(*in_lane(self._pipeline, lane), IS_NEW)
        waiting = self._conn.execute(by_share.group_by(items.c.share))
        own_turn = (item.share <= last, item.share)
        return sum(min(files, rounds + ((share <= last, share) < own_turn)) for share, files in waiting)

    def _new_in(self, lane: Row, *where: ColumnElement[bool]) -> int:
        return (
            count_rows(self._conn, items, *in_lane(self._pipeline, lane), IS_NEW, *where)
            if lane.new_since
            else 0
        )

    def _load(self, files: int, most: int | None = None) -> _Load:
        return _Load(files, math.ceil(files / min(most or self._per_job, self._per_job)))


def why(conn: Connection, name: str, key: str) -> Story:
    check_text(key := as_stored(key), "The key")
    if not key.strip():
        raise ConfigError("The key is empty. Give a file's name, path or URI.")
    pipeline = known_pipeline(conn, name)
    source = SourceSpec.from_json(pipeline.source)
    story = Story(
        name,
        key,
        pipeline.now,
        source=source,
        listed_at=pipeline.listed_at,
        cutoff=conn.execute(select(func.max(sources.c.cutoff)).filter_by(pipeline_id=pipeline.id)).scalar(),
        paused=bool(pipeline.paused_at),
    )
    keys = keys_meant(conn, pipeline, [key]).get(key, [])
    if not keys and (keys := _leading_to(conn, pipeline, unwrapped(key))):
        story = replace(story, asked_for=unwrapped(key))
    if len(keys) > 1:
        return replace(story, absence="ambiguous", candidates=keys[:SHOWN], more_candidates=len(keys[SHOWN:]))
    if not keys:
        key = unwrapped(key)
        can_tell = is_whole(key) or source.companions.is_companion(key)
        absence = source.absence_of(address_of(key)) if can_tell else "unknown name"
        like = keys_like(conn, pipeline, key)
        return replace(
            story, key=key, absence=absence, candidates=like[:SHOWN], more_candidates=len(like[SHOWN:])
        )
    same = with_keys(conn, pipeline.id, keys)
    query = select(*dict.fromkeys([*RECORD_COLUMNS, *items.c]), MAY_BE_TIDIED.label("may_be_tidied")).where(
        same
    )
    chapters = [
        _chapter(conn, pipeline, row)
        for row in conn.execute(query.order_by(items.c.id.desc()).limit(SHOWN)).all()
    ]
    return replace(
        story, key=keys[0], chapters=chapters, earlier_chapters=count_rows(conn, items, same) - len(chapters)
    )


def _leading_to(conn: Connection, pipeline: Row, address: str) -> list[str]:
    """The keys of the files that were moved to the address, or whose output it is or lies in."""
    made = (
        items.c.output.is_not(None),
        among(conn, items.c.output, output_addresses(f"{address}/") + output_addresses(address)),
    )
    own = select(items.c.key).where(items.c.pipeline_id == pipeline.id)
    return sorted(conn.scalars(own.where(items.c.moved_to == address).union(own.where(*made))))


def _chapter(conn: Connection, pipeline: Row, item: Row) -> Chapter:
    own = events.c.item_id == item.id
    rows = conn.execute(select(events).where(own).order_by(events.c.id.desc()).limit(_MOST_EVENTS)).all()
    tokens = executions.c.token.in_([row.token for row in rows if row.token])
    launches = {each.token: each for each in execution_records(conn, tokens)}
    told = [
        Event(**{name: row._mapping[name] for name in _STORED}, execution=launches.get(row.token))
        for row in reversed(rows)
    ]
    earlier = count_rows(conn, events, own) - len(rows)
    told[:0] = [] if earlier else _pruned(item, told)
    told[:0] = [] if earlier else _discovery(item, told)
    if item.state == State.RUNNING:
        told += [
            Event(each.sent_at or each.created_at, "launched", execution=each, release=each.release)
            for each in execution_records(
                conn, batches.c.id == item.batch_id, executions.c.ended_at.is_(None)
            )
        ]
    holder = select(runs.c.name).select_from(batches.join(runs)).where(batches.c.id == item.batch_id)
    lacks, spent = _lacks(conn, pipeline, item)
    position, runs_away = _position(conn, pipeline, item)
    return Chapter(
        item=as_record(item),
        events=told,
        earlier_events=earlier,
        run_id=conn.execute(holder).scalar(),
        place=position,
        runs_away=runs_away,
        reason=item.reason and Reason(item.reason),
        failure_group=item.failure_group and group_with(conn, pipeline, item.failure_group),
        lacks=lacks,
        spent=spent,
        made_nothing=item.doubt == Doubt.EMPTY,
        whereabouts=whereabouts(conn, pipeline, item),
    )


def _lacks(conn: Connection, pipeline: Row, item: Row) -> tuple[dict[str, str | None], list[str]]:
    """`Chapter.lacks` and `Chapter.spent`."""
    if item.state != State.PENDING or not item.awaits:
        return {}, []
    (its,) = lacking(conn, pipeline, SourceSpec.from_json(pipeline.source).companions, [item])
    spent = [key for key, is_spent in its.items() if is_spent]
    return {
        key: None if key in spent else in_another_case(conn, pipeline.id, key) for key in its or [item.awaits]
    }, spent


def _pruned(item: Row, told: list[Event]) -> list[Event]:
    """What the item's own row still says of the last time that it was done."""
    was_done = item.state == State.DONE or item.result or item.output
    if not was_done or any(each.kind in ("done", "imported") for each in told):
        return []
    at = item.updated_at if item.state == State.DONE else item.found_at or item.queued_at
    return [Event(min([at, *(each.at for each in told)]), "pruned", result=item.result, output=item.output)]


def _discovery(item: Row, told: list[Event]) -> list[Event]:
    """Discovery writes no event, but the item's row tells when it was."""
    at, kinds = item.found_at or item.queued_at, [each.kind for each in told]
    # The first ledger format did not keep the time.
    is_lost = item.found_at is None and {"overwritten", "returned"} & set(kinds)
    if is_lost or kinds[:1] == ["imported"] or any(each.at < at for each in told):
        return []
    # If the first version has been replaced, its details are lost.
    if kinds[:1] == ["overwritten"] or (item.found_at and not told):
        return [Event(at, "found")]
    first = told[0] if told else item
    return [Event(at, "found", version=first.version, size=first.size)]


def _position(conn: Connection, pipeline: Row, item: Row) -> tuple[int | None, int | None]:
    """The item's number in the queue, and which run from now should take it. It uses the claim's own queues.

    Only an untried item has a position. The run is None while runs launch nothing, or its job does not work.
    """
    lanes = waiting_lanes(conn, pipeline) if item.state == State.PENDING and not item.retry_at else ()
    lane = next((each for each in lanes if (each.priority, each.id) == (item.priority, item.lane_id)), None)
    if lane is None:
        return None, None
    limits = limits_of(pipeline) or Limits()
    files, size, _ = Survey(conn, pipeline).backlogs[pipeline.id] if limits.max_bytes_per_job else (0, 0, 0)
    per_job = files_in_a_job(limits, files, size)
    counter = _Counter(conn, pipeline, per_job)
    # The next run has an interval of its own, to which no lane belongs yet.
    lines = lines_of(lanes, route_rows(conn, pipeline), lambda each: not (each.scope or each.interval_start))
    own = next(line for line in lines if line.takes_new and lane in line.lanes)
    ahead = counter.ahead_in_line(item, lane, own.lanes)
    loads = {line.name: counter.load_of(line) for line in lines if line is not own}
    batches = {name: load.batches for name, load in loads.items()} | {own.name: ahead.batches + 1}
    queues = [line.queue_of(iter(range(0))) for line in lines]
    runs, before = forecast(queues, batches, own.name, limits.max_jobs_limit or 1, pipeline.served or ())
    others = sum(min(load.files, before[name] * per_job) for name, load in loads.items())
    is_moving = pipeline.limits and limits.max_jobs_limit and own.entitlement is Entitlement.EQUAL
    return 1 + ahead.files + others, runs if is_moving and not pipeline.paused_at else None


def _before(item: Row) -> ColumnElement[bool]:
    return tuple_(*AGE) < tuple_(*(literal(getattr(item, each.name), each.type) for each in AGE))


def _sum(loads: Sequence[_Load]) -> _Load:
    return _Load(sum(each.files for each in loads), sum(each.batches for each in loads))
