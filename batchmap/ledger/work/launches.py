"""A batch's launch: revising what it carries, then each phase from the intent to the handle.

Each write to an execution is fenced by its token.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any, NamedTuple

from sqlalchemy import bindparam, case, func, literal, or_, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.errors import ConfigError
from batchmap.ledger.db.database import Row, batch_number, count_rows, public_id, update_where, values_where
from batchmap.ledger.db.dialects import among, built_once, clock, update_many, update_rows
from batchmap.ledger.db.rows import (
    ITEM_COLUMNS,
    OUT_OF_QUEUE,
    Event,
    add_events,
    as_item,
    hold_items,
    known_pipeline,
    load_items,
    lock_pipeline,
    mark_gone,
    members_of,
    update_items,
)
from batchmap.ledger.db.schema import Utc, batches, executions, items, pipelines, routes, runs, sources
from batchmap.ledger.work.claims import DEFAULT_LEASE, LIVE, slots_for_low
from batchmap.ledger.work.companions import forget_companions, serve_companions
from batchmap.ledger.work.following import standing_results
from batchmap.ledger.work.lanes import sort_into_lanes
from batchmap.ledger.work.periods import watch_for_return
from batchmap.model import (
    DEFAULT_ROUTE,
    ITEM_ROUTE,
    CancelReason,
    Execution,
    Fate,
    Handle,
    Item,
    Outcome,
    Priority,
    Reason,
    RetryPolicy,
    Run,
    State,
    TaskRef,
)
from batchmap.policy.definition import Definition
from batchmap.protocol import platforms
from batchmap.text import storable
from batchmap.text.error_kinds import group_of

UPDATE_BATCH = batches.update().where(batches.c.id == bindparam("batch"))
_BATCH = (
    select(batches)
    .join(pipelines)
    .where(pipelines.c.name == bindparam("name"), batches.c.id == bindparam("batch"))
)
# An extra poll is of an execution that its own task is probably polling too. The tasks need the rest of the read quota.
EXTRA_POLLS_PER_MINUTE = 150
_last_checked = func.coalesce(executions.c.checked_at, executions.c.created_at)
_ROUTE = case((batches.c.route.startswith(ITEM_ROUTE), DEFAULT_ROUTE), else_=batches.c.route)
_WRITES_RECEIPTS = (
    select(routes.c.writes_receipts)
    .where(routes.c.pipeline_id == executions.c.pipeline_id, routes.c.writes_receipts.is_not(None))
    .where(or_(routes.c.name == _ROUTE, routes.c.job == executions.c.job))
    .order_by(routes.c.writes_receipts.desc())
    .limit(1)
    .scalar_subquery()
    .label("writes_receipts")
)
_OVERWRITTEN = (items.c.version != items.c.claimed_version).label("overwritten")


class NoLaunch(Enum):
    NOTHING_LEFT = auto()
    NO_SLOT = auto()


class ExtraPoll(Enum):
    WON = auto()
    TAKEN = auto()
    OVER_QUOTA = auto()


class OpenExecution(NamedTuple):
    """One that is live, or whose staging files are still there."""

    execution: Execution
    run: Run
    task: TaskRef | None
    lease_expired: bool
    # When someone other than its own task last polled it, or else when it was created.
    checked_at: datetime
    problem: str | None


def items_in(conn: Connection, name: str, batch_id: str) -> list[Item]:
    rows = load_items(conn, _batch_row(conn, name, batch_id).members, *ITEM_COLUMNS, items.c.claimed_version)
    return [as_item(row, row.claimed_version) for row in rows]


def next_launch(conn: Connection, name: str, batch_id: str) -> dict[Item, bool]:
    """What the batch's next launch would carry, and whether each has failed before."""
    rows = _launchable(
        conn, _batch_row(conn, name, batch_id), *ITEM_COLUMNS, items.c.version, items.c.retry_at
    )
    return {as_item(row, row.version): row.retry_at is not None for row in rows}


