"""Forgetting old events and ended runs."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import func, or_, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.ledger.db.database import Row, count_rows, values_where
from batchmap.ledger.db.dialects import among, among_keys, not_among
from batchmap.ledger.db.rows import UNFINISHED, known_pipeline, lock_pipeline, update_pipeline
from batchmap.ledger.db.schema import batches, events, executions, items, pipelines, requests, runs
from batchmap.ledger.db.seeking import distinct_values, latest_of_each_dag
from batchmap.ledger.queries.history import IS_OPEN
from batchmap.ledger.work.results import owed_launches
from batchmap.records.rows import Pruned

# Few enough that the pipeline's lock is soon free again.
_EVENTS_A_WRITE = 20_000
RUNS_A_WRITE = 100
# The ledger cannot tell that a run is over. A queued task, a report or a retried request may still need its rows.
_MAY_BE_NEEDED = timedelta(days=7)


def prunable(conn: Connection, name: str, before: datetime) -> tuple[Pruned, list[int]]:
    """What would go, and the ids of the runs among it.

    A run that left an item unfinished stays. Without its record it could be cleared, find nothing and turn green.
    """
    pipeline = known_pipeline(conn, name)
    ended = conn.scalars(_ended_runs(conn, pipeline, before)).all()
    left_some = (among(conn, batches.c.run_id, ended), func.json_array_length(batches.c.unfinished) > 0)
    left = conn.execute(select(batches.c.run_id, batches.c.unfinished).where(*left_some)).all()
    theirs = among(conn, items.c.id, {item for _, ids in left for item in ids})
    unfinished = set(values_where(conn, items.c.id, theirs, items.c.state.in_(UNFINISHED)))
    going = sorted(set(ended) - {run for run, ids in left if not unfinished.isdisjoint(ids)})
    own = values_where(conn, batches.c.id, among(conn, batches.c.run_id, going))
    launches = count_rows(conn, executions, among(conn, executions.c.batch_id, own))
    old = count_rows(conn, events, *_old_events(conn, pipeline, before))
    return Pruned(events=old, runs=len(going), batches=len(own), executions=launches), going


def prune_events(conn: Connection, name: str, before: datetime) -> bool:
    """Remove some events, and the old requests. False once no event is left."""
    pipeline = lock_pipeline(conn, name)
    update_pipeline(conn, pipeline, pruned_listings=pipeline.listings)
    answered = requests.c.at < min(before, pipeline.now - _MAY_BE_NEEDED)
    conn.execute(requests.delete().where(requests.c.pipeline_id == pipeline.id, answered))
    old = conn.scalars(select(events.c.id).where(*_old_events(conn, pipeline, before)).limit(_EVENTS_A_WRITE))
    return bool(conn.execute(events.delete().where(among(conn, events.c.id, old.all()))).rowcount)


def prune_runs(conn: Connection, name: str, before: datetime, ids: Sequence[int]) -> None:
    """Remove those of the runs that have not come to life since they were found."""
    ended = _ended_runs(conn, lock_pipeline(conn, name), before)
    ids = conn.scalars(ended.where(among_keys(conn, runs.c.id, ids))).all()
    own = values_where(conn, batches.c.id, among_keys(conn, batches.c.run_id, ids))
    for column, values in ((executions.c.batch_id, own), (batches.c.id, own), (runs.c.id, ids)):
        conn.execute(column.table.delete().where(among_keys(conn, column, values)))


def _old_events(conn: Connection, pipeline: Row, before: datetime) -> tuple[ColumnElement[bool], ...]:
    """A result yet to be handed on is read from its event. The item's other events show if it is the latest."""
    owed = {item for ids in owed_launches(conn, pipeline.id).values() for item in ids}
    # The index has the times of each kind apart.
    kinds = conn.scalars(select(distinct_values(events.c.kind, pipelines.c.id == pipeline.id).c.value))
    older = (among(conn, events.c.kind, list(filter(None, kinds))), events.c.at < before)
    return events.c.pipeline_id == pipeline.id, *older, not_among(conn, events.c.item_id, owed)


def _ended_runs(conn: Connection, pipeline: Row, before: datetime) -> Select[int]:
    """Runs that did nothing since `before`, hold no items, and have no results to hand on and no staging files."""
    before = min(before, pipeline.now - _MAY_BE_NEEDED)
    launch = executions.c
    is_owed = among(conn, launch.token, owed_launches(conn, pipeline.id))
    # Both are counted, since for EXISTS PostgreSQL may read a whole table to judge a hundred runs.
    in_use = select(func.count()).where(
        launch.batch_id == batches.c.id, or_(launch.cleared_at.is_(None), launch.ended_at >= before, is_owed)
    )
    busy = select(func.count()).where(
        batches.c.run_id == runs.c.id,
        or_(IS_OPEN, batches.c.claimed_at >= before, in_use.scalar_subquery() > 0),
    )
    # Each DAG's latest run stays: it is how the web page knows whose permissions apply.
    kept = [row[-1] for row in conn.execute(latest_of_each_dag(runs.c.id, pipelines.c.id == pipeline.id))]
    return select(runs.c.id).where(
        runs.c.pipeline_id == pipeline.id,
        *(
            func.coalesce(runs.c[step], runs.c.started_at) < before
            for step in ("discovered_at", "claimed_at")
        ),
        runs.c.hand_off.is_(None),
        not_among(conn, runs.c.id, kept),
        busy.scalar_subquery() == 0,
    )
