"""The answers to `status`, `failures` and `ls`, as the command and the admin DAG both give them."""

from __future__ import annotations

from datetime import tzinfo

from batchmap.admin import Answer, table
from batchmap.ledger import Ledger
from batchmap.ledger.db.rows import pipeline_names
from batchmap.records.rows import ItemRecord, short_release
from batchmap.records.status import Status, worst_first
from batchmap.text import count, file_size
from batchmap.text.error_kinds import gist_of
from batchmap.text.times import show_duration, show_moment

_NOTE_WIDTH = 120


def status(ledger: Ledger, name: str | None, zone: tzinfo) -> Answer:
    """Of one pipeline in full, or of all at a glance."""
    if name is not None:
        one = ledger.status(name)
        return Answer([*table([("Pipeline", name), *one.facts(zone).items()]), *one.warnings(zone)], one)
    if not (found := worst_first(map(ledger.status, ledger.read(pipeline_names)))):
        return Answer(["No pipeline has run with this ledger yet."], found)
    titles = ["pipeline", *found[0].counts, "backlog", "oldest", "done 24h", "runs to drain", "health"]
    rows = [[title.upper() for title in titles], *map(_at_a_glance, found)]
    warnings = [f"{each.name}: {warning}" for each in found for warning in each.warnings(zone)]
    return Answer(table(rows, right=range(1, len(titles) - 1)) + warnings, found)


def failure_groups(ledger: Ledger, name: str, zone: tzinfo, limit: int | None, how_to_select: str) -> Answer:
    """`how_to_select` is the interface's own advice, in which `{group}` stands for an id."""
    found = ledger.failures(name, limit=limit and limit + 1)
    if not (groups := found[:limit]):
        return Answer([f"No file of {name} has failed or waits for a retry."], groups)
    lines = []
    for group in groups:
        states = {"failed for good": group.failed, "retrying": group.retrying}
        split = ", ".join(f"{number:,} {state}" for state, number in states.items() if number)
        lines += [
            f"Group {group.id}: {count(group.files, 'file')} ({split}), last at {show_moment(group.last_at, zone)}",
            f"  {group.gist}",
            f"  For example {group.example_key}",
            "",
        ]
    lines += [f"Only the {len(groups):,} largest groups are shown."] if len(found) > len(groups) else []
    return Answer([*lines, how_to_select.replace("{group}", groups[0].id)], groups)


def file_table(items: list[ItemRecord], zone: tzinfo) -> list[str]:
    titles = ["STATE", "ATTEMPTS", "SIZE", "LAST CHANGED", "KEY", "RELEASE", "NOTE"]
    rows = [titles, *(_row(item, zone) for item in items)]
    has_releases = any(item.release for item in items)
    return table(rows if has_releases else [row[:5] + row[6:] for row in rows], right=(1, 2))


def _at_a_glance(status: Status) -> list[str]:
    oldest, runs = status.oldest_waiting_seconds, status.runs_to_drain
    return [
        status.name,
        *(f"{number:,}" for number in status.counts.values()),
        file_size(status.backlog_bytes),
        "-" if oldest is None else show_duration(oldest),
        f"{status.done_last_day:,}",
        "-" if runs is None else f"{runs:,}",
        ",".join(dict.fromkeys(finding.code for finding in status.health)) or "ok",
    ]


def _row(item: ItemRecord, zone: tzinfo) -> list[str]:
    is_ranked = item.state == "pending" and item.priority != "normal"
    note = f"{item.priority.capitalize()} priority. " * is_ranked
    note += item.wait_note or (gist_of(item.error, item.key) if item.error else "")
    return [
        item.state,
        str(item.attempts),
        file_size(item.size),
        show_moment(item.updated_at, zone),
        f"{item.key} ({item.scope})" if item.scope else item.key,
        short_release(item.release or "-"),
        note if len(note) <= _NOTE_WIDTH else f"{note[: _NOTE_WIDTH // 2]}…{note[1 - _NOTE_WIDTH // 2 :]}",
    ]
