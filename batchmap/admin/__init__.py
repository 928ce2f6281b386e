"""What a person asks for, written once for the command line, the admin DAG and the page."""

from __future__ import annotations

from datetime import tzinfo
from typing import TYPE_CHECKING, Any, NamedTuple

from batchmap.text import count
from batchmap.text.times import show_moment

if TYPE_CHECKING:
    from batchmap.ledger import Ledger

NO_PIPELINES = "No pipeline has run with this ledger yet."
PRIORITY_HELP = (
    "high goes before all other files, and low takes only spare jobs. It also moves waiting files."
)
UNDO_HELP = "Call it off: the files that still wait, or are still skipped, go back to how they stood before."
PRUNE_BEFORE = "90d"
GROUPS_SHOWN = 50


class Filter(NamedTuple):
    title: str
    metavar: str
    help: str


# The text filters of `Selection.parse`, as options and as fields of the admin DAG's form.
FILTERS = {
    "match": Filter("Glob", "GLOB", "Such as *.mp4 or gs://bucket/2026/**. In a shell, quote it."),
    "contains": Filter("Name contains", "TEXT", "With this text in the key. Nothing in it is a wildcard."),
    "since": Filter("Since", "TIME", "Last changed at or after, such as 3h, tuesday or 2026-01-31."),
    "until": Filter("Until", "TIME", "Last changed before. A date means the start of that day."),
    "run": Filter("Run id", "RUN_ID", "Claimed by this run."),
    "error": Filter("Error", "TEXT", "With this text in the last error."),
    "group": Filter("Failure group", "ID", "In this group, by the id that failures shows."),
    "release": Filter("Release", "RELEASE", "Last tried by this release, as status shows it."),
}


class Answer(NamedTuple):
    # For a person.
    lines: list[str]
    # For a script: --json, or the admin task's result.
    facts: Any
    ok: bool = True


def failure_groups(ledger: Ledger, name: str, zone: tzinfo, limit: int | None, how_to_select: str) -> Answer:
    """`how_to_select` is the interface's own advice, in which `{group}` stands for an id."""
    found = ledger.failures(name, limit=limit and limit + 1)
    if not (groups := found[:limit]):
        return Answer([f"No file of {name} has failed or waits for a retry."], groups)
    lines = []
    for group in groups:
        states = {"out of attempts": group.failed, "retrying": group.retrying}
        split = ", ".join(f"{number:,} {state}" for state, number in states.items() if number)
        lines += [
            f"Group {group.id}: {count(group.files, 'file')} ({split}), last at {show_moment(group.last_at, zone)}",
            f"  {group.gist}",
            f"  For example {group.example_key}",
            "",
        ]
    lines += [f"Only the {len(groups):,} largest groups are shown."] if len(found) > len(groups) else []
    return Answer([*lines, how_to_select.replace("{group}", groups[0].id)], groups)
