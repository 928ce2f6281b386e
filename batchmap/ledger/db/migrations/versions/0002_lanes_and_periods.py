"""Sources, periods, routes and lanes as rows of their own, results and outputs, and short names for runners."""

import json
import re
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TIME = sa.DateTime(timezone=True)
JSON = sa.JSON(none_as_null=True)
RUNNER_KINDS = {
    "batchmap.runners.cloud_run:CloudRun": "cloud_run",
    "batchmap.runners.cloud_batch:CloudBatch": "cloud_batch",
    "batchmap.runners.emr:EMR": "emr",
    "batchmap.runners.local:Local": "local",
}
MOVED_TO_SOURCES = [
    "listing_hints",
    "first_listed_at",
    "first_listing_size",
    "start_from",
    "cutoff",
    "cutoff_closed_at",
    "first_launch_at",
]


def upgrade() -> None:
    _create_tables()
    _add_columns()
    tables = sa.MetaData()
    tables.reflect(op.get_bind(), only=lambda name, _: name.startswith("batchmap_"))
    named = {name.removeprefix("batchmap_"): table for name, table in tables.tables.items()}
    _shorten_runner_kinds()
    _code_reasons()
    for pipeline in op.get_bind().execute(sa.select(named["pipelines"])).all():
        _move_routes(named, pipeline)
        if pipeline.source is not None:
            _move_source(named, pipeline)
    op.execute(
        "UPDATE batchmap_items SET failures = attempts + (CASE WHEN failures > 0 THEN 1 ELSE 0 END), rewrites = NULL "
        "WHERE attempts > 0 OR failures > 0 OR rewrites IS NOT NULL"
    )
    for column in (*MOVED_TO_SOURCES, "streak", "broken_since", "outages"):
        op.drop_column("batchmap_pipelines", column)
    op.drop_column("batchmap_runs", "period")
    op.drop_column("batchmap_runs", "revisited_at")
    op.drop_column("batchmap_batches", "is_retry")
    order = ["pipeline_id", "priority", "lane_id", "retry_at", "share", "queued_at", "modified_at", "id"]
    _partial_index("batchmap_items_lanes", order, "state = 'pending'")
    _partial_index("batchmap_items_reasons", ["pipeline_id", "reason", "state"], "reason IS NOT NULL")
    _add_failure_groups()
    _add_results()
    _add_todos()
    _add_companions()
    _add_looks()


