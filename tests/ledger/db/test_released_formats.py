"""A ledger written by any release opens, whole, in this one.

To add the current format's pair of dumps: python -m tests.ledger.db.test_released_formats
"""

import sqlite3
import subprocess
from contextlib import closing
from tempfile import TemporaryDirectory

import pytest
from sqlalchemy import MetaData, select

from batchmap import Ledger
from batchmap.ledger.db import versions
from batchmap.ledger.work import claims, launches
from batchmap.model import Fate, Run
from batchmap.selection import Selection
from deployment import Postgres
from tests.support.books import Books, keys, listed, numbered
from tests.support.dumps import FIXTURES, load_dump

# Bookkeeping that a later format moves or rewrites. The tests in test_upgrade_*.py follow it there.
REWRITTEN = {
    *("source", "listing_hints", "first_listed_at", "first_listing_size", "start_from", "cutoff"),
    *("cutoff_closed_at", "first_launch_at", "streak", "broken_since", "outages"),
    *("period", "revisited_at", "is_retry", "pardons", "pardoned_in", "spent_by", "failure_group"),
}
COUNTS = {"pending": 5, "running": 4, "done": 3, "failed": 1, "skipped": 1, "gone": 1}


def write_history(ledger):
    """Every state, a live launch and an unlaunched claim."""
    books = Books(ledger)
    books.see(
        [*numbered(14), listed("gs://b/動画 {{ ds }}.mp4", minute=99)], run=Run("first"), pattern="gs://b/**"
    )
    first = books.launch(books.claim("first", max_jobs_limit=1)[0], max_attempts=1)
    books.settle(first, [Fate.DONE] * 3 + [Fate.FAILED, Fate.GONE])
    ledger.skip("clips", Selection(match="00013"), actor="operator", reason="a duplicate")
    books.launch(books.claim("second", files_per_job=2, max_jobs_limit=2)[0])


def contents(ledger, like=None):
    """Every row of every table, without opening the ledger. With `like`, only the columns that it has."""
    with ledger._engine.begin() as conn:
        tables = MetaData()
        tables.reflect(
            conn, only=lambda name, _: name.startswith("batchmap_") and name != versions.VERSION_TABLE
        )
        columns = like or {
            name: sorted(set(table.c.keys()) - REWRITTEN) for name, table in tables.tables.items()
        }
        rows = {
            name: sorted(map(repr, conn.execute(select(*(tables.tables[name].c[each] for each in names)))))
            for name, names in columns.items()
        }
    return columns, rows


@pytest.mark.parametrize("revision", versions.REVISIONS)
def test_it_opens_whole_and_work_goes_on(revision, ledger_url, ledger):
    load_dump(revision, ledger_url)
    columns, before = contents(ledger)
    assert ledger.counts("clips") == COUNTS
    assert contents(ledger, columns)[1] == before

    books = Books(ledger)
    assert books.see(numbered(4)) == 0
    (live,) = (
        found.execution
        for found in ledger.read(launches.open_executions, "clips")
        if not found.execution.outcome
    )
    assert books.settle(live)
    assert (
        ledger.write(
            claims.release_claims,
            "clips",
            [claim.batch_id for claim in ledger.read(claims.unlaunched_claims, "clips")],
        )
        == 2
    )
    assert keys(books.work(books.claim()))[-1] == "gs://b/動画 {{ ds }}.mp4"
    assert books.counts() == {"done": 12, "failed": 1, "skipped": 1, "gone": 1}


if __name__ == "__main__":
    with TemporaryDirectory() as folder, Postgres() as server:
        stem, url = FIXTURES / versions.REVISIONS[-1], server.create_database()
        for each in (f"sqlite:///{folder}/ledger.db", url):
            with Ledger(each) as opened:
                write_history(opened)
        with closing(sqlite3.connect(f"{folder}/ledger.db")) as written:
            stem.with_suffix(".sqlite.sql").write_text("\n".join(written.iterdump()) + "\n")
        lines = subprocess.check_output(["pg_dump", "--no-owner", "--inserts", url], text=True).splitlines()
        kept = (line for line in lines if line and not line.startswith(("--", "\\")))
        stem.with_suffix(".postgresql.sql").write_text("\n".join(kept) + "\n")
