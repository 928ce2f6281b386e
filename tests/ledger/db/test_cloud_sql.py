"""The connector's own connection needs a real instance. Here are its settings, and its driver's SQL."""

import os
import stat

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.pool import NullPool

from batchmap import ConfigError, Ledger, Unavailable
from tests.support.books import Books, numbered

URL = "postgresql://airflow@project.iam@/ledger?cloud_sql_instance=project:region:name"


@pytest.mark.parametrize(
    "url", [URL.replace(":region:", "-"), f"{URL}&ip_type=internal", f"{URL}&sslmode=on"]
)
def test_wrong_settings_are_named(url):
    with pytest.raises(ConfigError, match="PROJECT:REGION:NAME"):
        Ledger(url)


def test_missing_credentials_are_named(monkeypatch, tmp_path):
    # With this, the connector stops before it sends any request.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    with pytest.raises(ConfigError, match=r"project:region:name.*missing\.json was not found"):
        Ledger(f"{URL}&ip_type=PRIVATE").counts("clips")


@pytest.mark.service
def test_pg8000_does_a_whole_run_and_rides_out_a_restart(postgres):
    with Ledger(with_pg8000(postgres.create_database())) as ledger:
        books = Books(ledger)
        books.see(numbered(7))
        batches = books.claim()
        postgres.restart()
        books.work(batches)
        assert books.counts() == {"done": 7}


@pytest.mark.service
def test_pg8000_takes_a_full_server_for_a_passing_trouble(postgres):
    url = with_pg8000(postgres.create_database())
    _, _, address = url.rpartition("@")
    with create_engine(url, poolclass=NullPool, future=True).begin() as conn:
        conn.execute(text("CREATE USER crowded_out PASSWORD 'secret' CONNECTION LIMIT 0"))
    with pytest.raises(Unavailable, match="too many connections"):
        Ledger(f"postgresql+pg8000://crowded_out:secret@{address}", create=False).counts("clips")


@pytest.mark.service
def test_a_forked_child_lets_go_of_a_pg8000_connection(postgres):
    """That takes the driver's private `_usock`, so this fails if a release renames it."""
    with Ledger(with_pg8000(postgres.create_database())) as ledger:
        socket = ledger.read(lambda conn: conn.connection.dbapi_connection._usock.fileno())
        if not (child := os.fork()):
            os._exit(stat.S_ISSOCK(os.fstat(socket).st_mode))
        assert os.waitpid(child, 0)[1] == 0
        assert stat.S_ISSOCK(os.fstat(socket).st_mode)


def with_pg8000(url):
    return f"postgresql+pg8000://{url.partition('://')[2]}"
