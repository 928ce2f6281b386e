"""How pipelines stand now, and what their files fail with."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import bindparam, func, select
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
from batchmap.records.rows import FailureGroup
from batchmap.records.status import Status, files_in_a_job, worst_first
from batchmap.text.error_kinds import gist_of

_LATEST_FAILURE = (
    select(items.c.updated_at, items.c.key, items.c.error)
    .filter_by(pipeline_id=bindparam("pipeline"), failure_group=bindparam("group"), state=bindparam("state"))
    .order_by(items.c.updated_at.desc())
    .limit(1)
)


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
    tidying = tidying_of(conn, pipeline, moved, deleted)
    return replace(next(_statuses(survey)), tidying=tidying, releases=_done_by_release(conn, pipeline))


def overview(conn: Connection, names: Collection[str]) -> list[Status]:
    """The worst first, without their tidying and releases. The number of statements does not grow with them."""
    rows = conn.execute(select(pipelines, clock(conn)).where(among(conn, pipelines.c.name, names))).all()
    return worst_first(_statuses(Survey(conn, *rows))) if rows else []


def failures(conn: Connection, name: str, *, limit: int | None = 50) -> list[FailureGroup]:
    """The largest group comes first."""
    pipeline = known_pipeline(conn, name)
    counted = (
        select(items.c.failure_group, items.c.state, func.count())
        .where(items.c.pipeline_id == pipeline.id, items.c.failure_group.is_not(None))
        .group_by(items.c.failure_group, items.c.state)
    )
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for group, state, files in conn.execute(counted):
        groups[group][state] = files
    largest = sorted(groups, key=lambda group: (-groups[group].total(), group))[:limit]
    return [found for group in largest if (found := _described(conn, pipeline, group, groups[group]))]


def awaiting_retry(pipeline: Row) -> tuple[ColumnElement[bool], ...]:
    """Pending items that have failed, or were put off. They have a small index of their own."""
    return items.c.pipeline_id == pipeline.id, items.c.retry_at.is_not(None), IS_PENDING


def _statuses(survey: Survey) -> Iterator[Status]:
    each, health = survey.each, findings(survey)
    ready = select(items.c.queued_at).where(*in_state(each, State.PENDING), items.c.awaits.is_(None))
    not_due = (*awaiting_retry(each), items.c.retry_at > survey.now)
    figures = {
        "backing_off": counted(items, *not_due, HAS_FAILED_BEFORE),
        "put_off": counted(items, *not_due, ~HAS_FAILED_BEFORE),
        "done_last_hour": _lately(survey, Fate.DONE, hours=1),
        "done_last_day": _lately(survey, Fate.DONE),
        "running_jobs": counted(executions, *live_in(each)),
        "outside": counted(items, *for_reason(each, Reason.OUTSIDE)),
    }
    for pipeline, oldest, *numbers in survey.values(
        ready.order_by(items.c.queued_at).limit(1), *figures.values()
    ):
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


def _lately(survey: Survey, kind: str, hours: int = 24) -> Select[Any]:
    recent = events.c.at > survey.now - timedelta(hours=hours)
    return counted(events, events.c.pipeline_id == survey.each.id, events.c.kind == kind, recent)


def _done_by_release(conn: Connection, pipeline: Row) -> dict[str, int]:
    """Grouped as the index is, so that neither the table is read nor anything sorted."""
    alike = (items.c.release, items.c.state)
    query = select(*alike, func.count()).where(
        items.c.pipeline_id == pipeline.id, items.c.release.is_not(None)
    )
    rows = conn.execute(query.group_by(*alike))
    return dict(Counter({release: n for release, state, n in rows if state == State.DONE}).most_common())


def _described(conn: Connection, pipeline: Row, group: str, by_state: Counter[str]) -> FailureGroup | None:
    """None if its files have left the group since they were counted."""
    asked = ({"pipeline": pipeline.id, "group": group, "state": state} for state in by_state)
    if not (latest := [tuple(row) for each in asked for row in conn.execute(_LATEST_FAILURE, each)]):
        return None
    last_at, key, error = max(latest, key=lambda row: row[:2])
    files, failed = by_state.total(), by_state[State.FAILED]
    return FailureGroup(
        id=group,
        files=files,
        failed=failed,
        retrying=files - failed,
        gist=gist_of(error, key),
        error=error or "",
        example_key=key,
        last_at=last_at,
    )
