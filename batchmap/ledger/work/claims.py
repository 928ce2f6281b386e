"""Handing waiting items to a run's batches, taking back claims that will never launch, and reprocessing a run."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta
from itertools import islice
from typing import Literal, NamedTuple

from sqlalchemy import and_, or_, select
from sqlalchemy.engine import Connection

from batchmap.errors import ConfigError
from batchmap.ledger.db.database import Row, batch_number, count_rows, public_id, update_where, values_where
from batchmap.ledger.db.dialects import among, clock, inline, insert_many
from batchmap.ledger.db.rows import (
    FRESH_START,
    ITEM_COLUMNS,
    as_item,
    as_run,
    find_run,
    hold_items,
    in_state,
    is_in_place,
    known_pipeline,
    load_items,
    lock_pipeline,
    record_action,
    record_run,
    update_items,
    update_pipeline,
)
from batchmap.ledger.db.schema import STEPS, batches, executions, items, pipelines, runs
from batchmap.ledger.db.seeking import newest_first
from batchmap.ledger.work.lanes import sort_into_lanes
from batchmap.ledger.work.listings import adopt_source, refuse_a_surprise_backlog
from batchmap.ledger.work.queue import Chooser, Demand
from batchmap.ledger.work.results import credit, credit_late_results, launches_of, owe_to_the_dag
from batchmap.ledger.work.routes import forget_other_routes, trust_exit_codes
from batchmap.model import DEFAULT_ROUTE, Batch, Priority, Run, State
from batchmap.policy.definition import Definition
from batchmap.records.checks import NO_JOBS
from batchmap.text import count, storable

DEFAULT_LEASE = timedelta(hours=6)
NO_ROOM = "Other runs hold every slot of MAX_RUNNING_JOBS, so the waiting files are left for a later run."
LIVE = (executions.c.cleared_at.is_(None), executions.c.ended_at.is_(None))


class Claim(NamedTuple):
    batches: list[Batch]
    note: str | None


class OpenClaim(NamedTuple):
    batch_id: str
    run: Run
    lease_expired: bool


def claim(
    conn: Connection,
    name: str,
    run: Run,
    definition: Definition,
    demand: Demand,
    *,
    lease: timedelta = DEFAULT_LEASE,
) -> Claim:
    """Cut the waiting items whose turn it is into batches. A run that claims again keeps those it has."""
    pipeline, limits, scope = lock_pipeline(conn, name), demand.limits, demand.period.scope
    max_wait = None if demand.max_wait is None else demand.max_wait.total_seconds()
    update_pipeline(conn, pipeline, limits=asdict(limits), max_wait_seconds=max_wait)
    source = adopt_source(conn, pipeline, definition)
    forget_other_routes(conn, pipeline, [DEFAULT_ROUTE, *definition.routes])
    trust_exit_codes(
        conn, pipeline, [name for name, its in demand.capacities.items() if its.receipts is False]
    )
    lanes = sort_into_lanes(conn, pipeline, definition)
    jobs, note = _jobs_allowed(pipeline, demand)
    run_row = record_run(conn, pipeline, run, claimed_at=pipeline.now, claim_note=note)
    if not run.dag_id:
        owe_to_the_dag(conn, pipeline, run)
    credit_late_results(conn, pipeline, run_row)
    kept = batches_of_run(conn, run_row)
    room = _room_left(conn, pipeline, run_row, demand) if jobs and lanes else None
    jobs = jobs if room is None else min(jobs, room)
    added = {}
    if jobs > len(kept):
        refuse_a_surprise_backlog(conn, pipeline, source, definition, jobs * limits.files_per_job)
        low_room = room_for_low(conn, pipeline, limits.max_running_jobs, demand.woken_runs, run_row)
        cuts = Chooser(conn, pipeline, demand, jobs - len(kept), kept).choose(lanes, low_room)
        new = [(cut.route, cut.lane.priority, its := [item.id for item in cut.items], its) for cut in cuts]
        shared = {
            "pipeline_id": pipeline.id,
            "run_id": run_row,
            "source_id": source.id,
            "state": "claimed",
            "claimed_at": pipeline.now,
            "lease_until": pipeline.now + lease,
        }
        insert_many(conn, batches, ("route", "priority", "members", "unfinished"), new, shared)
        added = (
            {batch.id: batch.members for batch in batches_of_run(conn, run_row)[len(kept) :]} if new else {}
        )
        hold_items(conn, pipeline, added)
    untried = (*in_state(pipeline, State.PENDING), items.c.scope == scope, items.c.batch_id.is_(None))
    if room == 0 and not kept:
        note = NO_ROOM
    elif scope and not note and (left := count_rows(conn, items, *untried)):
        note = f"{count(left, 'value')} of this run did not fit MAX_JOBS_LIMIT, and wait for a later one."
    if note:
        record_run(conn, pipeline, run, claim_note=note)
    members = {batch.id: batch.members for batch in kept} | added
    ids = [item for each in members.values() for item in each]
    if interval := demand.period.interval:
        # Items that a run with no date found get this run's interval, since an output's address may need one.
        undated = (among(conn, items.c.id, ids), items.c.interval_start.is_(None))
        update_where(conn, items, *undated, interval_start=interval.start, interval_end=interval.end)
    rows = iter(load_items(conn, ids, *ITEM_COLUMNS, items.c.claimed_version))
    claimed = [
        Batch(public_id(conn, number), [as_item(row, row.claimed_version) for row in islice(rows, len(each))])
        for number, each in members.items()
    ]
    return Claim(claimed, note)


def fail_step(conn: Connection, name: str, run: Run, step: Literal["discovery", "claim"], error: str) -> None:
    """Withdraw the step's proof, which an earlier try may have left, and keep the cause for the report."""
    proof, note = STEPS[step]
    record_run(conn, lock_pipeline(conn, name), run, **{proof: None, note: storable(error)})


