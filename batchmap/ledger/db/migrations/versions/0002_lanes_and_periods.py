"""Sources, periods, routes and lanes as rows of their own, results and outputs, and short names for runners."""

import json
import re
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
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
COLUMNS: dict[str, dict[str, Any]] = {
    "pipelines": {
        "layout": sa.Text(),
        "unlisted": JSON,
        "served": JSON,
        "variables": JSON,
        "max_wait_seconds": sa.Float(),
        "tidy_scan": sa.Text(),
        "pulled_at": TIME,
        "relisted_at": TIME,
        "events_trouble": JSON,
    },
    "runs": {"source_id": sa.Integer(), "collected_at": TIME},
    "batches": {"source_id": sa.Integer(), "blamed": JSON, "dropped": sa.Integer()},
    "executions": {
        "job": sa.Text(),
        "problem": sa.Text(),
        "problem_at": TIME,
        "credited_to": sa.BigInteger(),
    },
    "items": {
        "lane_id": sa.Integer(),
        "reason": sa.Text(),
        "priority": sa.Integer(),
        "share": sa.BigInteger(),
        "failure_group": sa.Text(),
        "found_at": TIME,
        "imported": sa.Boolean(),
        "result": sa.Text(),
        "output": sa.Text(),
        "tidied_at": TIME,
        "moved_to": sa.Text(),
        "awaits": KEY,
    },
    "events": {"result": sa.Text(), "output": sa.Text()},
}
# These start at 0, and are never null.
COUNTERS = ("dropped", "lane_id", "priority", "share")
DROPPED = {
    "pipelines": [*MOVED_TO_SOURCES, "streak", "broken_since", "outages"],
    "runs": ["period", "revisited_at"],
    "batches": ["is_retry"],
}
# The table, the rest of the name, the columns, and which rows a partial index holds.
INDEXES = [
    ("sources", "by_key", ["pipeline_id", "key"], None),
    ("periods", "by_pattern", ["source_id", "pattern"], None),
    ("periods", "by_date", ["pipeline_id", "date"], None),
    ("lanes", "by_layout", ["pipeline_id", "layout", "scope", "interval_start"], None),
    (
        "items",
        "lanes",
        ["pipeline_id", "priority", "lane_id", "retry_at", "share", "queued_at", "modified_at", "id"],
        "state = 'pending'",
    ),
    ("items", "reasons", ["pipeline_id", "reason", "state"], "reason IS NOT NULL"),
    (
        "items",
        "failures",
        ["pipeline_id", "failure_group", "state", "updated_at"],
        "failure_group IS NOT NULL",
    ),
    ("items", "outputs", ["pipeline_id", "output"], "output IS NOT NULL"),
    ("items", "awaited", ["pipeline_id", "awaits"], "awaits IS NOT NULL"),
    ("items", "awaiting", ["pipeline_id", "key"], "awaits IS NOT NULL"),
    ("executions", "credited", ["credited_to"], "credited_to IS NOT NULL"),
    ("todos", "by_item", ["item_id"], None),
    ("todos", "queue", ["pipeline_id", "tried_at", "done_at"], None),
    ("companions", "by_key", ["pipeline_id", "key"], None),
]


def upgrade() -> None:
    _create_tables()
    _add_columns()
    tables = sa.MetaData()
    tables.reflect(op.get_bind(), only=lambda name, _: name.startswith("batchmap_"))
    named = {name.removeprefix("batchmap_"): table for name, table in tables.tables.items()}
    _shorten_runner_kinds()
    op.execute(
        "UPDATE batchmap_items SET reason = 'cutoff' WHERE state = 'skipped' AND error = 'Older than start_from.'"
    )
    for pipeline in op.get_bind().execute(sa.select(named["pipelines"])).all():
        _move_routes(named, pipeline)
        if pipeline.source is not None:
            _move_source(named, pipeline)
    op.execute(
        "UPDATE batchmap_items SET failures = attempts + (CASE WHEN failures > 0 THEN 1 ELSE 0 END), rewrites = NULL "
        "WHERE attempts > 0 OR failures > 0 OR rewrites IS NOT NULL"
    )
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
    for table, names in DROPPED.items():
        for name in names:
            op.drop_column(f"batchmap_{table}", name)
    for table, name, columns, where in INDEXES:
        rows = None if where is None else sa.text(where)
        op.create_index(
            f"batchmap_{table}_{name}",
            f"batchmap_{table}",
            columns,
            unique=name in ("by_key", "by_pattern"),
            postgresql_where=rows,
            sqlite_where=rows,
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
    op.create_table(
        "batchmap_companions",
        sa.Column("id", ID, primary_key=True),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("key", KEY, nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("listing", sa.Integer(), nullable=False),
        sa.Column("spent_by", sa.Text()),
    )
    op.create_table(
        "batchmap_looks",
        sa.Column("pipeline_id", sa.Integer(), primary_key=True),
        sa.Column("key", KEY, primary_key=True),
        sa.Column("due_at", TIME, nullable=False),
        sa.Column("listing", sa.Integer(), nullable=False),
    )


def _add_columns() -> None:
    for table, columns in COLUMNS.items():
        for name, kind in columns.items():
            counter: dict[str, Any] = {"nullable": False, "server_default": "0"} if name in COUNTERS else {}
            op.add_column(f"batchmap_{table}", sa.Column(name, kind, **counter))
    # Renamed, because dropping a column would make SQLite write every item anew.
    op.execute("ALTER TABLE batchmap_items RENAME COLUMN pardons TO failures")
    op.execute("ALTER TABLE batchmap_items RENAME COLUMN pardoned_in TO rewrites")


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
        own = tables["pipelines"].update().filter_by(id=pipeline.id)
        op.get_bind().execute(own.values(variables={"MAX_JOBS_LIMIT": "0"}))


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
