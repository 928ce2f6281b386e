"""With events=: rechecking single names, and deciding when to list everything instead.

To recheck a name is to read what it holds now. Each recheck is numbered like a listing, so the rule that keeps
old versions out holds for it too. The table `looks` has the names to recheck without any message.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from enum import StrEnum
from typing import Any

from sqlalchemy import select
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import Row, count_rows
from batchmap.ledger.db.dialects import among, among_keys
from batchmap.ledger.db.rows import in_state, lock_pipeline, update_pipeline
from batchmap.ledger.db.schema import items, looks, pipelines
from batchmap.ledger.work.companions import known_companions, set_apart
from batchmap.ledger.work.listings import Listing, adopt_source
from batchmap.ledger.work.periods import has_periods
from batchmap.model import State
from batchmap.text import storable

# Notifications usually take seconds, so a younger file may still have its message on the way.
_TIME_TO_ARRIVE = timedelta(minutes=5)
# With relist="1h", an hourly run that starts a few seconds early must still list.
_NEARLY = 0.95


class Relist(StrEnum):
    """Why a run lists all the same."""

    OWED = "this source has no complete listing yet"
    TIME = "relist= has passed"
    PERIOD = "a period has not been listed yet"
    TROUBLE = "the messages cannot be relied on"
    SILENCE = "Pub/Sub has not said whether messages wait"
    FLOOD = "there are more names than one run can look at"


@dataclass(frozen=True)
class Trouble:
    """What is wrong with the messages."""

    # Why the last run could not use its messages.
    problem: str | None = None
    # Another pipeline that pulls from the subscription.
    shared_with: str | None = None
    # How many files the last listing by relist= found that no message had announced.
    missed: int = 0

    def to_json(self) -> dict[str, Any] | None:
        return {name: value for name, value in asdict(self).items() if value} or None


def begin_recheck(conn: Connection, listing: Listing) -> Listing:
    """The same listing, numbered and dated now."""
    pipeline = lock_pipeline(conn, listing.pipeline)
    # If the DAG was edited meanwhile, this run drops messages that the new source wants. Storing this run's
    # source again makes the next run of the new one list everything.
    adopt_source(conn, pipeline, listing.definition)
    update_pipeline(conn, pipeline, listings=pipeline.listings + 1, pulled_at=pipeline.now)
    return replace(listing, number=pipeline.listings + 1, started_at=pipeline.now)


def finish_recheck(conn: Connection, listing: Listing, keys: Collection[str], failed: bool) -> None:
    pipeline = lock_pipeline(conn, listing.pipeline)
    # A recheck that was scheduled after this one began is still due.
    done = (
        looks.c.pipeline_id == pipeline.id,
        among(conn, looks.c.key, keys),
        looks.c.listing < listing.number,
    )
    conn.execute(looks.delete().where(*done))
    if failed:
        update_pipeline(conn, pipeline, relisted_at=None)


def recorded_versions(conn: Connection, listing: Listing, keys: Collection[str]) -> dict[str, str]:
    """The version that the ledger has of each name. A message that announces that one is no news."""
    query = select(items.c.key, items.c.version).where(
        *listing.own_items, among_keys(conn, items.c.key, keys), items.c.state != State.GONE
    )
    alike, no_items = set_apart(listing.definition.source, keys)
    as_items = dict(map(tuple, conn.execute(query)))
    as_companions = known_companions(conn, listing.pipeline_id, no_items)
    # A name that is both an item and a companion is always rechecked.
    return {key: as_items[key] for key in as_items.keys() - alike} | as_companions


def names_due(conn: Connection, listing: Listing, most: int) -> list[str]:
    """The names that are due, without those scheduled since the listing began, so that a run comes to an end."""
    due = select(looks.c.key).where(
        looks.c.pipeline_id == listing.pipeline_id,
        looks.c.due_at <= listing.started_at,
        looks.c.listing < listing.number,
    )
    return list(conn.execute(due.limit(most)).scalars())


def count_scheduled(conn: Connection, listing: Listing) -> int:
    return count_rows(
        conn, looks, looks.c.pipeline_id == listing.pipeline_id, looks.c.due_at > listing.started_at
    )


def decide_relist(conn: Connection, listing: Listing, problem: str | None) -> Relist | None:
    """Why this run must list everything, if it must. `problem` is what kept it from using the messages."""
    pipeline = lock_pipeline(conn, listing.pipeline)
    before = Trouble(**pipeline.events_trouble or {})
    rival = _rival(conn, pipeline)
    trouble = replace(before, problem=problem and storable(problem), shared_with=rival or before.shared_with)
    # A subscription that works again has no messages from the time when it was gone.
    if problem or before.problem or rival:
        update_pipeline(conn, pipeline, events_trouble=trouble.to_json(), relisted_at=None)
        return Relist.TROUBLE
    if not pipeline.relisted_at:
        return Relist.OWED
    if pipeline.unlisted:
        return Relist.TROUBLE
    # One that was never listed is due at once, which lets an index find it.
    if listing.period.pattern and has_periods(
        conn, source_id=listing.source_id, next_look_at=None, was_listed=False
    ):
        return Relist.PERIOD
    age = (pipeline.now - pipeline.relisted_at).total_seconds()
    return None if 0 <= age < _NEARLY * (listing.definition.source.relist or 0) else Relist.TIME


def finish_relist(conn: Connection, listing: Listing, why: Relist) -> None:
    pipeline = lock_pipeline(conn, listing.pipeline)
    if pipeline.source != listing.definition.source.to_json():
        return
    if why is Relist.TIME and pipeline.relisted_at:
        trouble = Trouble(**pipeline.events_trouble or {})
        trouble = replace(trouble, shared_with=None, missed=_unannounced(conn, pipeline, listing))
        update_pipeline(conn, pipeline, events_trouble=trouble.to_json())
    update_pipeline(conn, pipeline, relisted_at=listing.started_at)


def _rival(conn: Connection, pipeline: Row) -> str | None:
    """A pipeline that has pulled from the same subscription since this one last listed."""
    if not pipeline.relisted_at:
        return None
    others = select(pipelines.c.name, pipelines.c.source).where(
        pipelines.c.id != pipeline.id, pipelines.c.pulled_at >= pipeline.relisted_at
    )
    own = pipeline.source.get("subscription")
    return min(
        (name for name, source in conn.execute(others) if source.get("subscription") == own), default=None
    )


def _unannounced(conn: Connection, pipeline: Row, listing: Listing) -> int:
    """How many files this listing queued whose messages should have come before it."""
    patience = _TIME_TO_ARRIVE + timedelta(seconds=listing.definition.source.min_age)
    return count_rows(
        conn,
        items,
        *in_state(pipeline, State.PENDING),
        items.c.queued_at == listing.started_at,
        items.c.listing >= listing.number,
        items.c.modified_at > pipeline.relisted_at,
        items.c.modified_at < listing.started_at - patience,
    )
