"""How pipelines stand now."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.ledger.db.database import Row
from batchmap.ledger.db.dialects import among, clock
from batchmap.ledger.db.rows import IS_PENDING, for_reason, in_state, known_pipeline
from batchmap.ledger.db.schema import events, executions, items, pipelines, runs
from batchmap.ledger.db.seeking import distinct_values
from batchmap.ledger.queries.health import findings
from batchmap.ledger.queries.selecting import HAS_FAILED_BEFORE
from batchmap.ledger.queries.survey import Survey, counted, limits_of
from batchmap.ledger.queries.todos import tidying_of
from batchmap.ledger.work.launches import live_in
from batchmap.model import Fate, Reason, State
from batchmap.records.status import Status, files_in_a_job, worst_first


def pipeline_dags(conn: Connection) -> dict[str, list[str]]:
    """Each pipeline's name, and the DAGs that its recorded runs belong to."""
    names = {row.id: row.name for row in conn.execute(select(pipelines.c.id, pipelines.c.name))}
    found: dict[str, list[str]] = {name: [] for name in sorted(names.values())}
    dags = distinct_values(runs.c.dag_id, among(conn, pipelines.c.id, names))
    for id_, dag_id in sorted(conn.execute(select(dags).where(dags.c.value != ""))):
        found[names[id_]].append(dag_id)
    return found


def now(conn: Connection) -> datetime:
    """The time by the ledger's clock."""
    return conn.execute(select(clock(conn))).scalar_one()


def status(conn: Connection, name: str) -> Status:
    survey = Survey(conn, pipeline := known_pipeline(conn, name))
    ((_, moved, deleted),) = survey.values(_lately(survey, "moved"), _lately(survey, "deleted"))
    return replace(
        next(_statuses(survey)),
        tidying=tidying_of(conn, pipeline, moved, deleted),
        releases=_done_by_release(conn, pipeline),
    )


def overview(conn: Connection, names: Collection[str]) -> list[Status]:
    """The worst first, without their tidying and releases. The number of statements does not grow with them."""
    rows = conn.execute(select(pipelines, clock(conn)).where(among(conn, pipelines.c.name, names))).all()
    return worst_first(_statuses(Survey(conn, *rows))) if rows else []


def gauges(conn: Connection, name: str) -> dict[str, int]:
    """What each run sends as metrics. Unlike a status, it counts no finished files."""
    survey = Survey(conn, pipeline := known_pipeline(conn, name))
    failed, live = counted(items, *in_state(pipeline, State.FAILED)), counted(executions, *live_in(pipeline))
    ((_, oldest, files, jobs),) = survey.values(_oldest_ready(pipeline), failed, live)
    return {
        "backlog_files": survey.backlogs[pipeline.id].files,
        "backlog_bytes": survey.backlogs[pipeline.id].size,
        "oldest_waiting_seconds": round(max((survey.now - (oldest or survey.now)).total_seconds(), 0)),
        "failed_files": files,
        "running_jobs": jobs,
    }


def awaiting_retry(pipeline: Row) -> tuple[ColumnElement[bool], ...]:
    """Pending items that have failed, or were put off. They have a small index of their own."""
    return items.c.pipeline_id == pipeline.id, items.c.retry_at.is_not(None), IS_PENDING


def _statuses(survey: Survey) -> Iterator[Status]:
    each, health = survey.each, findings(survey)
    not_due = (*awaiting_retry(each), items.c.retry_at > survey.now)
    figures = {
        "backing_off": counted(items, *not_due, HAS_FAILED_BEFORE),
        "put_off": counted(items, *not_due, ~HAS_FAILED_BEFORE),
        "done_last_hour": _lately(survey, Fate.DONE, hours=1),
        "done_last_day": _lately(survey, Fate.DONE),
        "running_jobs": counted(executions, *live_in(each)),
        "outside": counted(items, *for_reason(each, Reason.OUTSIDE)),
    }
    for pipeline, oldest, *numbers in survey.values(_oldest_ready(each), *figures.values()):
        (files, size, unready), limits = survey.backlogs[pipeline.id], limits_of(pipeline)
        per_run = files_in_a_job(limits, files, size) * limits.max_jobs_limit if limits else 0
        broken = (its.since for its in health[pipeline.id] if its.code == "broken" and its.since)
        yield Status(
            name=pipeline.name,
            now=survey.now,
            pattern=survey.sources[pipeline.id].pattern,
            counts=survey.counts[pipeline.id],
            backlog_files=files,
            backlog_bytes=size,
            oldest_waiting_seconds=oldest and max((survey.now - oldest).total_seconds(), 0),
            limits=limits,
            runs_to_drain=math.ceil(files / per_run) if per_run else None,
            listed_at=pipeline.listed_at,
            last_run_at=max((run.started_at for run in survey.recent_runs[pipeline.id]), default=None),
            paused_at=pipeline.paused_at,
            pause_note=pipeline.pause_note,
            broken_since=min(broken, default=None),
            shortfall=survey.shortfall(pipeline),
            health=health[pipeline.id],
            awaiting_companions=unready,
            **dict(zip(figures, numbers, strict=True)),
        )


def _oldest_ready(pipeline: Row) -> Select[Any]:
    return (
        select(items.c.queued_at)
        .where(*in_state(pipeline, State.PENDING), items.c.awaits.is_(None))
        .order_by(items.c.queued_at)
        .limit(1)
    )


def _lately(survey: Survey, kind: str, hours: int = 24) -> Select[Any]:
    return counted(
        events,
        events.c.pipeline_id == survey.each.id,
        events.c.kind == kind,
        events.c.at > survey.now - timedelta(hours=hours),
    )


def _done_by_release(conn: Connection, pipeline: Row) -> dict[str, int]:
    """Grouped as the index is, so that neither the table is read nor anything sorted."""
    alike = (items.c.release, items.c.state)
    query = select(*alike, func.count()).where(
        items.c.pipeline_id == pipeline.id, items.c.release.is_not(None)
    )
    return dict(
        Counter(
            {release: n for release, state, n in conn.execute(query.group_by(*alike)) if state == State.DONE}
        ).most_common()
    )
