"""Applying an ended execution's verdicts to its items and its route."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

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
_COLUMNS = [items.c[name] for name in ("key", "version", "claimed_version", "size", "output")]


class _Held(NamedTuple):
    """An item's row and its verdict. The fields are read many times, and a tuple's are quicker than a row's."""

    id: int
    key: str
    version: str
    claimed_version: str
    size: int
    output: str | None
    standing: Standing
    verdict: Verdict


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
    is_proven = wrote_receipts or launch.runner.get("receipts") is False
    _move_items(conn, pipeline, launch, route, verdicts, failed_together, is_proven, in_progress)
    redo_with_new_companions(conn, pipeline, SourceSpec.from_json(pipeline.source).companions, launch.members)
    _learn_from(conn, route, launch.job, outcome, error, verdicts, wrote_receipts)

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
    ending = {"ended_at": pipeline.now, "outcome": outcome, "error": error or remark}
    ending |= {"finished_at": finished_at, "credited_to": UNCREDITED if launch.collected_at else None}
    conn.execute(_END_LAUNCH, ending | {"launch": execution.token})
    return True


def _move_items(
    conn: Connection,
    pipeline: Row,
    launch: Row,
    route: Row,
    verdicts: Sequence[Verdict],
    failed_together: bool,
    is_proven: bool,
    in_progress: Collection[int],
) -> None:
    successes = [n for n, verdict in enumerate(verdicts, 1) if verdict.fate is Fate.DONE]
    if successes:  # Before the rows are read, since it may give them their attempts back.
        end_outage(conn, pipeline, route)
    held = _load(conn, launch.members, verdicts)
    since_success = held[max(successes, default=0) :]
    results = [
        (each.id, each.standing, each.verdict.fate)
        for each in since_success
        if each.version == each.claimed_version
    ]
    before = () if successes else route.streak or ()
    streak = extended(before, first_failures(results, route.writes_receipts, failed_together))
    was_broken = None if successes else route.broken_since
    broken_since = was_broken or (pipeline.now if len(streak) == FAILURES_IN_A_ROW else None)
    in_outage = {each.id for each in since_success} if broken_since else set()
    _store_states(conn, pipeline, launch, held, in_outage, is_proven, in_progress)
    _store_history(conn, pipeline, launch, held)
    if broken_since and not was_broken:
        begin_outage(conn, pipeline, before)
    update_route(conn, route, streak=streak or None, broken_since=broken_since)


def _load(conn: Connection, ids: Sequence[int], verdicts: Sequence[Verdict]) -> list[_Held]:
    """By position, for speed: the id and `_COLUMNS` are the first fields of `_Held`."""
    rows = load_items(conn, ids, *_COLUMNS, *(items.c[name] for name in Standing._fields))
    split = 1 + len(_COLUMNS)
    return [
        _Held._make((*row[:split], Standing._make(row[split:]), verdict))
        for row, verdict in zip(rows, verdicts, strict=True)
    ]


def _store_states(
    conn: Connection,
    pipeline: Row,
    launch: Row,
    held: list[_Held],
    in_outage: set[int],
    is_proven: bool,
    in_progress: Collection[int],
) -> None:
    source, now = SourceSpec.from_json(pipeline.source), pipeline.now
    suspects = sum(each.verdict.fate is Fate.SUSPECT for each in held)
    common = (now, launch.max_attempts, timedelta(seconds=launch.retry_seconds), suspects)
    blamed, number, reruns = set(launch.blamed or ()), pipeline.results_made + 1, source.reruns_overwrites
    changes, made = {}, {}
    for index, each in enumerate(held):
        verdict, fate, overwritten = each.verdict, each.verdict.fate, each.version != each.claimed_version
        situation = Situation(*common, reruns, overwritten, each.id in blamed, each.id in in_outage, each.key)
        values = changes[each.id] = next_state(each.standing, verdict, situation)._asdict()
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
            values["result_priority"] = each.standing.priority
            made[each.id] = {"result": verdict.result, "output": verdict.output}
    # Apart, since most items of a batch share their change of state, and SQLite then writes them together.
    update_many(conn, items, changes, updated_at=now)
    update_many(conn, items, made)
    if made:
        update_pipeline(conn, pipeline, results_made=number)
    if source.tidies:
        add_todos(conn, pipeline, made)
    watch_for_return(conn, pipeline, [each.key for each in held if each.verdict.fate is Fate.GONE])


def _store_history(conn: Connection, pipeline: Row, launch: Row, held: list[_Held]) -> None:
    events = [
        Event(
            item_id=each.id,
            kind=Fate.FAILED if each.verdict.fate is Fate.REJECTED else each.verdict.fate,
            version=each.claimed_version,
            size=each.size,
            detail=each.verdict.error,
            seconds=each.verdict.seconds,
            result=each.verdict.result,
            output=each.verdict.output,
        )
        for each in held
    ]
    add_events(conn, pipeline, events, token=launch.token, release=launch.release)


def _learn_from(
    conn: Connection,
    route: Row,
    job: str | None,
    outcome: Outcome,
    error: str | None,
    verdicts: Sequence[Verdict],
    wrote_receipts: bool,
) -> None:
    if wrote_receipts or (outcome is Outcome.SUCCEEDED and route.writes_receipts is None):
        update_route(conn, route, writes_receipts=wrote_receipts, job=job if wrote_receipts else None)
    if any(verdict.fate is not Fate.UNTOUCHED for verdict in verdicts):
        update_route(conn, route, stall=None)
    elif outcome is not Outcome.CANCELLED:
        update_route(conn, route, stall=verdicts[0].error or error or outcome)
