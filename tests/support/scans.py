"""How much a database has to read for some work, and a history for it to read through."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import event, func, select
from sqlalchemy.engine import Engine

from batchmap.ledger.db.dialects import insert_many, is_sqlite
from batchmap.ledger.db.engine import open_engine, parse_url
from batchmap.ledger.db.schema import batches, events, executions, pipelines, runs
from tests.support.world import wait_until

_OTHERS = (
    "SELECT count(*) FROM pg_stat_activity "
    "WHERE datname = current_database() AND backend_type = 'client backend' AND pid != pg_backend_pid()"
)
_ROWS_READ = (
    "SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables) + "
    "(SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)"
)


def cost_of(work, url):
    """Rows that PostgreSQL read, or tens of steps of SQLite. The work must close its connections."""
    if not url.startswith("sqlite"):
        before = _rows_read(url)
        work()
        return _rows_read(url) - before
    steps = []

    def watch(conn, cursor, *_):
        cursor.connection.set_progress_handler(lambda: steps.append(None), 10)

    event.listen(Engine, "before_cursor_execute", watch)
    try:
        work()
    finally:
        event.remove(Engine, "before_cursor_execute", watch)
    return len(steps)


def add_history(url, names, count):
    """`count` ended runs from last year, dealt out to the pipelines' DAGs, each with a job and an event."""
    at = datetime.now(UTC) - timedelta(days=300)
    engine = open_engine(parse_url(url, "the test's URL"))
    with engine.begin() as conn:
        ids = dict(conn.execute(select(pipelines.c.name, pipelines.c.id)).all())
        first = 1 + max(conn.scalar(select(func.max(table.c.id))) or 0 for table in (runs, batches))
        dealt = [(ids[name := names[n % len(names)]], name, n) for n in range(first, first + count)]

        def add(table, times, columns, row, **shared):
            rows = [(id_, *[at] * len(times.split()), *row(name, n)) for id_, name, n in dealt]
            insert_many(conn, table, f"pipeline_id {times} {columns}".split(), rows, shared)

        add(
            runs,
            "started_at discovered_at claimed_at",
            "id dag_id name",
            lambda name, n: (n, name, f"r{n}"),
            source_id=1,
        )
        empty = {"members": [], "unfinished": [], "state": "released"}
        add(batches, "claimed_at lease_until", "id run_id", lambda _, n: (n, n), **empty)
        job = {"number": 1, "members": [], "runner": {}, "max_attempts": 1, "retry_seconds": 0.0}
        ended = "created_at sent_at ended_at cleared_at"
        add(executions, ended, "token batch_id", lambda _, n: (f"t{n}", n), **job, outcome="succeeded")
        add(events, "at", "item_id", lambda _, n: (-n,), kind="done", version="1", size=1)
    with engine.connect() as conn:
        if not is_sqlite(conn):
            conn = conn.execution_options(isolation_level="AUTOCOMMIT")
            for table in (runs, batches):
                conn.exec_driver_sql(f"SELECT setval('{table}_id_seq', max(id)) FROM {table}")
            conn.exec_driver_sql("ANALYZE")
    engine.dispose()


def _rows_read(url):
    """A server process reports its statistics when it ends."""
    engine = open_engine(parse_url(url, "the test's URL"))
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as conn:
        wait_until(lambda: not conn.exec_driver_sql(_OTHERS).scalar())
        rows = conn.exec_driver_sql(_ROWS_READ).scalar()
    engine.dispose()
    return int(rows)
