"""A ledger with a month of history, written in bulk: running the pipeline to get there would take hours."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING

from sqlalchemy import case

from batchmap import Files, Ledger
from batchmap.host import Host
from batchmap.ledger.db.dialects import insert_many, is_sqlite
from batchmap.ledger.db.engine import open_engine, parse_url
from batchmap.ledger.db.schema import batches, events, executions, items, pipelines, runs
from batchmap.limits import Limits
from batchmap.text.error_kinds import group_of

if TYPE_CHECKING:
    from sqlalchemy import Connection

NAME = "videos"
RUNS = 720
FILES_PER_JOB = 20
WAITING_SHARE = 0.15
FAILS_ONE_IN = 50
_ERRORS = (
    "moov atom not found",
    "Invalid data found when processing input",
    "Out of memory",
    "No video stream",
)
_COLUMNS = {
    runs: "id name started_at discovered_at claimed_at new_items",
    batches: "id run_id claimed_at lease_until members unfinished done",
    executions: "token batch_id members created_at sent_at ended_at cleared_at handle log_url outcome",
    items: "id key version size modified_at queued_at updated_at state batch_id attempts error failure_group release",
    events: "item_id at kind version size token seconds detail",
}
_SHARED: dict[object, dict[str, object]] = {
    runs: {"dag_id": NAME},
    batches: {"state": "released"},
    executions: {"number": 1, "runner": {}, "max_attempts": 3, "retry_seconds": 300.0},
    items: {"scope": "", "listing": 1},
    events: {},
}


def key_of(number: int) -> str:
    """Spread over 100 folders, so that the order of keys is not the order of arrival."""
    return f"gs://uploads/videos/camera-{number % 100:02}/clip-{number:07}.mp4"


def run_id(hour: int) -> str:
    return f"scheduled__hour-{hour:03}"


def release_of(hour: int) -> str:
    """Ten releases, each with a tenth of the files."""
    return f"v{hour * 10 // RUNS}"


def _error(key: str, kind: int) -> str:
    return f"ffmpeg exited with code 1: {key}: {_ERRORS[kind]}"


@cache
def group_id(kind: int) -> str:
    return group_of(_error(key_of(0), kind), key_of(0))


def fail_everything(url: str) -> None:
    """The worst night: every file has failed, and one in eight of them waits for a retry."""
    engine = open_engine(parse_url(url, "the ledger's URL"))
    with engine.begin() as conn:
        kind, retries = items.c.id % len(_ERRORS), items.c.id % 8 == 0
        failed = {
            "state": case((retries, "pending"), else_="failed"),
            "retry_at": case((retries, items.c.updated_at)),
            "error": case({n: _error(key_of(0), n) for n in range(len(_ERRORS))}, value=kind),
            "failure_group": case({n: group_id(n) for n in range(len(_ERRORS))}, value=kind),
        }
        conn.execute(items.update().values(failed))
    with engine.connect() as conn:
        if not is_sqlite(conn):
            conn.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql("VACUUM ANALYZE")
    engine.dispose()


def build(url: str, size: int = 1_000_000) -> None:
    """Fill an empty ledger: hourly runs, 2% of their files failed three times, and the newest 15% waiting."""
    with Ledger(url) as ledger:
        ledger.upgrade()
    engine = open_engine(parse_url(url, "the ledger's URL"))
    now = datetime.now(UTC)
    limits = Limits(FILES_PER_JOB, size // RUNS // FILES_PER_JOB + 2)
    source = Files("gs://uploads/videos/**/*.mp4").spec(Host()).to_json()
    with engine.begin() as conn:
        if is_sqlite(conn):
            conn.exec_driver_sql("PRAGMA cache_size = -300000")
        row = {"id": 1, "name": NAME, "source": source, "limits": asdict(limits), "listed_at": now}
        conn.execute(pipelines.insert(), row | {"listings": RUNS})
        for hour in range(RUNS):
            numbers = range(size * hour // RUNS + 1, size * (hour + 1) // RUNS + 1)
            _add_run(conn, hour, now - timedelta(hours=RUNS - hour), numbers, size * (1 - WAITING_SHARE))
    with engine.connect() as conn:
        if not is_sqlite(conn):
            conn = conn.execution_options(isolation_level="AUTOCOMMIT")
            for table in (runs, batches, items):
                conn.exec_driver_sql(f"SELECT setval('{table}_id_seq', max(id)) FROM {table}")
            conn.exec_driver_sql("VACUUM ANALYZE")  # As autovacuum would have, in a month.
    engine.dispose()


def _add_run(conn: Connection, hour: int, start: datetime, numbers: range, last_worked: float) -> None:
    began, ended = start, start + timedelta(minutes=20)
    release = release_of(hour)
    rows: dict[object, list[tuple[object, ...]]] = defaultdict(list)
    rows[runs].append((hour + 1, run_id(hour), began, began, began, len(numbers)))
    for first in range(0, len(numbers), FILES_PER_JOB):
        members = list(numbers[first : first + FILES_PER_JOB])
        batch, worked = members[0], members[-1] <= last_worked
        token = hashlib.sha256(str(batch).encode()).hexdigest()[:24]
        failed = [number for number in members if number % FAILS_ONE_IN == 0]
        for number in members:
            key, version, size = (
                key_of(number),
                str(1_767_225_600_000_000 + number),
                10**6 + number * 7919 % 10**8,
            )
            found = (number, key, version, size, began, began)
            if not worked:
                rows[items].append((*found, began, "pending", None, 0, None, None, None))
            elif number in failed:
                kind = number // FAILS_ONE_IN % len(_ERRORS)
                error = _error(key, kind)
                rows[items].append((*found, ended, "failed", batch, 3, error, group_id(kind), release))
                rows[events] += [(number, ended, "failed", version, size, token, None, error)] * 3
            else:
                rows[items].append((*found, ended, "done", batch, 0, None, None, release))
                rows[events].append((number, ended, "done", version, size, token, 42.5, None))
        if worked:
            rows[batches].append((batch, hour + 1, began, ended, members, failed, len(members) - len(failed)))
            handle = f"projects/p/locations/r/jobs/transcode/executions/transcode-{token[:5]}"
            ending = (handle, f"https://logs.example/{token}", "failed" if failed else "succeeded")
            rows[executions].append((token, batch, members, began, began, ended, ended, *ending))
    for table, names in _COLUMNS.items():
        insert_many(conn, table, names.split(), rows[table], _SHARED[table] | {"pipeline_id": 1})