def variables(conn: Connection, name: str) -> dict[str, str]:
    """The limits' Variables that were set at the last claim."""
    return conn.execute(select(pipelines.c.variables).where(pipelines.c.name == name)).scalar() or {}


def remember_variables(conn: Connection, name: str, variables: Mapping[str, str]) -> None:
    update_pipeline(conn, lock_pipeline(conn, name), variables=dict(variables))


def expect_next_run(conn: Connection, name: str, at: datetime | None) -> None:
    """By this the health check can tell that the pipeline's schedule has stopped."""
    update_where(conn, pipelines, pipelines.c.name == name, next_run_at=at)


def routes_of(conn: Connection, name: str, run: Run) -> dict[str, str]:
    """The route of each of the run's batches."""
    row = find_run(conn, known_pipeline(conn, name).id, run)
    return {public_id(conn, batch.id): batch.route for batch in batches_of_run(conn, row.id)} if row else {}


def route_of(conn: Connection, batch_id: str) -> str:
    return conn.scalar(select(batches.c.route).filter_by(id=batch_number(conn, batch_id))) or DEFAULT_ROUTE


def unlaunched_claims(conn: Connection, name: str) -> list[OpenClaim]:
    rows = conn.execute(
        select(batches.c.id, batches.c.lease_until, runs.c.name, runs.c.dag_id, runs.c.process, clock(conn))
        .select_from(batches.join(runs).join(pipelines, pipelines.c.id == batches.c.pipeline_id))
        .where(pipelines.c.name == name, batches.c.state == inline("claimed"))
    )
    return [OpenClaim(public_id(conn, r.id), as_run(r), r.lease_until <= r.now) for r in rows]


def release_claims(conn: Connection, name: str, batch_ids: Collection[str]) -> int:
    """Return the items of batches that have not launched. Safe even if a task still comes for one."""
    pipeline = lock_pipeline(conn, name)
    numbers = [batch_number(conn, each) for each in batch_ids]
    still_open = (among(conn, batches.c.id, numbers), batches.c.state == "claimed")
    ids = [item for its in values_where(conn, batches.c.unfinished, *still_open) for item in its]
    rows = load_items(conn, ids, items.c.state, items.c.batch_id)
    # One that could not be given to the job has failed, and may since have moved on.
    ids = [row.id for row in rows if row.state == State.RUNNING and row.batch_id in numbers]
    update_where(conn, batches, *still_open, state="released")
    update_items(conn, pipeline, ids, state=State.PENDING)
    return len(ids)


