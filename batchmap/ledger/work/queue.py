"""Choosing which waiting items a claim takes: each lane joins a queue, and the queues take turns at the jobs.

With fair_by=, a folder's waiting items in a lane are its share. The shares form a ring, ordered by hash.
Ordered by name, new folders that are named for the time could keep the turn from ever coming round.
Each lane remembers where its turn stands, so the next claim goes on from there.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache, cached_property
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import BigInteger, Integer, Text, bindparam, literal_column, or_, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.ledger.db.database import Row, values_where
from batchmap.ledger.db.dialects import (
    among,
    among_parameter,
    built_once,
    for_each,
    inline,
    not_among,
    packed,
    update_many,
)
from batchmap.ledger.db.rows import update_pipeline
from batchmap.ledger.db.schema import batches, events, executions, items, lanes, runs
from batchmap.ledger.work.lanes import CANDIDATE, IS_NEW, QUEUE_ORDER, WAITS, in_lane
from batchmap.ledger.work.routes import is_troubled, route_rows
from batchmap.limits import Limits
from batchmap.model import Fate, Period, Priority, Reason, item_route, job_of
from batchmap.policy.definition import NO_SHARE, Capacity
from batchmap.policy.packing import (
    Candidate,
    Dealt,
    Entitlement,
    Group,
    Pace,
    Queue,
    cut,
    deal,
    served_after,
    spread,
)
from batchmap.protocol.staging import key_cost

_RESULTS_MEASURED = 1000
# How long a run that has listed its interval is given to claim it, before other runs help out.
_TIME_TO_CLAIM = timedelta(hours=1)
Each = TypeVar("Each")
_NEW_IN_LANE = (
    *WAITS,
    items.c.priority == bindparam("priority"),
    items.c.lane_id == bindparam("lane"),
    IS_NEW,
)
_BY_AGE = attrgetter("queued_at", "modified_at", "id")


@dataclass(frozen=True)
class Demand:
    """What a run asks of the queue."""

    limits: Limits
    period: Period = field(default_factory=Period)
    capacities: Mapping[str, Capacity] = field(default_factory=dict)
    # Give each value of the run's own list a batch to itself, on the route of its own task.
    named: bool = False
    # The most that the host can run, whatever the limits say.
    max_batches: int | None = None
    max_wait: timedelta | None = None
    # How many runs a waker can have at work at once. 1 where only a schedule starts them.
    woken_runs: int = 1


class Cut(NamedTuple):
    """The items that will make up one batch."""

    # What cuts are sorted by: its priority, and then its first item's values of QUEUE_ORDER.
    order: tuple[Any, ...]
    lane: Row
    route: str
    items: Group
    is_new: bool
    last_share: int


class Line(NamedTuple):
    """Which items a queue holds."""

    name: str
    lanes: Sequence[Row]
    priority: int
    takes_new: bool = True
    takes_retries: bool = False
    entitlement: Entitlement = Entitlement.EQUAL

    def queue_of(self, batches: Iterator[Dealt]) -> Queue[Dealt]:
        return Queue(self.name, batches, self.entitlement, self.priority, may_not_end=self.takes_retries)


class Turn(NamedTuple):
    """A lane's last job. The lane whose turn compares lowest is next."""

    at: float
    job: int = 0
    # The last share that had an item taken.
    share: int = NO_SHARE


def lines_of(lanes: Sequence[Row], routes: Mapping[str, Row], is_own: Callable[[Row], bool]) -> list[Line]:
    troubled = {name: row for name, row in routes.items() if is_troubled(row)}
    lines = []
    for priority in Priority:
        healthy = [lane for lane in lanes if lane.priority == priority and lane.route not in troubled]
        rank = f" {priority.word}" if priority else ""
        lines += [
            Line(f"new{rank}", [lane for lane in healthy if is_own(lane)], priority),
            Line(f"retries{rank}", healthy, priority, takes_new=False, takes_retries=True),
            Line(f"earlier{rank}", [lane for lane in healthy if not is_own(lane)], priority),
        ]
    for route, row in troubled.items():
        if its := [lane for lane in lanes if lane.route == route]:
            entitlement = Entitlement.NONE if row.broken_since else Entitlement.SPARE
            lines.append(
                Line(f"route {route}", its, min(lane.priority for lane in its), True, True, entitlement)
            )
    return lines