def revise_batch(
    conn: Connection,
    name: str,
    batch_id: str,
    definition: Definition,
    gone: Collection[Item],
    unfit: Mapping[str, str],
    missing_companions: Collection[str],
) -> None:
    """Before a launch, take out what the source no longer selects, what has gone, and what lacks a companion.

    A result that has been withdrawn counts as gone.
    `gone` and `missing_companions` gave a direct not-found. `unfit` says why the job cannot be given some keys.
    No attempt would change that, so they fail at once, and the batch counts them as unfinished.
    """
    pipeline, batch, source = lock_pipeline(conn, name), _batch_row(conn, name, batch_id), definition.source
    not_found = {(item.key, item.version) for item in gone}
    dropped, absent, failures, causes = set(), [], [], {}
    rows = _launchable(conn, batch, items.c.key, items.c.version, items.c.size, items.c.scope)
    standing = standing_results(conn, source.results_of, batch.unfinished) if source.results_of else None
    for row in rows:
        if not source.selects(row.key, row.version, row.scope):
            dropped.add(row.id)
        elif (row.key, row.version) in not_found or (standing is not None and row.id not in standing):
            absent.append(row)
        elif reason := unfit.get(row.key):
            causes[row.id] = OUT_OF_QUEUE | {"error": reason, "failure_group": group_of(reason, row.key)}
            failures.append(Event(row.id, Fate.FAILED, row.version, row.size, detail=reason))
    update_many(conn, items, causes, state=State.FAILED, before_requeue=None, updated_at=pipeline.now)
    if dropped:
        update_items(conn, pipeline, dropped, state=State.PENDING)
        sort_into_lanes(conn, pipeline, definition)
    mark_gone(conn, pipeline, absent)
    watch_for_return(conn, pipeline, [row.key for row in absent])
    add_events(conn, pipeline, failures)
    if source.ready_when:
        forget_companions(conn, pipeline, source.companions, missing_companions)
        rows = _launchable(conn, batch, items.c.key, items.c.version, items.c.served)
        dropped |= serve_companions(
            conn, pipeline, source.companions, [r for r in rows if r.id not in dropped]
        )
    if leaving := dropped | {row.id for row in absent}:
        unfinished = [each for each in batch.unfinished if each not in leaving]
        state = "released" if batch.state == "claimed" and not unfinished else batch.state
        update_rows(
            conn,
            batches,
            [batch.id],
            unfinished=unfinished,
            state=state,
            dropped=batch.dropped + len(dropped),
        )


def live_in(pipeline: Row) -> tuple[ColumnElement[bool], ...]:
    return executions.c.pipeline_id == pipeline.id, *LIVE


def count_live(conn: Connection, name: str) -> int:
    return count_rows(conn, executions, *live_in(known_pipeline(conn, name)))


def begin_launch(
    conn: Connection,
    name: str,
    batch_id: str,
    runner: Mapping[str, Any],
    policy: RetryPolicy,
    *,
    max_running: int | None = None,
    woken_runs: int = 1,
    task: TaskRef | None = None,
    time_left: timedelta | None = None,
    lease: timedelta = DEFAULT_LEASE,
    release: str | None = None,
    task_try: int | None = None,
    in_task: bool = False,
) -> Execution | NoLaunch:
    """The batch's live execution, or else a fresh token over the items that it holds or can retake."""
    pipeline = lock_pipeline(conn, name)
    batch = _batch_row(conn, name, batch_id)
    seen = {"batch": batch.id, "lease_until": pipeline.now + lease}
    seen |= {"task_id": task.task_id, "map_index": task.map_index} if task else {}
    if batch.state == "launched":
        conn.execute(UPDATE_BATCH, seen)
        live = (executions.c.batch_id == batch.id, *LIVE)
        # This try sees the job end. Work inside a task stays in the log of the try that did it.
        if task_try and not in_task:
            update_where(conn, executions, *live, task_try=task_try)
        return execution_of(conn, conn.execute(select(executions.c.token).where(*live)).scalar_one())
    rows = _launchable(conn, batch, _OVERWRITTEN)
    if not (ids := [id_ for id_, *_ in rows]):
        return NoLaunch.NOTHING_LEFT
    # A batch that launches again, as after a retry or a clear, has lost the slot that its claim gave it.
    if max_running and woken_runs > 1 and batch.priority == Priority.LOW and batch.state != "claimed":
        max_running = slots_for_low(max_running)
    if max_running is not None and count_rows(conn, executions, *live_in(pipeline)) >= max_running:
        conn.execute(UPDATE_BATCH, seen)
        return NoLaunch.NO_SLOT
    token = secrets.token_hex(12)
    earlier = batch.state != "claimed" and count_rows(conn, executions, executions.c.batch_id == batch.id)
    intent = {
        "token": token,
        "pipeline_id": pipeline.id,
        "batch_id": batch.id,
        "number": earlier + 1,
        "members": ids,
        "runner": runner,
        "job": platforms.job_name(runner),
        "release": release,
        "task_try": task_try,
        "max_attempts": policy.max_attempts,
        "retry_seconds": policy.retry_delay.total_seconds(),
        "created_at": pipeline.now,
        "deadline": None if time_left is None else pipeline.now + time_left,
    }
    conn.execute(executions.insert(), intent)
    conn.execute(UPDATE_BATCH, seen | {"state": "launched"})
    retaken = [id_ for id_, overwritten, state, _ in rows if overwritten or state == State.PENDING]
    hold_items(conn, pipeline, {batch.id: retaken})
    return execution_of(conn, token)