def batches_of_run(conn: Connection, run_row: int) -> Sequence[Row]:
    return conn.execute(
        select(batches)
        .join(runs)
        .where(runs.c.id == run_row, batches.c.id > runs.c.superseded_batch)
        .order_by(batches.c.id)
    ).all()


def slot_holders(conn: Connection, pipeline: Row) -> Sequence[Row]:
    """The run and priority of each batch that has a live execution, or is about to."""
    claimed = (batches.c.pipeline_id == pipeline.id, batches.c.state == inline("claimed"))
    live = (executions.c.pipeline_id == pipeline.id, executions.c.batch_id == batches.c.id, *LIVE)
    holders = select(batches.c.run_id, batches.c.priority)
    return conn.execute(holders.where(*claimed).union_all(holders.where(*live))).all()


def room_for_low(
    conn: Connection, pipeline: Row, cap: int | None, woken_runs: int, run_row: int | None = None
) -> float:
    """The slots that work of low priority may take now.

    Where a waker could start a run for a new file, it leaves that run a slot and one of `max_active_runs`.
    Nor does it queue for slots there, since the waker comes back for it.
    """
    if woken_runs <= 1:
        return math.inf
    holders = slot_holders(conn, pipeline)
    if len({each.run_id for each in holders if each.priority == Priority.LOW} | {run_row}) >= woken_runs:
        return 0
    return slots_for_low(cap) - len(holders) if cap else math.inf


def slots_for_low(cap: int) -> int:
    return max(cap - 1, 1)


def _room_left(conn: Connection, pipeline: Row, run_row: int, demand: Demand) -> int | None:
    """The slots that other runs leave free. None for a run whose batches are meant to queue for them."""
    cap, period = demand.limits.max_running_jobs, demand.period
    if cap is None or cap < demand.limits.max_jobs_limit:
        return None
    # As in a backfill: the run was started for work of its own, and is not green before it has had its turn.
    if (
        period.scope
        or period.pattern
        or count_rows(conn, runs, runs.c.id == run_row, runs.c.reprocess.is_not(None))
    ):
        return None
    return max(cap - sum(each.run_id != run_row for each in slot_holders(conn, pipeline)), 0)


def reprocess(conn: Connection, name: str, run: Run, scope: str, request: str) -> int:
    """Requeue the finished items of the run's interval, once for each run and request."""
    pipeline = lock_pipeline(conn, name)
    if (row := find_run(conn, pipeline.id, run)) is not None and row.reprocess == request:
        return 0
    if scope:
        is_own = items.c.scope == scope
    elif run.interval:
        start, end = run.interval
        is_own = or_(
            items.c.interval_start == start,
            and_(items.c.interval_start > start, items.c.interval_start < end),
        )
    else:
        raise ConfigError(
            "The run's conf says reprocess, but the run has no data interval to redo. "
            "Give it a logical date, or use `batchmap requeue`."
        )
    finished = (items.c.pipeline_id == pipeline.id, items.c.state.in_([State.DONE, State.FAILED]), is_own)
    ids = list(values_where(conn, items.c.id, *finished, is_in_place(pipeline)))
    record_action(conn, pipeline, "requeued", ids, f"the run {run.id}", "Its conf asked to reprocess.")
    update_items(conn, pipeline, ids, **FRESH_START)
    if row is not None and row.hand_off:
        # What it has yet to hand on stays among its results.
        credit(conn, launches_of(conn, [row.id]), row.id)
    # A backfill reuses a finished run, whose old batches must not count against its limit again.
    latest = conn.scalar(newest_first(select(batches.c.id), batches.c.pipeline_id, pipeline.id).limit(1))
    record_run(
        conn,
        pipeline,
        run,
        reprocess=request,
        superseded_batch=latest or 0,
        claimed_at=None,
        started_at=pipeline.now,
    )
    return len(ids)


def _jobs_allowed(pipeline: Row, demand: Demand) -> tuple[int, str | None]:
    wanted, most = demand.limits.max_jobs_limit, demand.max_batches
    if pipeline.paused_at:
        return 0, "The pipeline is paused, so nothing was claimed. `batchmap resume` ends that."
    if most is not None and wanted > most:
        return most, (
            f"MAX_JOBS_LIMIT is capped at {most:,} by Airflow's [core] max_map_length. "
            "The rest waits for later runs."
        )
    return wanted, None if wanted else NO_JOBS
