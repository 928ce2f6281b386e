"""Whether a run that started now would launch anything. It is asked every few seconds, so it counts no items."""

from __future__ import annotations

from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import exists, select
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import Row, count_rows
from batchmap.ledger.db.rows import find_run, known_pipeline, uses_events
from batchmap.ledger.db.schema import batches, looks
from batchmap.ledger.db.seeking import latest_runs_of, newest_first
from batchmap.ledger.work.claims import room_for_low, slot_holders
from batchmap.ledger.work.lanes import waiting_lanes
from batchmap.ledger.work.routes import is_troubled, route_rows
from batchmap.model import DEFAULT_ROUTE, Priority, Run
from batchmap.policy.waking import Outlook

# A run that takes longer to claim has died, or is busy with a long listing.
_TIME_TO_CLAIM = timedelta(seconds=30)


def outlook_of(
    conn: Connection,
    name: str,
    routes: Collection[str],
    started: Run | None,
    cap: int | None = None,
    woken_runs: int = 1,
) -> Outlook:
    """`routes` are the pipeline's, and `started` is the run whose claimed batches to count. `cap` is the slots."""
    pipeline = known_pipeline(conn, name)
    every_route = {DEFAULT_ROUTE, *routes}
    troubled = {route for route, row in route_rows(conn, pipeline).items() if is_troubled(row)}
    if _last_batch_did_nothing(conn, pipeline):
        troubled |= every_route
    lanes = [
        lane
        for lane in waiting_lanes(conn, pipeline)
        if lane.new_since or (lane.retry_at and lane.retry_at <= pipeline.now)
    ]
    has_low = any(lane.priority == Priority.LOW for lane in lanes)
    holds_low = has_low and room_for_low(conn, pipeline, cap, woken_runs) <= 0
    due = {lane.route or DEFAULT_ROUTE for lane in lanes if not (holds_low and lane.priority == Priority.LOW)}
    run = started and find_run(conn, pipeline.id, started)
    recheck_is_due = (looks.c.pipeline_id == pipeline.id, looks.c.due_at <= pipeline.now)
    return Outlook(
        paused=bool(pipeline.paused_at),
        slots_taken=len(slot_holders(conn, pipeline)),
        has_ready=bool(due - troubled),
        has_doubtful=bool(due & troubled),
        holds_low_back=holds_low,
        has_working_job=bool(every_route - troubled),
        has_recheck_due=uses_events(pipeline) and bool(conn.scalar(select(exists().where(*recheck_is_due)))),
        another_will_claim=_is_about_to_claim(conn, pipeline),
        claimed=count_rows(conn, batches, batches.c.run_id == run.id) if run and run.claimed_at else None,
    )


def _last_batch_did_nothing(conn: Connection, pipeline: Row) -> bool:
    """As when its task failed before the launch, or a person cancelled it. No back-off then paces new runs."""
    query = select(batches.c.state, batches.c.blamed, batches.c.unfinished).where(
        batches.c.state != "claimed"
    )
    last = conn.execute(newest_first(query, batches.c.pipeline_id, pipeline.id).limit(1)).first()
    return bool(last and last.state != "launched" and last.blamed is None and last.unfinished)


def _is_about_to_claim(conn: Connection, pipeline: Row) -> bool:
    run = conn.execute(latest_runs_of(pipeline.id).limit(1)).first()
    if run is None or run.claimed_at or run.claim_note:
        return False
    has_failed = run.discovery_note and not run.discovered_at
    return not has_failed and (run.discovered_at or run.started_at) > pipeline.now - _TIME_TO_CLAIM