def mark_sent(
    conn: Connection,
    execution: Execution,
    timeout: timedelta | None,
    quota_scope: str | None = None,
    per_minute: int | None = None,
) -> bool:
    """Win the right to send the request. One caller gets it, and only while the quota has room."""
    pipeline = lock_pipeline(conn, execution.pipeline)
    recent = (
        executions.c.quota_scope == quota_scope,
        executions.c.sent_at > pipeline.now - timedelta(minutes=1),
    )
    if per_minute is not None and count_rows(conn, executions, *recent) >= per_minute:
        return False
    deadlines = filter(None, [execution.deadline, timeout and pipeline.now + timeout])
    return _fenced_update(
        conn,
        execution,
        executions.c.sent_at.is_(None),
        executions.c.cancel_reason.is_(None),
        executions.c.throttles == execution.throttles,
        sent_at=pipeline.now,
        quota_scope=quota_scope,
        deadline=min(deadlines, default=None),
    )


def mark_throttled(conn: Connection, execution: Execution) -> None:
    """The service turned the request away, so the same token may be sent again."""
    lock_pipeline(conn, execution.pipeline)
    _fenced_update(
        conn,
        execution,
        # If this transaction is repeated, it must not undo someone else's later send.
        executions.c.throttles == execution.throttles,
        sent_at=None,
        deadline=execution.deadline,
        throttles=execution.throttles + 1,
    )


def store_handle(conn: Connection, execution: Execution, handle: Handle) -> bool:
    """False if the token has been settled in the meantime."""
    pipeline = lock_pipeline(conn, execution.pipeline)
    its = select(batches.c.source_id).where(batches.c.id == batch_number(conn, execution.batch_id))
    unlaunched = (sources.c.id == its.scalar_subquery(), sources.c.first_launch_at.is_(None))
    update_where(conn, sources, *unlaunched, first_launch_at=pipeline.now)
    release = func.coalesce(executions.c.release, handle.image or None)
    return _fenced_update(
        conn, execution, handle=handle.name, url=handle.url, log_url=handle.log_url, release=release
    )


def mark_missing(conn: Connection, execution: Execution, missing: bool) -> None:
    _fenced_update(conn, execution, missing_since=execution.now if missing else None)


def mark_stuck(
    conn: Connection, execution: Execution, problem: str | None, patience: timedelta = timedelta(0)
) -> None:
    """Note why it cannot be advanced, or with None that it can again. After `patience` it needs a person."""
    from_then = execution.now + patience
    earliest = case(
        (executions.c.problem_at < from_then, executions.c.problem_at), else_=literal(from_then, Utc)
    )
    _fenced_update(
        conn, execution, problem=problem and storable(problem), problem_at=earliest if problem else None
    )


def request_cancel(
    conn: Connection, execution: Execution, reason: CancelReason, *, only_unsent: bool = False
) -> None:
    """Store why, before the runner is told. The first reason stands."""
    lock_pipeline(conn, execution.pipeline)
    unsent = [executions.c.sent_at.is_(None)] if only_unsent else []
    _fenced_update(conn, execution, executions.c.cancel_reason.is_(None), *unsent, cancel_reason=reason)


def mark_cleared(conn: Connection, execution: Execution) -> None:
    update_where(conn, executions, executions.c.token == execution.token, cleared_at=execution.now)


def ask_to_poll(conn: Connection, found: OpenExecution, *, rationed: bool) -> ExtraPoll:
    """Ask to poll someone else's execution. Of all callers who read the same `checked_at`, one may."""
    pipeline = lock_pipeline(conn, found.execution.pipeline)
    recent = (
        _in_scope_of(found.execution),
        executions.c.checked_at > pipeline.now - timedelta(minutes=1),
    )
    if rationed and count_rows(conn, executions, *LIVE, *recent) >= EXTRA_POLLS_PER_MINUTE:
        return ExtraPoll.OVER_QUOTA
    won = _fenced_update(conn, found.execution, _last_checked == found.checked_at, checked_at=pipeline.now)
    return ExtraPoll.WON if won else ExtraPoll.TAKEN


def sharing_quota_with(conn: Connection, execution: Execution) -> int:
    """How many live executions, of any pipeline, draw on the same quota, this one included."""
    return count_rows(conn, executions, *LIVE, _in_scope_of(execution))


def outcomes(conn: Connection, batch_id: str) -> list[Outcome]:
    """How the batch's executions ended, oldest first."""
    ended = (executions.c.batch_id == batch_number(conn, batch_id), executions.c.ended_at.is_not(None))
    return list(
        map(Outcome, conn.scalars(select(executions.c.outcome).where(*ended).order_by(executions.c.number)))
    )


