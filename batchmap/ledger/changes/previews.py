"""Keeping which files a preview showed, so that applying it changes no others, and changes them once."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from itertools import accumulate
from operator import sub
from typing import Any

from sqlalchemy import and_, or_, select
from sqlalchemy.engine import Connection

from batchmap.errors import ConfigError
from batchmap.ledger.changes.requeueing import Request, change_items, plan
from batchmap.ledger.db.database import Row
from batchmap.ledger.db.rows import known_pipeline, lock_known
from batchmap.ledger.db.schema import requests
from batchmap.records.changes import Change

KEPT = timedelta(days=1)
# An age such as "1h" would mean a later time when the preview is applied.
_TIMES = ("since", "until", "previewed_at")


class NoPreview(ConfigError):
    """It was never made, is someone else's, or is no longer kept."""


def make(conn: Connection, name: str, request: Request) -> tuple[Change, dict[str, Any]]:
    """The preview, and what `keep` stores of it. It only reads, so a large one holds up no run."""
    pipeline = known_pipeline(conn, name)
    change, ids = plan(conn, pipeline, request, dry_run=True)
    shown = replace(request.selection, previewed_at=pipeline.now)
    times = {each: moment.isoformat() for each in _TIMES if (moment := getattr(shown, each))}
    # The gaps between a million ids shrink to a few kilobytes.
    gaps = zlib.compress(json.dumps(list(map(sub, ids, [0, *ids]))).encode(), 1)
    return change, {"times": times, "gaps": base64.b64encode(gaps).decode()}


def keep(conn: Connection, name: str, preview: str, shown: dict[str, Any]) -> None:
    """It replaces an earlier preview with that id."""
    _store(conn, lock_known(conn, name), f"preview {preview}", shown)


def apply(
    conn: Connection, name: str, preview: str, request: Request, sender: str | None, call: str
) -> Change:
    """Change those of the preview's files that still stand as it showed them.

    A `sender` is applied once, even if a newer preview has the same id by the time that it is repeated.
    `call` tells such a repeat from one of this transaction, whose first commit went unanswered.
    """
    pipeline = lock_known(conn, name)
    if not (kept := _kept(conn, pipeline, preview, sender)):
        raise NoPreview("You have no preview of this from the last 24 hours, so nothing was changed.")
    if "change" in kept:
        return replace(Change(**kept["change"]), repeated=kept["call"] != call)
    ids = set(accumulate(json.loads(zlib.decompress(base64.b64decode(kept["gaps"])))))
    times: dict[str, Any] = {each: datetime.fromisoformat(text) for each, text in kept["times"].items()}
    as_shown = request._replace(selection=replace(request.selection, previewed_files=len(ids), **times))
    change = change_items(conn, pipeline, as_shown, only=ids)
    for id_ in filter(None, [f"preview {preview}", sender]):
        _store(conn, pipeline, id_, {"change": asdict(change), "call": call})
    return change


def outcome(conn: Connection, name: str, preview: str) -> Change | None:
    """What applying the preview did. None if it was not applied, or is no longer kept."""
    change = _kept(conn, known_pipeline(conn, name), preview).get("change")
    return Change(**change) if change else None


def _kept(conn: Connection, pipeline: Row, preview: str, sender: str | None = None) -> dict[str, Any]:
    is_fresh = and_(requests.c.id == f"preview {preview}", requests.c.at > pipeline.now - KEPT)
    query = select(requests.c.result).filter_by(pipeline_id=pipeline.id)
    sent = sender and conn.scalar(query.filter_by(id=sender))
    return sent or conn.scalar(query.where(is_fresh)) or {}


def _store(conn: Connection, pipeline: Row, id_: str, result: dict[str, Any]) -> None:
    expired = and_(requests.c.id.startswith("preview"), requests.c.at <= pipeline.now - KEPT)
    conn.execute(
        requests.delete().filter_by(pipeline_id=pipeline.id).where(or_(requests.c.id == id_, expired))
    )
    conn.execute(requests.insert().values(pipeline_id=pipeline.id, id=id_, at=pipeline.now, result=result))
