"""The first tables."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TIME = sa.DateTime(timezone=True)
# The table, the rest of the name, the columns, and which rows a partial index holds.
INDEXES = [
    ("events", "by_item", ["item_id"], None),
    ("events", "by_time", ["pipeline_id", "kind", "at"], None),
    ("items", "by_key", ["pipeline_id", "scope", "key"], None),
    ("items", "queue", ["pipeline_id", "state", "queued_at", "modified_at", "id", "size"], None),
    ("items", "retries", ["pipeline_id", "retry_at", "id"], "retry_at IS NOT NULL"),
    ("items", "scoped", ["pipeline_id", "key"], "scope > ''"),
    ("runs", "by_name", ["pipeline_id", "name", "dag_id"], None),
    ("batches", "by_pipeline", ["pipeline_id", "id"], None),
    ("batches", "by_run", ["run_id"], None),
    ("batches", "unlaunched", ["pipeline_id"], "state = 'claimed'"),
    ("executions", "by_batch", ["batch_id", "number"], None),
    ("executions", "by_time", ["sent_at"], None),
    ("executions", "one_live", ["batch_id"], "ended_at IS NULL"),
    ("executions", "open", ["pipeline_id"], "cleared_at IS NULL"),
]
UNIQUE = ("by_key", "by_name", "by_batch", "one_live")


def upgrade() -> None:
    op.create_table(
        "batchmap_events",
        sa.Column("id", ID, nullable=False),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("item_id", sa.BigInteger(), nullable=False),
        sa.Column("at", TIME, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("token", sa.Text()),
        sa.Column("seconds", sa.Float()),
        sa.Column("detail", sa.Text()),
        sa.Column("actor", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "batchmap_identity", sa.Column("id", sa.Text(), nullable=False), sa.PrimaryKeyConstraint("id")
    )
    op.create_table(
        "batchmap_items",
        sa.Column("id", ID, nullable=False),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("scope", KEY, nullable=False),
        sa.Column("key", KEY, nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("listing", sa.Integer(), nullable=False),
        sa.Column("claimed_version", sa.Text()),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("modified_at", TIME, nullable=False),
        sa.Column("queued_at", TIME, nullable=False),
        sa.Column("updated_at", TIME, nullable=False),
        sa.Column("interval_start", TIME),
        sa.Column("interval_end", TIME),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("batch_id", sa.BigInteger()),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("retry_at", TIME),
        sa.Column("max_batch", sa.Integer()),
        sa.Column("pardons", sa.Integer(), server_default="0", nullable=False),
        sa.Column("pardoned_in", sa.Integer()),
        sa.Column("error", sa.Text()),
        sa.CheckConstraint(
            "state IN ('pending', 'running', 'done', 'failed', 'skipped', 'gone')", name="batchmap_item_state"
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "batchmap_pipelines",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("paused_at", TIME),
        sa.Column("pause_note", sa.Text()),
        sa.Column("source", sa.JSON()),
        sa.Column("limits", sa.JSON()),
        sa.Column("listings", sa.Integer(), server_default="0", nullable=False),
        sa.Column("listed_at", TIME),
        sa.Column("listing_hints", sa.JSON()),
        sa.Column("first_listed_at", TIME),
        sa.Column("first_listing_size", sa.BigInteger()),
        sa.Column("start_from", sa.Text()),
        sa.Column("cutoff", TIME),
        sa.Column("cutoff_closed_at", TIME),
        sa.Column("first_launch_at", TIME),
        sa.Column("streak", sa.JSON()),
        sa.Column("broken_since", TIME),
        sa.Column("outages", sa.Integer(), server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
    )
    op.create_table(
        "batchmap_requests",
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("at", TIME, nullable=False),
        sa.Column("result", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["pipeline_id"], ["batchmap_pipelines.id"]),
        sa.PrimaryKeyConstraint("pipeline_id", "id"),
    )
    op.create_table(
        "batchmap_runs",
        sa.Column("id", ID, nullable=False),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("process", sa.Text()),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("interval_start", TIME),
        sa.Column("interval_end", TIME),
        sa.Column("discovered_at", TIME),
        sa.Column("claimed_at", TIME),
        sa.Column("period", sa.Text()),
        sa.Column("revisited_at", TIME),
        sa.Column("reprocess", sa.Text()),
        sa.Column("superseded_batch", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("new_items", sa.Integer(), server_default="0", nullable=False),
        sa.Column("discovery_note", sa.Text()),
        sa.Column("claim_note", sa.Text()),
        sa.ForeignKeyConstraint(["pipeline_id"], ["batchmap_pipelines.id"]),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "batchmap_batches",
        sa.Column("id", ID, nullable=False),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("run_id", ID, nullable=False),
        sa.Column("route", sa.Text(), server_default="", nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("is_retry", sa.Boolean(), nullable=False),
        sa.Column("claimed_at", TIME, nullable=False),
        sa.Column("lease_until", TIME, nullable=False),
        sa.Column("task_id", sa.Text()),
        sa.Column("map_index", sa.Integer()),
        sa.Column("members", sa.JSON(), nullable=False),
        sa.Column("unfinished", sa.JSON(), nullable=False),
        sa.Column("done", sa.Integer(), server_default="0", nullable=False),
        sa.CheckConstraint(
            "state IN ('claimed', 'launched', 'released', 'cancelled')", name="batchmap_batch_state"
        ),
        sa.ForeignKeyConstraint(["pipeline_id"], ["batchmap_pipelines.id"]),
        sa.ForeignKeyConstraint(["run_id"], ["batchmap_runs.id"]),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "batchmap_executions",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("pipeline_id", sa.Integer(), nullable=False),
        sa.Column("batch_id", ID, nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("members", sa.JSON(), nullable=False),
        sa.Column("runner", sa.JSON(), nullable=False),
        sa.Column("max_attempts", sa.Integer(), nullable=False),
        sa.Column("retry_seconds", sa.Float(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("sent_at", TIME),
        sa.Column("quota_scope", sa.Text()),
        sa.Column("throttles", sa.Integer(), server_default="0", nullable=False),
        sa.Column("handle", sa.Text()),
        sa.Column("url", sa.Text()),
        sa.Column("log_url", sa.Text()),
        sa.Column("deadline", TIME),
        sa.Column("checked_at", TIME),
        sa.Column("missing_since", TIME),
        sa.Column("cancel_reason", sa.Text()),
        sa.Column("ended_at", TIME),
        sa.Column("outcome", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("cleared_at", TIME),
        sa.ForeignKeyConstraint(["batch_id"], ["batchmap_batches.id"]),
        sa.ForeignKeyConstraint(["pipeline_id"], ["batchmap_pipelines.id"]),
        sa.PrimaryKeyConstraint("token"),
    )
    for table, name, columns, where in INDEXES:
        rows = None if where is None else sa.text(where)
        op.create_index(
            f"batchmap_{table}_{name}",
            f"batchmap_{table}",
            columns,
            unique=name in UNIQUE,
            postgresql_where=rows,
            sqlite_where=rows,
        )
    op.bulk_insert(sa.table("batchmap_identity", sa.column("id")), [{"id": secrets.token_hex(4)}])
    op.execute(
        """
        CREATE VIEW batchmap_files AS
        SELECT p.name AS pipeline, i.key, i.scope, i.state, i.version, i.size, i.attempts, i.error,
               i.modified_at, i.queued_at, i.updated_at, i.retry_at, r.dag_id, r.name AS run_id
        FROM batchmap_items i
        JOIN batchmap_pipelines p ON p.id = i.pipeline_id
        LEFT JOIN batchmap_batches b ON b.id = i.batch_id
        LEFT JOIN batchmap_runs r ON r.id = b.run_id
        """
    )
