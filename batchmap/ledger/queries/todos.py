"""What is still to be moved or deleted, for a file's story, a status and a plan."""

from __future__ import annotations

from sqlalchemy import func, or_, select
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import Row
from batchmap.ledger.db.rows import IS_CURRENT, MAY_BE_TIDIED, due_at, known_pipeline
from batchmap.ledger.db.schema import events, items, todos
from batchmap.ledger.queries.selecting import names_that_have_run
from batchmap.ledger.work.needs import File, who_needs
from batchmap.model import Doubt, State
from batchmap.policy.needs import Hold, Need
from batchmap.records.status import Tidying
from batchmap.records.story import Whereabouts
from batchmap.sources.spec import SourceSpec

_ROWS_A_READ = 10_000


def tidying_of(conn: Connection, pipeline: Row, moved: int, deleted: int) -> Tidying | None:
    source = SourceSpec.from_json(pipeline.source)
    if not (source.tidies or moved or deleted):
        return None
    waits = [todos.c.pipeline_id == pipeline.id]
    if source.delete_after:
        doubted = (items.c.pipeline_id == pipeline.id, items.c.doubt.is_not(None))
        stays = or_(items.c.doubt == Doubt.UNPROVEN, items.c.size > 0)
        waits.append(todos.c.item_id.not_in(select(items.c.id).where(*doubted, stays)))
    files, first = conn.execute(select(func.count(), func.min(todos.c.since)).where(*waits)).one()
    due = due_at(conn, pipeline, source)(first) if files and source.delete_after is not None else None
    return Tidying(moved, deleted, files, due and max(due, pipeline.now))


def whereabouts(conn: Connection, pipeline: Row, item: Row) -> Whereabouts | None:
    """None for an item that tidying does not concern. The row has all its columns, and `may_be_tidied`."""
    source = SourceSpec.from_json(pipeline.source)
    if item.state != State.DONE or not (item.tidied_at or source.tidies):
        return None
    todo = conn.execute(select(todos).where(IS_CURRENT, items.c.id == item.id)).first()
    missed = select(events.c.id).where(
        events.c.item_id == item.id, events.c.kind == "missed", events.c.at >= item.updated_at
    )
    file = File(item.key, item.version, item.updated_at)
    hold = who_needs(conn, pipeline, source, [file], {}).get(file)
    if not hold and todo and todo.held_by and todo.held_by not in names_that_have_run(conn):
        hold = Hold(Need(todo.held_for), todo.held_by)
    return Whereabouts(
        tidied_at=item.tidied_at,
        moved_to=item.moved_to,
        was_processed=bool(item.may_be_tidied),
        was_missed=bool(conn.execute(missed).first()),
        error=todo.error if todo else None,
        hold=None if hold == (Need.WEEK, pipeline.name) else hold,
        due_at=due_at(conn, pipeline, source)(todo.since if todo else pipeline.now),
    )


def due_count(conn: Connection, name: str, source: SourceSpec) -> int:
    """How many files are due. One that has no to-do yet is taken to begin its wait now."""
    pipeline = known_pipeline(conn, name)
    due = due_at(conn, pipeline, source)
    query = select(items.c.key, items.c.version, items.c.updated_at, todos.c.since).where(
        items.c.pipeline_id == pipeline.id, MAY_BE_TIDIED
    )
    rows = conn.execute(query.outerjoin(todos, IS_CURRENT).execution_options(stream_results=True))
    pages = (
        [
            File(*row[:3])
            for row in page
            if due(row.since or pipeline.now) <= pipeline.now and source.selects(row.key, row.version, "")
        ]
        for page in rows.partitions(_ROWS_A_READ)
    )
    return sum(len(files) - len(who_needs(conn, pipeline, source, files, {})) for files in pages)
