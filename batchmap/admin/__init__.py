"""What a person asks for, written once for the command line, the admin DAG and the page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from batchmap.text import printable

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


def table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Aligned lines, with the columns in `right` set flush right. Nothing is cut, so a key can be copied."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if column in right else cell + space

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]
