"""Applying an ended execution's verdicts to its items and its route."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sqlalchemy import bindparam, select
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import Row
from batchmap.ledger.db.dialects import update_many
from batchmap.ledger.db.rows import (
    Event,
    add_events,
    add_todos,
    load_items,
    lock_pipeline,
    update_pipeline,
)
from batchmap.ledger.db.schema import UNCREDITED, batches, executions, items, runs
from batchmap.ledger.work.companions import redo_with_new_companions
from batchmap.ledger.work.launches import UPDATE_BATCH
from batchmap.ledger.work.periods import watch_for_return
from batchmap.ledger.work.routes import begin_outage, end_outage, route_row, update_route
from batchmap.model import AT_FAULT, CancelReason, Doubt, Execution, Fate, Outcome, State, Verdict, job_of
from batchmap.policy.attempts import Situation, Standing, next_state
from batchmap.policy.outages import FAILURES_IN_A_ROW, extended, first_failures
from batchmap.sources.spec import SourceSpec
from batchmap.text import storable

# The batch owes these nothing more.
_FINISHED = (Fate.DONE, Fate.GONE, Fate.SKIPPED, Fate.LATER)
_NO_ATTEMPT = (Fate.UNTOUCHED, Fate.GONE, Fate.LATER, Fate.BLOCKED)
_LAUNCH = (
    select(
        executions,
        batches.c.unfinished,
        batches.c.blamed,
        batches.c.done,
        batches.c.skipped,
        batches.c.put_off,
        batches.c.route,
        runs.c.collected_at,
    )
    .select_from(executions.join(batches).join(runs))
    .where(executions.c.token == bindparam("token"))
)
_END_LAUNCH = executions.update().where(executions.c.token == bindparam("launch"))
_COLUMNS = [
    items.c[name] for name in (*Standing._fields, "key", "version", "claimed_version", "size", "output")
]
# An item's row, the part of it that a verdict changes, and its verdict.
_Held = tuple[Row, Standing, Verdict]


def settle(
    conn: Connection,
    execution: Execution,
    outcome: Outcome,
    error: str | None,
    verdicts: Sequence[Verdict],
    *,
    wrote_receipts: bool = False,
    failed_together: bool = False,
    in_progress: Collection[int] = (),
    finished_at: datetime | None = None,
) -> bool:
    """End the execution and move its items on. False, with nothing changed, if another caller came first.

    That caller may have settled it, or found the launch that this one gave up for lost.
    """
    pipeline = lock_pipeline(conn, execution.pipeline)
    launch = conn.execute(_LAUNCH, {"token": execution.token}).one()
    turned_up = bool(launch.handle) != bool(execution.handle) or launch.throttles != execution.throttles
    if launch.ended_at or (outcome is Outcome.LOST and turned_up):
        return False
    error = error and storable(error)
    verdicts = [each._replace(error=storable(each.error)) if each.error else each for each in verdicts]
    route = route_row(conn, pipeline, job_of(launch.route))
    if last_success := max((n for n, each in enumerate(verdicts, 1) if each.fate is Fate.DONE), default=0):
        # Before the rows are read, since it may give them their attempts back.
        end_outage(conn, pipeline, route)
    held = [
        (row, Standing._make(row[1 : 1 + len(Standing._fields)]), verdict)
        for row, verdict in zip(load_items(conn, launch.members, *_COLUMNS), verdicts, strict=True)
    ]
    since_success = held[last_success:]
    results = [
        (row.id, its, each.fate) for row, its, each in since_success if row.version == row.claimed_version
    ]
    before, was_broken = ((), None) if last_success else (route.streak or (), route.broken_since)
    streak = extended(before, first_failures(results, route.writes_receipts, failed_together))
    broken_since = was_broken or (pipeline.now if len(streak) == FAILURES_IN_A_ROW else None)
    in_outage = {row.id for row, _, _ in since_success if broken_since}
    is_proven = wrote_receipts or launch.runner.get("receipts") is False
    _move_items(conn, pipeline, launch, held, in_outage, is_proven, in_progress)
    if broken_since and not was_broken:
        begin_outage(conn, pipeline, before)
    learnt = _learnt(route, launch.job, outcome, error, verdicts, wrote_receipts)
    update_route(conn, route, streak=streak or None, broken_since=broken_since, **learnt)
    redo_with_new_companions(conn, pipeline, SourceSpec.from_json(pipeline.source).companions, launch.members)

    fates = dict(zip(launch.members, (verdict.fate for verdict in verdicts), strict=True))
    failed = {id_ for id_, fate in fates.items() if fate in (*AT_FAULT, Fate.REJECTED, Fate.BLOCKED)}
    did_work = set(fates.values()) != {Fate.UNTOUCHED}
    by_a_person = launch.cancel_reason == CancelReason.PERSON or (
        outcome is Outcome.CANCELLED and launch.cancel_reason is None
    )
    progress = {
        "state": "cancelled" if by_a_person else "released",
        "unfinished": [each for each in launch.unfinished if fates.get(each) not in _FINISHED],
        "blamed": sorted(failed.union(launch.blamed or ())) if did_work else launch.blamed,
        "done": launch.done + sum(fate is Fate.DONE for fate in fates.values()),
        "skipped": launch.skipped + sum(fate is Fate.SKIPPED for fate in fates.values()),
        "put_off": launch.put_off + sum(fate is Fate.LATER for fate in fates.values()),
    }
    conn.execute(UPDATE_BATCH, progress | {"batch": launch.batch_id})
    # A job that succeeded can still have something to say, such as that a result was too large.
    remark = next((each.error for each in verdicts if each.fate is Fate.DONE and each.error), None)
    ending = {
        "ended_at": pipeline.now,
        "outcome": outcome,
        "error": error or remark,
        "finished_at": finished_at,
        "credited_to": UNCREDITED if launch.collected_at else None,
    }
    conn.execute(_END_LAUNCH, ending | {"launch": execution.token})
    return True


def _move_items(
    conn: Connection,
    pipeline: Row,
    launch: Row,
    held: list[_Held],
    in_outage: set[int],
    is_proven: bool,
    in_progress: Collection[int],
) -> None:
    source, now = SourceSpec.from_json(pipeline.source), pipeline.now
    suspects = sum(verdict.fate is Fate.SUSPECT for _, _, verdict in held)
    common = (now, launch.max_attempts, timedelta(seconds=launch.retry_seconds), suspects)
    blamed, number, reruns = set(launch.blamed or ()), pipeline.results_made + 1, source.reruns_overwrites
    changes, made, history = {}, {}, []
    for index, (each, standing, verdict) in enumerate(held):
        fate, overwritten = verdict.fate, each.version != each.claimed_version
        situation = Situation(*common, reruns, overwritten, each.id in blamed, each.id in in_outage, each.key)
        values = changes[each.id] = next_state(standing, verdict, situation)._asdict()
        if fate not in _NO_ATTEMPT:
            values["release"] = launch.release
        if values["state"] == State.GONE:  # Only a listing that starts after this may bring it back.
            values["listing"] = pipeline.listings
        # A redo that began may have replaced some of the old output, so the file cannot go back to done.
        has_begun = fate not in (*_FINISHED, Fate.UNTOUCHED) or index in in_progress
        if values["state"] != State.PENDING or fate is Fate.DONE or (has_begun and each.output):
            values["before_requeue"] = None
        if fate is Fate.DONE:
            values["doubt"] = Doubt.EMPTY if verdict.empty else None if is_proven else Doubt.UNPROVEN
            # What was made of a version that has been replaced is never passed on.
            values["result_number"] = number if values["state"] == State.DONE else None
            values["result_priority"] = standing.priority
            made[each.id] = {"result": verdict.result, "output": verdict.output}
        kind = Fate.FAILED if fate is Fate.REJECTED else fate
        told = (verdict.error, verdict.seconds, verdict.result, verdict.output)
        history.append(Event(each.id, kind, each.claimed_version, each.size, *told))
    add_events(conn, pipeline, history, token=launch.token, release=launch.release)
    # Apart, since most items of a batch share their change of state, and SQLite then writes them together.
    update_many(conn, items, changes, updated_at=now)
    update_many(conn, items, made)
    if made:
        update_pipeline(conn, pipeline, results_made=number)
    if source.tidies:
        add_todos(conn, pipeline, made)
    watch_for_return(conn, pipeline, [each.key for each, _, verdict in held if verdict.fate is Fate.GONE])


def _learnt(
    route: Row,
    job: str | None,
    outcome: Outcome,
    error: str | None,
    verdicts: Sequence[Verdict],
    wrote_receipts: bool,
) -> dict[str, object]:
    """What the execution shows of its route's job."""
    learnt: dict[str, object] = {}
    if wrote_receipts or (outcome is Outcome.SUCCEEDED and route.writes_receipts is None):
        learnt |= {"writes_receipts": wrote_receipts, "job": job if wrote_receipts else None}
    if any(verdict.fate is not Fate.UNTOUCHED for verdict in verdicts):
        return learnt | {"stall": None}
    return (
        learnt if outcome is Outcome.CANCELLED else learnt | {"stall": verdicts[0].error or error or outcome}
    )
