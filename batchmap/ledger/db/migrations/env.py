"""Alembic's entry point. `batchmap.ledger.db.versions` hands it a connection that holds the upgrade lock."""

from alembic import context

from batchmap.ledger.db.versions import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
