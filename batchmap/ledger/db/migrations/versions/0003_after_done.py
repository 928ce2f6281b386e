"""What is needed after a file is done: the wait before a deletion, the hand-off, results and releases."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

from batchmap.sources.companions import ready_when_of
from batchmap.text.error_kinds import group_of

revision = "0003"
down_revision = "0002"

TIME = sa.DateTime(timezone=True)
COLUMNS: dict[str, dict[str, Any]] = {
    "sources": {"used_at": TIME, "deleting_since": TIME, "position": sa.JSON(none_as_null=True)},
    "runs": {
        "hand_off": sa.Text(),
        "consumers": sa.JSON(none_as_null=True),
        "moved": sa.Integer(),
        "deleted": sa.Integer(),
    },
    "batches": {"skipped": sa.Integer(), "put_off": sa.Integer(), "priority": sa.Integer()},
    "items": {
        "doubt": sa.Text(),
        "earlier_uploads": sa.Integer(),
        "served": sa.Text(),
        "result_number": sa.BigInteger(),
        "result_priority": sa.Integer(),
        "release": sa.Text(),
        "before_requeue": sa.Text(),
        "put_off_at": TIME,
    },
    "pipelines": {
        "no_match": sa.Text(),
        "next_run_at": TIME,
        "results_made": sa.Integer(),
        "pruned_listings": sa.Integer(),
    },
    "executions": {"release": sa.Text(), "finished_at": TIME, "task_try": sa.Integer()},
    "events": {"release": sa.Text()},
    "companions": {"modified_at": TIME},
    "todos": {"since": TIME, "held_by": sa.Text(), "held_for": sa.Text()},
}
# These start at 0, and are never null.
COUNTERS = ("moved", "deleted", "skipped", "put_off", "priority", "results_made", "pruned_listings")
# The table, the rest of the name, the columns, and which rows a partial index holds.
INDEXES = [
    ("todos", "queue", ["pipeline_id", "tried_at", "since"], None),
    ("runs", "by_pipeline", ["pipeline_id", "id"], None),
    ("runs", "by_dag", ["pipeline_id", "dag_id", "id"], None),
    ("runs", "by_claim", ["pipeline_id", "claimed_at"], None),
    ("runs", "handing_off", ["pipeline_id"], "hand_off IS NOT NULL"),
    ("periods", "due", ["source_id", "next_look_at"], None),
    ("periods", "failing", ["source_id"], "error IS NOT NULL"),
    ("periods", "by_prefix", ["pipeline_id", "prefix"], None),
    ("periods", "latest", ["source_id", "on_schedule", "date"], None),
    ("items", "doubts", ["pipeline_id", "doubt"], "doubt IS NOT NULL"),
    ("items", "archived", ["pipeline_id", "moved_to"], "moved_to IS NOT NULL"),
    ("items", "results", ["pipeline_id", "result_number", "id"], "result_number IS NOT NULL"),
    ("items", "releases", ["pipeline_id", "release", "state"], '"release" IS NOT NULL'),
]


def upgrade() -> None:
    for table, added in COLUMNS.items():
        for name, kind in added.items():
            counter: dict[str, Any] = {"nullable": False, "server_default": "0"} if name in COUNTERS else {}
            op.add_column(f"batchmap_{table}", sa.Column(name, kind, **counter))
    op.execute("UPDATE batchmap_todos SET since = done_at")
    op.drop_index("batchmap_todos_queue")
    op.execute(
        "UPDATE batchmap_pipelines SET pruned_listings = listings - "
        "(SELECT count(*) FROM batchmap_runs WHERE pipeline_id = batchmap_pipelines.id)"
    )
    op.execute(
        "UPDATE batchmap_sources SET used_at = "
        "(SELECT max(started_at) FROM batchmap_runs WHERE source_id = batchmap_sources.id)"
    )
    # The result of a file that has been overwritten since is not passed on.
    op.execute(
        "UPDATE batchmap_items SET result_number = 0, result_priority = 0 "
        "WHERE (result IS NOT NULL OR output IS NOT NULL "
        "OR (state = 'done' AND claimed_version IS NOT NULL AND reason IS NULL)) "
        "AND (state = 'done' OR version = claimed_version AND coalesce((SELECT kind FROM batchmap_events "
        "WHERE item_id = batchmap_items.id AND kind IN ('done', 'overwritten') ORDER BY id DESC LIMIT 1), '') "
        "!= 'overwritten')"
    )
    # By this an import knows that a file was once done.
    op.execute(
        "UPDATE batchmap_items SET result_priority = 0 WHERE result_priority IS NULL AND (state = 'done' OR imported "
        "OR result IS NOT NULL OR output IS NOT NULL OR EXISTS ("
        "SELECT 1 FROM batchmap_events WHERE item_id = batchmap_items.id AND kind || '' IN ('done', 'imported')))"
    )
    # Files that were done on a bare exit code. The next claim lifts the doubt where the runner has receipts=False.
    op.execute(
        "UPDATE batchmap_items SET doubt = 'unproven' WHERE state = 'done' AND tidied_at IS NULL AND EXISTS ("
        "SELECT 1 FROM batchmap_routes r WHERE r.pipeline_id = batchmap_items.pipeline_id AND NOT r.writes_receipts "
        "AND r.name = coalesce((SELECT route FROM batchmap_lanes WHERE id = batchmap_items.lane_id), r.name))"
    )
    # Keep the outputs of deleted files whose names are already back, and have not been done since.
    op.execute(
        "UPDATE batchmap_items SET earlier_uploads = 1 WHERE output IS NOT NULL AND state != 'done' AND ("
        "SELECT kind FROM batchmap_events WHERE item_id = batchmap_items.id AND kind IN ('done', 'deleted') "
        "ORDER BY id DESC LIMIT 1) = 'deleted'"
    )
    _sign_failures()
    pipelines = sa.table("batchmap_pipelines", sa.column("id"), sa.column("source", sa.JSON))
    for id_, source in op.get_bind().execute(sa.select(pipelines)).all():
        if templates := (source or {}).get("ready_when"):
            _note_served_companions(id_, tuple(templates))
    op.drop_column("batchmap_companions", "spent_by")
    if not (is_sqlite := op.get_bind().dialect.name == "sqlite"):
        op.alter_column("batchmap_periods", "prefix", type_=sa.Text(collation="C"))
    for table, name, columns, where in INDEXES:
        rows = None if where is None else sa.text(where)
        op.create_index(
            f"batchmap_{table}_{name}", f"batchmap_{table}", columns, postgresql_where=rows, sqlite_where=rows
        )
    # PostgreSQL replaces a view in place, which keeps its grants and the views that users have built on it.
    if is_sqlite:
        op.execute("DROP VIEW batchmap_files")
    op.execute(
        f"""
        CREATE {"" if is_sqlite else "OR REPLACE"} VIEW batchmap_files AS
        SELECT p.name AS pipeline, i.key, i.scope, i.state, i.version, i.size, i.attempts, i.error,
               i.modified_at, i.queued_at, i.updated_at, i.retry_at, r.dag_id, r.name AS run_id, i.result, i.output,
               i.failure_group, i."release"
        FROM batchmap_items i
        JOIN batchmap_pipelines p ON p.id = i.pipeline_id
        LEFT JOIN batchmap_batches b ON b.id = i.batch_id
        LEFT JOIN batchmap_runs r ON r.id = b.run_id
        """
    )


def _sign_failures() -> None:
    """Older formats stored no signature for a failure, or a coarser one."""
    page = sa.text(
        "SELECT id, key, error FROM batchmap_items WHERE id > :after "
        "AND (state = 'failed' OR (retry_at IS NOT NULL AND state IN ('pending', 'running'))) ORDER BY id LIMIT 10000"
    )
    update = sa.text("UPDATE batchmap_items SET failure_group = :kind WHERE id IN :ids").bindparams(
        sa.bindparam("ids", expanding=True)
    )
    conn, after = op.get_bind(), 0
    while rows := conn.execute(page, {"after": after}).all():
        groups: dict[str, list[int]] = {}
        for row in rows:
            groups.setdefault(group_of(row.error, row.key), []).append(row.id)
        for kind, ids in groups.items():
            conn.execute(update, {"kind": kind, "ids": ids})
        after = rows[-1].id


def _note_served_companions(pipeline_id: int, templates: tuple[str, ...]) -> None:
    """Which version a job was given was not kept, so it is taken to be the one that is there."""
    conn, ready_when, after = op.get_bind(), ready_when_of(templates), ""
    launched = sa.text(
        "SELECT id, key, claimed_version, tidied_at, (SELECT kind FROM batchmap_events WHERE item_id = i.id "
        "AND kind IN ('done', 'moved', 'deleted', 'missed') ORDER BY id DESC LIMIT 1) AS last FROM batchmap_items i "
        "WHERE pipeline_id = :id AND scope = '' AND key > :after AND claimed_version IS NOT NULL "
        "ORDER BY key LIMIT 1000"
    )
    companions = sa.text(
        "SELECT key, version, spent_by FROM batchmap_companions WHERE pipeline_id = :id AND key IN :keys"
    ).bindparams(sa.bindparam("keys", expanding=True))
    while rows := conn.execute(launched, {"id": pipeline_id, "after": after}).all():
        keys = [key for row in rows for key in ready_when.own_companions_of(row.key)]
        there = {each.key: each for each in conn.execute(companions, {"id": pipeline_id, "keys": keys})}
        notes = [
            {"id": row.id, "served": json.dumps({each.key: _served(each, row) for each in its})}
            for row in rows
            if (its := [there[key] for key in ready_when.own_companions_of(row.key) if key in there])
        ]
        if notes:
            conn.execute(sa.text("UPDATE batchmap_items SET served = :served WHERE id = :id"), notes)
        after = rows[-1].key


def _served(companion: Any, item: Any) -> list[str | None]:
    # The older format marked a companion before its file went, also where the file then stayed.
    has_gone = item.tidied_at or item.last not in ("done", "missed")
    is_spent = has_gone and item.key in json.loads(companion.spent_by or "[]")
    return [companion.version, None if is_spent else item.claimed_version]
