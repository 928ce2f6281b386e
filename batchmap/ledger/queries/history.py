"""What past runs did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from operator import sub
from typing import Any

from sqlalchemy import and_, func, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement

from batchmap.ledger.db.database import Row, count_rows, public_id
from batchmap.ledger.db.dialects import among, inline, step_number
from batchmap.ledger.db.rows import in_state, known_pipeline
from batchmap.ledger.db.schema import batches, events, executions, items, pipelines, runs
from batchmap.ledger.db.seeking import latest_runs_of
from batchmap.ledger.queries.selecting import find_runs
from batchmap.ledger.queries.survey import counted
from batchmap.ledger.work.companions import awaiting
from batchmap.model import Fate, State, TaskRef
from batchmap.records.rows import ExecutionRecord, Point, RunRecord

IS_OPEN = batches.c.state.in_([inline("claimed"), inline("launched")])
_IN_QUEUE = (State.PENDING, State.RUNNING)


def latest_runs(conn: Connection, name: str, *, limit: int = 20) -> list[RunRecord]:
    """The latest runs, newest first."""
    return _run_records(conn, conn.execute(latest_runs_of(known_pipeline(conn, name).id).limit(limit)).all())


def one_run(conn: Connection, name: str, run_id: str, dag_id: str | None = None) -> RunRecord:
    """Of several DAGs' runs with that id, the latest. Raises `NotFound` for an unknown run."""
    latest = max(find_runs(conn, known_pipeline(conn, name), run_id, dag_id))
    return _run_records(conn, conn.execute(select(runs).where(runs.c.id == latest)).all())[0]


def work_of(conn: Connection, task: TaskRef) -> dict[str, str | None]:
    """The pipelines of a task's DAG run, each with the batch that this task ran, if any."""
    own = and_(
        batches.c.run_id == runs.c.id,
        batches.c.task_id == task.task_id,
        batches.c.map_index == task.map_index,
    )
    return {
        name: batch and public_id(conn, batch)
        for name, batch in conn.execute(
            select(pipelines.c.name, func.max(batches.c.id))
            .select_from(pipelines.join(runs).outerjoin(batches, own))
            .where(runs.c.name == task.run_id, runs.c.dag_id == task.dag_id)
            .group_by(pipelines.c.name)
            .order_by(pipelines.c.name)
        )
    }


def timeline(conn: Connection, name: str, run_id: str, dag_id: str | None = None) -> list[ExecutionRecord]:
    """A run's executions, by batch and then in order. Raises `NotFound` for an unknown run."""
    return execution_records(
        conn, batches.c.run_id.in_(find_runs(conn, known_pipeline(conn, name), run_id, dag_id))
    )


def series(
    conn: Connection, name: str, *, step: timedelta = timedelta(hours=1), points: int = 48
) -> list[Point]:
    """Backlog and throughput in equal steps of time. The last step contains the present.

    The backlog is rebuilt from when each item last entered and left the queue, so a file that ran
    twice counts only for its latest wait.
    """
    pipeline = known_pipeline(conn, name)
    end = pipeline.now - (pipeline.now - datetime.fromtimestamp(0, UTC)) % step + step
    edges = [end - step * number for number in range(points, -1, -1)]

    def per_step(column: Any, kinds: Any, words: list[str]) -> list[int]:
        """Counting ranges of an index is several times as fast as grouping."""
        own = (column.table.c.pipeline_id == pipeline.id, kinds.in_([inline(word) for word in words]))
        spans = (counted(column.table, *own, column >= start, column < end) for start, end in pairwise(edges))
        return list(conn.execute(select(*(each.scalar_subquery() for each in spans))).one())

    def grouped(column: Any, *where: ColumnElement[bool]) -> list[int]:
        query = select(step_number(conn, column, edges[0], step).label("step"), func.count())
        found = {
            int(n): files
            for n, files in conn.execute(query.where(*where, column >= edges[0]).group_by("step"))
        }
        return [found.get(n, 0) for n in range(points)]

    # Those that wait for a companion have not joined the queue.
    unready = awaiting(pipeline.id)
    queued = per_step(items.c.queued_at, items.c.state, list(State))
    arrived = list(map(sub, queued, grouped(items.c.queued_at, *unready)))
    done = per_step(events.c.at, events.c.kind, [Fate.DONE])
    failures = per_step(events.c.at, events.c.kind, [Fate.FAILED, Fate.CRASHED])
    has_left = items.c.state.in_([inline(state) for state in State if state not in _IN_QUEUE])
    growth = list(
        map(sub, arrived, grouped(items.c.updated_at, items.c.pipeline_id == pipeline.id, has_left))
    )
    backlog = sum(count_rows(conn, items, *in_state(pipeline, each)) for each in _IN_QUEUE)
    backlog -= count_rows(conn, items, *unready)
    return [
        Point(
            start=edges[n],
            arrived=arrived[n],
            done=done[n],
            failures=failures[n],
            backlog=max(backlog - sum(growth[n + 1 :]), 0),
        )
        for n in range(points)
    ]


def execution_records(conn: Connection, *where: ColumnElement[bool]) -> list[ExecutionRecord]:
    own = (executions.c[each.name] for each in fields(ExecutionRecord) if each.name in executions.c)
    rows = conn.execute(
        select(*own)
        .add_columns(func.json_array_length(executions.c.members).label("files"))
        .add_columns(runs.c.name.label("run_id"), runs.c.dag_id, batches.c.task_id, batches.c.map_index)
        .select_from(executions.join(batches).join(runs, runs.c.id == batches.c.run_id))
        .where(*where)
        .order_by(executions.c.batch_id, executions.c.number)
    )
    return [ExecutionRecord(**{**row._mapping, "batch_id": public_id(conn, row.batch_id)}) for row in rows]


def _run_records(conn: Connection, latest: Sequence[Row]) -> list[RunRecord]:
    totals = {
        "jobs": func.count(),
        "open_jobs": func.count().filter(IS_OPEN),
        "claimed": func.sum(func.json_array_length(batches.c.members)),
        "done": func.sum(batches.c.done),
        "unfinished": func.sum(func.json_array_length(batches.c.unfinished)),
    }
    by_run = {
        row.run_id: row
        for row in conn.execute(
            (
                select(batches.c.run_id, *(total.label(name) for name, total in totals.items())).where(
                    among(conn, batches.c.run_id, [run.id for run in latest])
                )
            ).group_by(batches.c.run_id)
        )
    }
    return [
        RunRecord(
            run_id=run.name,
            dag_id=run.dag_id,
            started_at=run.started_at,
            complete=bool(run.discovered_at and run.claimed_at),
            new=run.new_items,
            notes=[note for note in (run.discovery_note, run.claim_note) if note],
            **{name: getattr(by_run.get(run.id), name, 0) for name in totals},
        )
        for run in latest
    ]
