"""Failed and retrying items in groups. The ledger stores each error's signature, and they are joined when read."""

from __future__ import annotations

from collections import Counter
from functools import partial
from itertools import islice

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
    files = {id_: sum(row.files for row in rows) for id_, rows in groups.items()}
    largest = sorted(groups, key=lambda id_: (-files[id_], id_))[:limit]
    latest = {id_: max(groups[id_], key=lambda row: row.last_at) for id_ in largest}
    examples = _examples(conn, pipeline, [row.signature for row in latest.values()])
    # A group's files may have left it since they were counted.
    shown = {id_: examples[row.signature] for id_, row in latest.items() if row.signature in examples}
    gists = gists_of(list(shown.values()))
    readings = [group_of(gist, key) for gist, (_, key) in zip(gists, shown.values(), strict=True)]
    alike = Counter(readings) + Counter(gists)
    return [
        FailureGroup(
            id=id_,
            files=files[id_],
            failed=(failed := sum(row.failed for row in groups[id_])),
            retrying=files[id_] - failed,
            gist=gist if alike[gist] == alike[reading] == 1 else f"{gist} ({id_})",
            error=error or "",
            example_key=key,
            last_at=latest[id_].last_at,
        )
        for (id_, (error, key)), gist, reading in zip(shown.items(), gists, readings, strict=True)
    ]


def signatures_in(conn: Connection, pipeline: Row, group: str) -> list[str]:
    """What a group's id selects. A signature always selects its own files, and an outdated id none."""
    if _examples(conn, pipeline, [group]):
        return [group]
    return [row.signature for row in _groups(conn, pipeline).get(group, ())]


def group_with(conn: Connection, pipeline: Row, signature: str) -> str:
    """The id of the group that holds this signature's files."""
    groups = _groups(conn, pipeline).items()
    return next((id_ for id_, rows in groups if any(row.signature == signature for row in rows)), signature)


def _groups(conn: Connection, pipeline: Row, limit: int | None = _MOST_JOINED) -> dict[str, list[Row]]:
    signature, files = items.c.failure_group.label("signature"), func.count().label("files")
    failed = func.count().filter(items.c.state == inline(State.FAILED)).label("failed")
    query = select(signature, files, failed, func.max(items.c.updated_at).label("last_at"))
    query = query.where(items.c.pipeline_id == pipeline.id, signature.is_not(None)).group_by(signature)
    rows = {row[0]: row for row in conn.execute(query.order_by(files.desc(), signature).limit(limit))}
    commonest = {each: row.files for each, row in islice(rows.items(), _MOST_JOINED)}
    groups = joined(commonest, partial(_examples, conn, pipeline))
    groups |= {each: [each] for each in islice(rows, _MOST_JOINED, None)}
    return {id_: [rows[each] for each in its] for id_, its in groups.items()}


def _examples(conn: Connection, pipeline: Row, signatures: list[str]) -> dict[str, tuple[str | None, str]]:
    """A late error with each signature, and its key. The order is the index's."""
    latest = select(items.c.failure_group, items.c.error, items.c.key).filter_by(pipeline_id=pipeline.id)
    latest = latest.order_by(items.c.state.desc(), items.c.updated_at.desc()).limit(1)
    asked = literal(packed(conn, signatures), Text)
    query = for_each(conn, asked, Text, items, lambda each: latest.where(items.c.failure_group == each))
    return {signature: (error, key) for signature, error, key in conn.execute(query)}
