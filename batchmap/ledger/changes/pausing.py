"""Pausing a pipeline, so that its runs claim nothing, and resuming it."""

from __future__ import annotations

from sqlalchemy import exists
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import NotFound
from batchmap.ledger.db.rows import lock_known, lock_pipeline, signed, update_pipeline
from batchmap.ledger.db.schema import items, pipelines, requests
from batchmap.ledger.queries.selecting import names_that_have_run, never_run
from batchmap.model import check_name


def pause(conn: Connection, name: str, *, actor: str, reason: str | None = None, new: bool = False) -> bool:
    check_name(name)
    pipeline = lock_pipeline(conn, name)
    if pipeline.paused_at:
        return False
    if not new and (have_run := names_that_have_run(conn)) and name not in have_run:
        raise NotFound(
            f"{never_run(name, have_run)} Nothing was paused. To hold it before its first run, pass new=True."
        )
    update_pipeline(conn, pipeline, paused_at=pipeline.now, pause_note=signed(actor, reason))
    return True


def resume(conn: Connection, name: str) -> bool:
    pipeline = lock_known(conn, name)
    update_pipeline(conn, pipeline, paused_at=None, pause_note=None)
    if name not in names_that_have_run(conn):
        conn.execute(
            requests.delete().filter_by(pipeline_id=pipeline.id).where(requests.c.id.startswith("preview"))
        )
        unused = [~exists().where(table.c.pipeline_id == pipeline.id) for table in (items, requests)]
        conn.execute(pipelines.delete().where(pipelines.c.id == pipeline.id, *unused))
    return bool(pipeline.paused_at)