class Chooser:
    """Chooses the batches of one claim."""

    def __init__(
        self, conn: Connection, pipeline: Row, demand: Demand, jobs: int, kept: Sequence[Row]
    ) -> None:
        """`kept` has the batches that the run holds already. What they left unfinished is theirs to retake."""
        self._conn, self._pipeline, self._demand, self._jobs, self._kept = conn, pipeline, demand, jobs, kept
        self._most_items = jobs * demand.limits.files_per_job
        self._leave = [item for batch in kept for item in batch.unfinished]
        self._routes = route_rows(conn, pipeline)
        self._pace: Callable[[str], Pace | None] = cache(self._fit_pace)

    def choose(self, lanes: Sequence[Row], low_room: float) -> list[Cut]:
        """The batches, in the order in which they were dealt, but those that were put off first.

        Only the first `low_room` to be dealt may be of low priority.
        """

        def admits(batch: Cut, dealt: int) -> bool:
            return batch.lane.priority != Priority.LOW or dealt < low_room

        conn, pipeline, served = self._conn, self._pipeline, self._pipeline.served or []
        dealt = deal(self._queues(lanes), self._jobs, served, admits)
        update_pipeline(conn, pipeline, served=served_after(served, (name for name, _ in dealt)))
        cuts = [each for _, each in dealt]
        _pass_turns(conn, pipeline.now, [(c.lane, c.last_share) for c in cuts if c.is_new and c.last_share])
        alike: dict[tuple[int, int, str], list[int]] = defaultdict(list)
        for index, each in enumerate(cuts):
            if each.is_new:
                alike[each.lane.priority, each.lane.id, each.route].append(index)
        for indexes in alike.values():
            evened = spread([cuts[index].items for index in indexes], self._demand.limits)
            for index, group in zip(indexes, evened, strict=True):
                cuts[index] = cuts[index]._replace(items=group)
        return self._put_off_first(cuts)

    def _put_off_first(self, cuts: list[Cut]) -> list[Cut]:
        """Or new files would use up a rate limit in run after run."""
        retries = [item.id for each in cuts if not each.is_new for item in each.items]
        later = (among(self._conn, items.c.id, retries), items.c.reason == Reason.LATER)
        if not (put_off := set(values_where(self._conn, items.c.id, *later) if retries else ())):
            return cuts
        return sorted(cuts, key=lambda c: (c.lane.priority, put_off.isdisjoint(item.id for item in c.items)))

    def _queues(self, lanes: Sequence[Row]) -> list[Queue[Cut]]:
        lanes = [lane for lane in lanes if self._is_own(lane) or lane.interval_start not in self._spoken_for]
        probed, queues = {job_of(batch.route) for batch in self._kept}, []
        for line in lines_of(lanes, self._routes, self._is_own):
            if line.entitlement is not Entitlement.NONE:
                cuts: Iterator[Cut] = chain(
                    self._new(line.lanes if line.takes_new else ()),
                    self._retries(line.lanes if line.takes_retries else ()),
                )
            elif line.lanes[0].route in probed:
                continue
            else:
                cuts = self._probes(line.lanes)
            queues.append(line.queue_of(cuts))
        return queues

    def _new(self, lanes: Sequence[Row]) -> Iterator[Cut]:
        lanes = [lane for lane in lanes if lane.new_since]
        if any(map(is_shared, lanes)):
            due = sorted(lanes, key=lambda lane: (lane.priority, turn_of(lane)))
            return _in_turn(*(self._cut(lane, self._shared_out(lane)) for lane in due[: self._jobs]))
        oldest = sorted(lanes, key=lambda lane: (lane.priority, lane.new_since))
        return heapq.merge(*(self._cuts(lane, IS_NEW) for lane in oldest[: self._jobs]))

    def _retries(self, lanes: Sequence[Row]) -> Iterator[Cut]:
        now = self._pipeline.now
        due = [lane for lane in lanes if lane.retry_at and lane.retry_at <= now]
        return self._failed_before(due, items.c.retry_at <= now)

    def _probes(self, lanes: Sequence[Row]) -> Iterator[Cut]:
        """Files that have never been at fault are the likeliest to show that a job works. None waits for back-off."""
        retried = [lane for lane in lanes if lane.retry_at]
        may_go = or_(items.c.reason.is_distinct_from(Reason.LATER), items.c.retry_at <= self._pipeline.now)
        has_failed = items.c.retry_at.is_not(None) & may_go
        # The smallest part of a halved batch has the best chance to hold no bad file.
        smallest = (items.c.max_batch, items.c.id)
        suspects = (self._cuts(lane, has_failed, items.c.failures == 0, order=smallest) for lane in retried)
        return chain(
            chain.from_iterable(suspects), self._new(lanes), self._failed_before(retried, has_failed)
        )

    def _failed_before(self, lanes: Sequence[Row], *where: ColumnElement[bool]) -> Iterator[Cut]:
        first_due = sorted(lanes, key=lambda lane: (lane.priority, lane.retry_at))
        return heapq.merge(*(self._cuts(lane, *where) for lane in first_due[: self._jobs]))

    def _cuts(
        self, lane: Row, *where: ColumnElement[bool], order: Sequence[Any] = QUEUE_ORDER
    ) -> Iterator[Cut]:
        query = select(*CANDIDATE).where(*in_lane(self._pipeline, lane), *where).order_by(*order)
        if self._leave:
            query = query.where(not_among(self._conn, items.c.id, self._leave))
        yield from self._cut(lane, self._conn.execute(query.limit(self._most_items)))

    def _shared_out(self, lane: Row) -> Iterator[Row]:
        """The lane's next new items, one from each share in turn. The cost follows the claim, not the backlog."""
        conn, most_items = self._conn, self._most_items
        own = {"pipeline": self._pipeline.id, "priority": lane.priority, "lane": lane.id}
        last, most = turn_of(lane).share, most_items + len(self._leave)
        ring = list(conn.scalars(_shares_after(conn), own | {"after": last, "most": most}))
        if len(ring) < most and last != NO_SHARE:
            again = conn.scalars(_shares_after(conn), own | {"after": NO_SHARE, "most": most - len(ring)})
            ring += [share for share in again if share <= last]
        rows: list[Row] = []
        taken, own = 0, own | {"leave": packed(conn, self._leave)}
        while ring and len(rows) < most_items:
            each = math.ceil((most_items - len(rows)) / len(ring))
            wanted = {"shares": packed(conn, ring), "each": each, "taken": taken}
            found: dict[int, list[Row]] = defaultdict(list)
            for row in sorted(conn.execute(_next_of_each(conn), own | wanted), key=_BY_AGE):
                found[row.share].append(row)
            rows += _in_turn(*(found[share] for share in ring))
            ring, taken = [share for share in ring if len(found[share]) == each], taken + each
        yield from rows[:most_items]

    def _cut(self, lane: Row, found: Iterable[Row]) -> Iterator[Cut]:
        # Rows of CANDIDATE are read by position here, since a claim may go through tens of thousands.
        demand, rows = self._demand, {row[-1]: row for row in found}
        is_named = demand.named and self._is_own(lane)
        capacity = demand.capacities.get(lane.route, Capacity())
        pace = self._pace(lane.route) if capacity.seconds else None
        needs_room = capacity.names_keys or not self._reads_manifest(lane.route, capacity)
        room = capacity.room_for_keys if needs_room else None
        most = capacity.most_keys
        candidates = (
            Candidate(
                id_,
                size,
                1 if is_named else min(max_batch, most) if max_batch and most else max_batch or most,
                pace.seconds(size) / capacity.seconds if pace and capacity.seconds else 0,
                0 if room is None else key_cost(key) / max(room, 1),
            )
            for id_, (size, max_batch, key, *_) in rows.items()
        )
        for group in cut(candidates, demand.limits):
            first = rows[group[0].id]
            route = item_route(first.key) if is_named else lane.route
            order = (lane.priority, first.retry_at, first.share, first.queued_at, first.modified_at, first.id)
            yield Cut(order, lane, route, group, first.retry_at is None, rows[group[-1].id].share)

    def _is_own(self, lane: Row) -> bool:
        scope, interval = self._demand.period.scope, self._demand.period.interval
        if scope:
            return bool(lane.scope == scope)
        return not (lane.interval_start and interval) or bool(lane.interval_start == interval.start)

    def _reads_manifest(self, route: str, capacity: Capacity) -> bool:
        if capacity.receipts is not None:
            return capacity.receipts
        return route in self._routes and bool(self._routes[route].writes_receipts)

    @cached_property
    def _spoken_for(self) -> set[object]:
        """The starts of the intervals whose own runs are about to claim."""
        about_to_claim = (
            runs.c.pipeline_id == self._pipeline.id,
            runs.c.interval_start.is_not(None),
            runs.c.discovered_at > self._pipeline.now - _TIME_TO_CLAIM,
            runs.c.claimed_at.is_(None),
            runs.c.claim_note.is_(None),
        )
        return set(values_where(self._conn, runs.c.interval_start, *about_to_claim))

    def _fit_pace(self, route: str) -> Pace | None:
        latest = (
            select(events.c.size, events.c.seconds, events.c.token)
            .where(events.c.pipeline_id == self._pipeline.id, events.c.kind == inline(Fate.DONE))
            .order_by(events.c.at.desc())
            .limit(_RESULTS_MEASURED)
            .subquery()
        )
        timed = (
            select(latest.c.size, latest.c.seconds)
            .join(executions, executions.c.token == latest.c.token)
            .join(batches, batches.c.id == executions.c.batch_id)
            .where(batches.c.route == route, latest.c.seconds.is_not(None))
        )
        return Pace.fit([(row.size, row.seconds) for row in self._conn.execute(timed)])


