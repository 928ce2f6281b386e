"""When a pipeline's next run is due, by which the health check can tell that its schedule has stopped."""

from datetime import datetime

from sqlalchemy.engine import Connection

from batchmap.ledger.db.schema import pipelines


def expect_next_run(conn: Connection, name: str, at: datetime | None) -> None:
    conn.execute(pipelines.update().where(pipelines.c.name == name).values(next_run_at=at))
