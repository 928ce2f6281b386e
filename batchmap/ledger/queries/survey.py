"""Asking about many pipelines at once, so that the statements are as few for fifty as for one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Table, Text, case, func, literal, select
from sqlalchemy.engine import Connection
from sqlalchemy.sql.expression import ColumnElement, Select

from batchmap.ledger.db.database import Row
from batchmap.ledger.db.dialects import among, for_each, inline, is_sqlite, packed
from batchmap.ledger.db.rows import in_state
from batchmap.ledger.db.schema import Utc, items, pipelines, runs
from batchmap.ledger.db.seeking import latest_runs_of
from batchmap.ledger.work.companions import awaiting
from batchmap.limits import Limits
from batchmap.model import State
from batchmap.records.status import Shortfall, shortfall_of
from batchmap.sources.spec import SourceSpec

_RECENT_RUNS = 25


class Backlog(NamedTuple):
    """The pending items that could run."""

    files: int
    size: int
    # Further pending items, which wait for a companion.
    unready: int


class Survey:
    """Some pipelines, each as `known_pipeline` gives it. What several questions need is read once."""

    def __init__(self, conn: Connection, *rows: Row) -> None:
        self.conn, self.pipelines = conn, rows
        self.now: datetime = rows[0].now
        self.by_id = {row.id: row for row in rows}
        self.sources = {row.id: SourceSpec.from_json(row.source) for row in rows}
        # Stands for the pipeline in the queries that `values` takes. A constant gets a better plan.
        self.each: Row = rows[0] if len(rows) == 1 else pipelines.c
        if len(rows) > 1 and not is_sqlite(conn):
            # One plan serves them all. If one has most of the rows, PostgreSQL would read the whole table for each.
            # Without that choice its estimates are huge, and it would compile each query.
            conn.execute(select(*(func.set_config(name, "off", True) for name in ("enable_seqscan", "jit"))))

    def has(self, pipeline_id: Any) -> ColumnElement[bool]:
        return (
            pipeline_id == self.each.id
            if len(self.pipelines) == 1
            else among(self.conn, pipeline_id, self.by_id)
        )

    def rows(self, query: Select[*tuple[Any, ...]]) -> list[Any]:
        """For a query whose first column is a pipeline's id: the rows of these pipelines, with each in its place."""
        return [
            (self.by_id[id_], *rest)
            for id_, *rest in self.conn.execute(query.where(self.has(query.selected_columns[0])))
        ]

    def values(self, *queries: Select[Any]) -> list[Any]:
        """Each pipeline, with the one value that each query has for it."""
        return self.rows(
            select(pipelines.c.id, *(each.correlate(pipelines).scalar_subquery() for each in queries))
        )

    def samples(self, example: Any, *where: ColumnElement[bool]) -> list[Any]:
        """Each pipeline that has such rows, with their number and the column `example` of one."""
        first = select(example).where(*where).limit(1)
        return [each for each in self.values(counted(example.table, *where), first) if each[1]]

    @cached_property
    def recent_runs(self) -> dict[int, list[Row]]:
        """The newest first."""
        ids, found = literal(packed(self.conn, self.by_id), Text), defaultdict(list)
        query = for_each(
            self.conn, ids, BigInteger, runs, lambda id_: latest_runs_of(id_).limit(_RECENT_RUNS)
        )
        for row in sorted(self.conn.execute(query), key=lambda row: -row.id):
            found[row.pipeline_id].append(row)
        return found

    @cached_property
    def backlogs(self) -> dict[int, Backlog]:
        """Those that wait for a companion are counted apart and subtracted, so that an index answers both queries."""
        size, unready = func.coalesce(func.sum(items.c.size), 0), awaiting(self.each.id)
        pending = select(items.c.pipeline_id, func.count(), size).where(
            items.c.state == inline(State.PENDING)
        )
        totals = {pipeline.id: its for pipeline, *its in self.rows(pending.group_by(items.c.pipeline_id))}
        found = {}
        for pipeline, waiting, their_size in self.values(
            counted(items, *unready), select(size).where(*unready)
        ):
            files, total = totals.get(pipeline.id, (0, 0))
            found[pipeline.id] = Backlog(max(files - waiting, 0), max(int(total - their_size), 0), waiting)
        return found

    @cached_property
    def counts(self) -> dict[int, dict[str, int]]:
        """How many items are in each state."""
        others = [state for state in State if state is not State.PENDING]
        pending = {id_: each.files + each.unready for id_, each in self.backlogs.items()}
        return {
            pipeline.id: dict(
                zip(map(str, [State.PENDING, *others]), [pending[pipeline.id], *numbers], strict=True)
            )
            for pipeline, *numbers in self.values(
                *(counted(items, *in_state(self.each, each)) for each in others)
            )
        }

    def shortfall(self, pipeline: Row) -> Shortfall | None:
        limits, (files, size, _) = limits_of(pipeline), self.backlogs[pipeline.id]
        arrivals = [run.new_items for run in self.recent_runs[pipeline.id] if run.discovered_at]
        # The oldest may be the first listing, which finds what was there and says nothing of the rate.
        return shortfall_of(arrivals[:-1], limits, files, size) if limits else None


def counted(table: Table, *where: ColumnElement[bool]) -> Select[Any]:
    return select(func.count()).select_from(table).where(*where)


def own_time(times: Mapping[int, datetime], pipeline_id: Any = pipelines.c.id) -> ColumnElement[datetime]:
    """Each pipeline's entry of `times`, or null."""
    return case({id_: literal(at, Utc) for id_, at in times.items()}, value=pipeline_id)


def limits_of(pipeline: Row) -> Limits | None:
    """As the last claim used them."""
    if not pipeline.limits:
        return None
    return Limits(**{each.name: pipeline.limits.get(each.name, each.default) for each in fields(Limits)})
