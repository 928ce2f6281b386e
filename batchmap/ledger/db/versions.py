"""Creating and upgrading the tables."""

from __future__ import annotations

import threading
from contextlib import closing
from pathlib import Path

from sqlalchemy import BigInteger, func, inspect, literal, select, text
from sqlalchemy.engine import Connection, Engine

from batchmap.clouds import commands
from batchmap.errors import ConfigError
from batchmap.ledger.db.dialects import is_sqlite

# Listed here so that opening a current ledger need not import Alembic.
REVISIONS = ("0001", "0002", "0003")
VERSION_TABLE = "batchmap_version"
MIGRATIONS = Path(__file__).with_name("migrations")

_UPGRADE_LOCK = int.from_bytes(b"batchmap")
# Alembic keeps its context in a module global.
_one_thread = threading.Lock()


def revision_of(conn: Connection) -> str | None:
    if not inspect(conn).has_table(VERSION_TABLE):
        return None
    revision: str | None = conn.execute(text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()
    if revision is not None and revision not in REVISIONS:
        raise ConfigError(
            f"The ledger has format {revision}, from a newer batchmap; this one reads up to {REVISIONS[-1]}. "
            "It was left untouched. Upgrade batchmap here.",
            fix=commands.upgrade_batchmap(),
        )
    return revision


def upgrade(engine: Engine) -> None:
    """Bring the tables up to date in one transaction. Of several callers, one does it and the rest wait."""
    from alembic import command
    from alembic.config import Config

    if engine.dialect.name == "sqlite":
        # Lets readers go on during a write. It lasts, and cannot be set inside a transaction.
        with closing(engine.raw_connection()) as raw:
            raw.cursor().execute("PRAGMA journal_mode=WAL")
    with _one_thread, engine.execution_options(writes=True).begin() as conn:
        if not is_sqlite(conn):
            conn.execute(select(func.pg_advisory_xact_lock(literal(_UPGRADE_LOCK, BigInteger))))
        if revision_of(conn) != REVISIONS[-1]:
            config = Config(attributes={"connection": conn})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")