def open_executions(conn: Connection, name: str) -> list[OpenExecution]:
    """Those that have gone unchecked for longest come first."""
    rows = conn.execute(
        _executions(conn)
        .add_columns(batches.c.task_id, batches.c.map_index, batches.c.lease_until)
        .add_columns(runs.c.name.label("run_name"), runs.c.dag_id, runs.c.process)
        .join(runs, runs.c.id == batches.c.run_id)
        .where(pipelines.c.name == name, executions.c.cleared_at.is_(None))
        .order_by(_last_checked)
    )
    return [
        OpenExecution(
            _as_execution(conn, row),
            Run(row.run_name, row.dag_id, process=row.process),
            TaskRef(row.dag_id, row.run_name, row.task_id, row.map_index) if row.task_id else None,
            row.lease_until <= row.now,
            row.checked_at or row.created_at,
            row.problem,
        )
        for row in rows
    ]


def items_of(conn: Connection, execution: Execution) -> list[Item]:
    """The execution's items, in the manifest's order."""
    columns = (items.c.claimed_version, items.c.imported, items.c.output, items.c.earlier_uploads)
    return [
        _for_the_job(row) for row in load_items(conn, members_of(conn, execution), *ITEM_COLUMNS, *columns)
    ]


def execution_of(conn: Connection, token: str) -> Execution:
    return _as_execution(conn, conn.execute(_execution_query(conn), {"token": token}).one())


def _batch_row(conn: Connection, name: str, batch_id: str) -> Row:
    if (batch := conn.execute(_BATCH, {"name": name, "batch": batch_number(conn, batch_id)}).first()) is None:
        raise ConfigError(
            f"The pipeline {name!r} has no batch {batch_id}. It was pruned, or claimed by another pipeline. "
            "Clear the task that creates the batches too."
        )
    return batch


def _launchable(conn: Connection, batch: Row, *columns: Any) -> list[Row]:
    """The unfinished items that the batch still holds, or can retake from the queue.

    Each row has the id, `columns`, the state and the batch. Reading them by name makes a launch 50% slower.
    """
    if batch.state in ("launched", "cancelled"):
        return []
    rows = load_items(conn, batch.unfinished, *columns, items.c.state, items.c.batch_id)
    held = (State.RUNNING, batch.id)
    free = [row.id for row in rows if row[-2] == State.PENDING]
    # A later run's job has put these off, so they wait for a new claim.
    put_off = (items.c.reason == Reason.LATER, items.c.retry_at > batch.claimed_at)
    retaken = set(free).difference(
        values_where(conn, items.c.id, among(conn, items.c.id, free), *put_off) if free else ()
    )
    return [row for row in rows if row[-2:] == held or row[0] in retaken]


def _for_the_job(row: Row) -> Item:
    item = as_item(row, row.claimed_version, bool(row.imported and not row.output))
    # An output's owner is a key within a scope, so no worker lets this upload replace an earlier one's.
    return replace(item, scope=f"upload {row.earlier_uploads + 1}") if row.earlier_uploads else item


def _in_scope_of(execution: Execution) -> ColumnElement[bool]:
    scope = select(executions.c.quota_scope).where(executions.c.token == execution.token)
    return executions.c.quota_scope == scope.correlate(None).scalar_subquery()


def _as_execution(conn: Connection, row: Row) -> Execution:
    return Execution(
        token=row.token,
        pipeline=row.name,
        batch_id=public_id(conn, row.batch_id),
        item_count=len(row.members),
        runner=row.runner,
        now=row.now,
        sent_at=row.sent_at,
        throttles=row.throttles,
        handle=Handle(row.handle, row.url, row.log_url) if row.handle else None,
        deadline=row.deadline,
        missing_since=row.missing_since,
        cancel_reason=row.cancel_reason and CancelReason(row.cancel_reason),
        outcome=row.outcome and Outcome(row.outcome),
        error=row.error,
        writes_receipts=row.writes_receipts if (said := row.runner.get("receipts")) is None else said,
    )


def _executions(conn: Connection) -> Select[Any]:
    """What `_as_execution` needs."""
    return select(executions, pipelines.c.name, clock(conn), _WRITES_RECEIPTS).select_from(
        executions.join(pipelines).join(batches, batches.c.id == executions.c.batch_id)
    )


@built_once
def _execution_query(conn: Connection) -> Select[Any]:
    return _executions(conn).where(executions.c.token == bindparam("token"))


def _fenced_update(
    conn: Connection, execution: Execution, *where: ColumnElement[bool], **values: object
) -> bool:
    live = (executions.c.token == execution.token, executions.c.ended_at.is_(None))
    return update_where(conn, executions, *live, *where, **values) == 1