def _create_tables() -> None:
    def pipeline_id(**options: Any) -> sa.Column[int]:
        return sa.Column(
            "pipeline_id", sa.Integer(), sa.ForeignKey("batchmap_pipelines.id"), nullable=False, **options
        )

    op.create_table(
        "batchmap_sources",
        sa.Column("id", sa.Integer(), primary_key=True),
        pipeline_id(),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("spec", JSON, nullable=False),
        sa.Column("listing_hints", JSON),
        sa.Column("first_listed_at", TIME),
        sa.Column("first_listing_size", sa.BigInteger()),
        sa.Column("guarded", sa.Boolean(), nullable=False),
        sa.Column("start_from", sa.Text()),
        sa.Column("cutoff", TIME),
        sa.Column("cutoff_closed_at", TIME),
        sa.Column("first_launch_at", TIME),
    )
    op.create_index("batchmap_sources_by_key", "batchmap_sources", ["pipeline_id", "key"], unique=True)
    op.create_table(
        "batchmap_periods",
        sa.Column("id", ID, primary_key=True),
        pipeline_id(),
        sa.Column("source_id", sa.Integer(), sa.ForeignKey("batchmap_sources.id"), nullable=False),
        sa.Column("pattern", sa.Text(), nullable=False),
        sa.Column("prefix", sa.Text(), nullable=False),
        sa.Column("date", TIME, nullable=False),
        sa.Column("interval_start", TIME),
        sa.Column("interval_end", TIME),
        sa.Column("on_schedule", sa.Boolean(), nullable=False),
        sa.Column("was_listed", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("changed_at", TIME),
        sa.Column("next_look_at", TIME),
        sa.Column("error", sa.Text()),
    )
    op.create_index("batchmap_periods_by_pattern", "batchmap_periods", ["source_id", "pattern"], unique=True)
    op.create_index("batchmap_periods_by_date", "batchmap_periods", ["pipeline_id", "date"])
    op.create_table(
        "batchmap_routes",
        pipeline_id(primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("writes_receipts", sa.Boolean()),
        sa.Column("job", sa.Text()),
        sa.Column("streak", JSON),
        sa.Column("broken_since", TIME),
        sa.Column("stall", sa.Text()),
    )
    op.create_table(
        "batchmap_staging",
        sa.Column("token", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.Column("written_at", TIME, nullable=False),
    )
    op.create_table(
        "batchmap_lanes",
        sa.Column("id", sa.Integer(), primary_key=True),
        pipeline_id(),
        sa.Column("layout", sa.Text(), nullable=False),
        sa.Column("route", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("interval_start", TIME),
        sa.Column("turns", JSON),
    )
    op.create_index(
        "batchmap_lanes_by_layout", "batchmap_lanes", ["pipeline_id", "layout", "scope", "interval_start"]
    )


def _add_columns() -> None:
    def counter(name: str) -> sa.Column[int]:
        return sa.Column(name, sa.Integer(), nullable=False, server_default="0")

    added: dict[str, list[sa.Column[Any]]] = {
        "pipelines": [
            sa.Column("layout", sa.Text()),
            *(sa.Column(n, JSON) for n in ("unlisted", "served", "variables")),
        ],
        "runs": [sa.Column("source_id", sa.Integer())],
        "batches": [sa.Column("source_id", sa.Integer()), sa.Column("blamed", JSON), counter("dropped")],
        "executions": [
            sa.Column("job", sa.Text()),
            sa.Column("problem", sa.Text()),
            sa.Column("problem_at", TIME),
        ],
        "items": [counter("lane_id"), sa.Column("reason", sa.Text())],
    }
    added["pipelines"] += [sa.Column("max_wait_seconds", sa.Float())]
    added["items"] += [
        counter("priority"),
        sa.Column("share", sa.BigInteger(), nullable=False, server_default="0"),
    ]
    for table, columns in added.items():
        for column in columns:
            op.add_column(f"batchmap_{table}", column)
    # Renamed, because dropping a column would make SQLite write every item anew.
    op.execute("ALTER TABLE batchmap_items RENAME COLUMN pardons TO failures")
    op.execute("ALTER TABLE batchmap_items RENAME COLUMN pardoned_in TO rewrites")


def _add_failure_groups() -> None:
    op.add_column("batchmap_items", sa.Column("failure_group", sa.Text()))
    op.add_column("batchmap_items", sa.Column("found_at", TIME))
    op.add_column("batchmap_items", sa.Column("imported", sa.Boolean()))
    order = ["pipeline_id", "failure_group", "state", "updated_at"]
    _partial_index("batchmap_items_failures", order, "failure_group IS NOT NULL")


def _add_results() -> None:
    for table in ("batchmap_items", "batchmap_events"):
        op.add_column(table, sa.Column("result", sa.Text()))
        op.add_column(table, sa.Column("output", sa.Text()))
    op.add_column("batchmap_runs", sa.Column("collected_at", TIME))
    op.add_column("batchmap_executions", sa.Column("credited_to", sa.BigInteger()))
    _partial_index("batchmap_items_outputs", ["pipeline_id", "output"], "output IS NOT NULL")
    _partial_index(
        "batchmap_executions_credited", ["credited_to"], "credited_to IS NOT NULL", "batchmap_executions"
    )
    # PostgreSQL replaces a view in place, which keeps its grants and the views that users have built on it.
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW batchmap_files")
    op.execute(
        f"""
        CREATE {"" if op.get_bind().dialect.name == "sqlite" else "OR REPLACE"} VIEW batchmap_files AS
        SELECT p.name AS pipeline, i.key, i.scope, i.state, i.version, i.size, i.attempts, i.error,
               i.modified_at, i.queued_at, i.updated_at, i.retry_at, r.dag_id, r.name AS run_id, i.result, i.output,
               i.failure_group
        FROM batchmap_items i
        JOIN batchmap_pipelines p ON p.id = i.pipeline_id
        LEFT JOIN batchmap_batches b ON b.id = i.batch_id
        LEFT JOIN batchmap_runs r ON r.id = b.run_id
        """
    )


def _add_companions() -> None:
    key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.add_column("batchmap_items", sa.Column("awaits", key))
    _partial_index("batchmap_items_awaited", ["pipeline_id", "awaits"], "awaits IS NOT NULL")
    _partial_index("batchmap_items_awaiting", ["pipeline_id", "key"], "awaits IS NOT NULL")
    op.create_table(
        "batchmap_companions",
        sa.Column("id", ID, primary_key=True),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("key", key, nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("listing", sa.Integer(), nullable=False),
        sa.Column("spent_by", sa.Text()),
    )
    op.create_index("batchmap_companions_by_key", "batchmap_companions", ["pipeline_id", "key"], unique=True)


def _add_looks() -> None:
    for name, kind in (("pulled_at", TIME), ("relisted_at", TIME), ("events_trouble", JSON)):
        op.add_column("batchmap_pipelines", sa.Column(name, kind))
    op.create_table(
        "batchmap_looks",
        sa.Column("pipeline_id", sa.Integer(), primary_key=True),
        sa.Column("key", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), primary_key=True),
        sa.Column("due_at", TIME, nullable=False),
        sa.Column("listing", sa.Integer(), nullable=False),
    )


def _add_todos() -> None:
    op.add_column("batchmap_pipelines", sa.Column("tidy_scan", sa.Text()))
    op.add_column("batchmap_items", sa.Column("tidied_at", TIME))
    op.add_column("batchmap_items", sa.Column("moved_to", sa.Text()))
    op.create_table(
        "batchmap_todos",
        sa.Column("id", ID, primary_key=True),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("item_id", sa.BigInteger(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("done_at", TIME, nullable=False),
        sa.Column("tried_at", TIME),
        sa.Column("target", sa.Text()),
        sa.Column("run_id", sa.BigInteger()),
        sa.Column("error", sa.Text()),
        sa.Column("needs_person", sa.Boolean()),
        sqlite_autoincrement=True,
    )
    op.create_index("batchmap_todos_by_item", "batchmap_todos", ["item_id"])
    op.create_index("batchmap_todos_queue", "batchmap_todos", ["pipeline_id", "tried_at", "done_at"])
    # Files that a job was given in vain, and that a person then imported as done.
    op.execute(
        """
        UPDATE batchmap_items SET reason = 'unprocessed'
        WHERE state = 'done' AND claimed_version IS NOT NULL AND id IN (
            SELECT item_id FROM batchmap_events e WHERE kind = 'imported' AND NOT EXISTS (
                SELECT 1 FROM batchmap_events d WHERE d.item_id = e.item_id AND d.kind = 'done' AND d.id > e.id
            )
        )
        """
    )


def _partial_index(name: str, columns: list[str], where: str, table: str = "batchmap_items") -> None:
    op.create_index(name, table, columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))


def _shorten_runner_kinds() -> None:
    as_stored = "{}" if op.get_bind().dialect.name == "sqlite" else "CAST({} AS json)"
    replaced = as_stored.format("replace(CAST(runner AS text), :path, :kind)")
    update = sa.text(
        f"UPDATE batchmap_executions SET runner = {replaced} WHERE CAST(runner AS text) LIKE :like"
    )
    for path, kind in RUNNER_KINDS.items():
        receipts = f', "receipts": {json.dumps(kind == "local" or None)}'
        op.execute(
            update.bindparams(path=json.dumps(path), kind=json.dumps(kind) + receipts, like=f"%{path}%")
        )


def _code_reasons() -> None:
    op.execute(
        "UPDATE batchmap_items SET reason = 'cutoff' WHERE state = 'skipped' AND error = 'Older than start_from.'"
    )


def _move_routes(tables: dict[str, sa.Table], pipeline: Any) -> None:
    """Only a receipt times a file, or says that it failed, so the events show which jobs write them."""
    events, executions, batches, items = (
        tables[name] for name in ("events", "executions", "batches", "items")
    )
    by_receipt = sa.or_(events.c.seconds.is_not(None), events.c.kind.in_(["failed", "blocked"]))
    latest = sa.select(sa.func.max(batches.c.id)).where(
        batches.c.pipeline_id == pipeline.id, batches.c.done > 0
    )
    writers = (
        sa.select(batches.c.route)
        .select_from(events.join(executions, executions.c.token == events.c.token).join(batches))
        .where(
            events.c.pipeline_id == pipeline.id,
            by_receipt,
            batches.c.id.in_(latest.group_by(batches.c.route).correlate(None)),
        )
    )
    found = op.get_bind().execute(writers.distinct()).scalars()
    rows: dict[str, dict[str, Any]] = {
        "" if ":" in route else route: {"writes_receipts": True} for route in found
    }
    for route, streak in (pipeline.streak or {}).items():
        outage = {"broken_since": pipeline.broken_since if streak["broken"] else None}
        rows[route] = rows.get(route, {}) | outage | {"streak": [item for item, _ in streak["failures"]]}
    for route, values in rows.items():
        op.get_bind().execute(
            tables["routes"].insert(), {"pipeline_id": pipeline.id, "name": route, **values}
        )
    if pipeline.broken_since:
        pardoned = (items.c.pipeline_id == pipeline.id, items.c.rewrites == pipeline.outages)
        op.execute(
            items.update().where(*pardoned, items.c.state.in_(["pending", "running"])).values(reason="outage")
        )
    if (pipeline.limits or {}).get("max_jobs_limit") == 0:
        pipelines = tables["pipelines"]
        held = (
            pipelines.update().where(pipelines.c.id == pipeline.id).values(variables={"MAX_JOBS_LIMIT": "0"})
        )
        op.get_bind().execute(held)


def _move_source(tables: dict[str, sa.Table], pipeline: Any) -> None:
    """It becomes an earlier source, whose files the next listing treats as familiar."""
    conn, runs, spec = op.get_bind(), tables["runs"], dict(pipeline.source)
    if pattern := spec.get("pattern"):
        fixed, *templated = re.split(r"(?<!\\)\{[{%]", pattern)
        # What a template became is not stored, so it stands for everything in its folder.
        spec |= (
            {"shape": fixed[: fixed.rfind("/") + 1] + "**", "exclude": []}
            if templated
            else {"shape": pattern}
        )
    values = {name: value for name in MOVED_TO_SOURCES if (value := getattr(pipeline, name)) is not None}
    values |= {
        "pipeline_id": pipeline.id,
        "key": revision,
        "spec": spec,
        "guarded": pipeline.start_from is None,
    }
    source_id = conn.execute(tables["sources"].insert(), values).inserted_primary_key[0]  # type: ignore[index]
    batches, pipelines = tables["batches"], tables["pipelines"]
    conn.execute(pipelines.update().where(pipelines.c.id == pipeline.id).values(source=spec))
    is_open = (batches.c.pipeline_id == pipeline.id, batches.c.state.in_(["claimed", "launched"]))
    conn.execute(batches.update().where(*is_open).values(source_id=source_id))
    dated = (
        sa.select(runs)
        .where(runs.c.pipeline_id == pipeline.id, runs.c.period.is_not(None))
        .order_by(runs.c.id)
    )
    periods = {
        run.period: {
            "pipeline_id": pipeline.id,
            "source_id": source_id,
            "pattern": run.period,
            "prefix": "",
            "date": run.interval_start or run.started_at,
            "interval_start": run.interval_start,
            "interval_end": run.interval_end,
            "on_schedule": run.name.startswith("scheduled__"),
        }
        for run in conn.execute(dated)
    }
    if periods:
        conn.execute(tables["periods"].insert(), list(periods.values()))