def is_shared(lane: Row) -> bool:
    """Whether folders take turns in the lane, as with fair_by=."""
    return bool(lane.share)


def turn_of(lane: Row) -> Turn:
    stored = (lane.turns or {}).get(str(lane.priority))
    return Turn(*stored) if stored else Turn(lane.new_since.timestamp())


def _pass_turns(conn: Connection, now: datetime, served: Sequence[tuple[Row, int]]) -> None:
    """`served` has the lane and the last share of each batch, in the order in which they were dealt."""
    turns = {lane.id: dict(lane.turns or {}) for lane, _ in served}
    for job, (lane, share) in enumerate(served):
        turns[lane.id][str(lane.priority)] = Turn(now.timestamp(), job, share)
    update_many(conn, lanes, {lane: {"turns": its} for lane, its in turns.items()})


def _in_turn(*players: Iterator[Each] | Sequence[Each]) -> Iterator[Each]:
    """One of each, and then round again."""
    return (each for one_round in zip_longest(*players) for each in one_round if each is not None)


@built_once
def _shares_after(conn: Connection) -> Select[Any]:
    def after(share: ColumnElement[int]) -> Any:
        later = select(items.c.share).where(*_NEW_IN_LANE, items.c.share > share)
        return later.order_by(*QUEUE_ORDER).limit(1).scalar_subquery()

    first = after(bindparam("after", type_=BigInteger))
    hops = select(first.label("share"), literal_column("1", Integer).label("n")).cte("hops", recursive=True)
    goes_on = (hops.c.share.is_not(None), hops.c.n < bindparam("most"))
    hops = hops.union_all(select(after(hops.c.share), hops.c.n + 1).where(*goes_on))
    return select(hops.c.share).where(hops.c.share.is_not(None)).order_by(hops.c.n)


@built_once
def _next_of_each(conn: Connection) -> Select[Any]:
    is_free = among_parameter(conn, items.c.id, bindparam("leave", type_=Text)).is_not(True)

    def of_share(share: ColumnElement[int]) -> Select[Any]:
        return (
            select(*CANDIDATE)
            .where(*_NEW_IN_LANE, items.c.share == share, is_free)
            .order_by(*QUEUE_ORDER)
            .limit(bindparam("each", type_=Integer))
            .offset(bindparam("taken", type_=Integer))
        )

    return for_each(conn, bindparam("shares", type_=Text), BigInteger, items, of_share)
