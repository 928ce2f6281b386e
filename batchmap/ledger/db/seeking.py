"""Queries that go straight to a few rows of an index, however much history lies around them."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Column, select
from sqlalchemy.sql.expression import CTE, ColumnElement, Select

from batchmap.ledger.db.schema import pipelines, runs


def newest_first(query: Select[Any], column: Column[Any], value: object) -> Select[Any]:
    """The rows whose `column` has the value, by falling id. It needs an index that ends in those two.

    With `=`, PostgreSQL may walk back along the primary key, through all that other pipelines have done since.
    """
    return query.where(column >= value, column <= value).order_by(column.desc(), column.table.c.id.desc())


def latest_runs_of(pipeline_id: object, *columns: Any, dag_id: object = None) -> Select[Any]:
    """A pipeline's runs, or those of one of its DAGs, the newest first."""
    query = select(*columns or [runs])
    if dag_id is None:
        return newest_first(query, runs.c.pipeline_id, pipeline_id)
    return newest_first(query.where(runs.c.pipeline_id == pipeline_id), runs.c.dag_id, dag_id)


def distinct_values(column: Column[Any], *where: ColumnElement[bool]) -> CTE:
    """Each `value` of an indexed column, for each `pipeline_id` that `where` selects, and then a null for each.

    It hops from value to value, where DISTINCT would read every row.
    """

    def first(pipeline_id: Any, *beyond: ColumnElement[bool]) -> Any:
        own = select(column).where(column.table.c.pipeline_id == pipeline_id, *beyond)
        return own.order_by(column).limit(1).scalar_subquery().label("value")

    hops = (
        select(pipelines.c.id.label("pipeline_id"), first(pipelines.c.id)).where(*where).cte(recursive=True)
    )
    following = select(hops.c.pipeline_id, first(hops.c.pipeline_id, column > hops.c.value))
    return hops.union_all(following.where(hops.c.value.is_not(None)))


def latest_of_each_dag(
    column: Column[Any], which: ColumnElement[bool], *where: ColumnElement[bool]
) -> Select[Any, Any, Any]:
    """For the pipelines that `which` selects: the id, a DAG's id, and `column` of that DAG's latest such run."""
    dags = distinct_values(runs.c.dag_id, which).c
    latest = latest_runs_of(dags.pipeline_id, column, dag_id=dags.value).where(*where).limit(1)
    return select(dags.pipeline_id, dags.value, latest.scalar_subquery()).where(dags.value.is_not(None))
