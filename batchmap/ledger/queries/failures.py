"""Failed and retrying items in groups. The ledger stores each error's signature, and they are joined when read."""

from __future__ import annotations

from collections import Counter, defaultdict
from datetime import datetime
from functools import partial

from sqlalchemy import Text, func, literal, select
from sqlalchemy.engine import Connection

from batchmap.ledger.db.database import Row
from batchmap.ledger.db.dialects import for_each, inline, packed
from batchmap.ledger.db.rows import known_pipeline
from batchmap.ledger.db.schema import items
from batchmap.model import State
from batchmap.records.rows import FailureGroup
from batchmap.text.error_groups import joined
from batchmap.text.error_kinds import gists_of, group_of

# Only the commonest signatures are joined. Each of the rest is a group.
_MOST_JOINED = 20_000


def failures(conn: Connection, name: str, *, limit: int | None = 50) -> list[FailureGroup]:
    """The largest group comes first."""
    pipeline = known_pipeline(conn, name)
    groups = _groups(conn, pipeline, limit and max(limit, _MOST_JOINED))
    files = Counter({id_: sum(row.files for row in rows) for id_, rows in groups.items()})
    latest = {id_: max(groups[id_], key=_last_at) for id_, _ in files.most_common(limit)}
    examples = _examples(conn, pipeline, [row.signature for row in latest.values()])
    # A group's files may have left it since they were counted.
    shown = {id_: examples[row.signature] for id_, row in latest.items() if row.signature in examples}
    gists = dict(zip(shown, gists_of(list(shown.values())), strict=True))
    # Two gists read alike if they differ only in their values.
    readings = {id_: group_of(gist, shown[id_][1]) for id_, gist in gists.items()}
    alike = Counter([*readings.values(), *gists.values()])
    return [
        FailureGroup(
            id=id_,
            files=files[id_],
            failed=(failed := sum(row.failed for row in groups[id_])),
            retrying=files[id_] - failed,
            gist=gists[id_] + ("" if alike[gists[id_]] == alike[readings[id_]] == 1 else f" ({id_})"),
            error=error or "",
            example_key=key,
            last_at=_last_at(latest[id_]),
        )
        for id_, (error, key) in shown.items()
    ]


def signatures_in(conn: Connection, pipeline: Row, group: str) -> list[str]:
    """What a group's id selects. A signature always selects its own files, and an outdated id none."""
    own = list(_examples(conn, pipeline, [group]))
    return own or [row.signature for row in _groups(conn, pipeline).get(group, ())]


def group_with(conn: Connection, pipeline: Row, signature: str) -> str:
    """The id of the group that holds this signature's files."""
    groups = _groups(conn, pipeline).items()
    return next((id_ for id_, rows in groups if any(row.signature == signature for row in rows)), signature)


def _groups(conn: Connection, pipeline: Row, limit: int | None = _MOST_JOINED) -> dict[str, list[Row]]:
    signature, files = items.c.failure_group.label("signature"), func.count().label("files")
    counted = select(signature, files).where(items.c.pipeline_id == pipeline.id, signature.is_not(None))
    top = counted.group_by(signature).order_by(files.desc(), signature).limit(limit).subquery()
    # Worked out apart from the count, which they would make twice as slow where every error is different.
    own = (items.c.pipeline_id == pipeline.id, items.c.failure_group == top.c.signature)
    failed = select(func.count()).where(*own, items.c.state == inline(State.FAILED)).label("failed")
    # The index has each signature's items by state, and then by time.
    last = select(func.max(items.c.updated_at)).where(*own)
    query = select(top, failed, *(last.filter_by(state=state).scalar_subquery() for state in State))
    rows = conn.execute(query.order_by(top.c.files.desc(), top.c.signature)).all()
    ids = joined({row[0]: row[1] for row in rows[:_MOST_JOINED]}, partial(_examples, conn, pipeline))
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[ids.get(row[0]) or row[0]].append(row)
    return groups


def _last_at(row: Row) -> datetime:
    times: list[datetime] = [each for each in row[-len(State) :] if each]
    return max(times)


def _examples(conn: Connection, pipeline: Row, signatures: list[str]) -> dict[str, tuple[str | None, str]]:
    """A recent error with each signature, and its key. The order is the index's."""
    latest = select(items.c.failure_group, items.c.error, items.c.key).filter_by(pipeline_id=pipeline.id)
    latest = latest.order_by(items.c.state.desc(), items.c.updated_at.desc()).limit(1)
    asked = literal(packed(conn, signatures), Text)
    query = for_each(conn, asked, Text, items, lambda each: latest.where(items.c.failure_group == each))
    return {row.failure_group: (row.error, row.key) for row in conn.execute(query)}
