"""What a requeue, its undoing, a skip or an import did."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from batchmap.model import State
from batchmap.storage import parse
from batchmap.text import count, printable, sample_lines

# "undo" is of a requeue.
Action = Literal["requeue", "skip", "undo", "unskip"]
UNDOING = ("undo", "unskip")
# As an order, and once it is done.
VERBS = {
    "requeue": ("requeue", "Requeued"),
    "skip": ("skip", "Skipped"),
    "undo": ("undo the requeue of", "Undid the requeue of"),
    "unskip": ("undo the skip of", "Undid the skip of"),
}
_EARLIER = {"pending": "been waiting", "done": "been done", "skipped": "been skipped"}


@dataclass(frozen=True)
class Change:
    """What a requeue, an undo or a skip did or, as a dry run, would do."""

    pipeline: str
    action: Action
    dry_run: bool
    # By the state that the items were in. What an undo changed is by the state that they return to.
    changed: dict[str, int] = field(default_factory=dict)
    unchanged: dict[str, int] = field(default_factory=dict)
    left_running: int = 0
    # Keys of the selection that the ledger does not hold.
    unknown_keys: list[str] = field(default_factory=list)
    # The first few keys that changed.
    sample: list[str] = field(default_factory=list)
    # Done files that were moved or deleted, or that a run is moving or deleting now.
    left_tidied: int = 0
    # Of a requeue that named one: high, normal or low.
    priority: str | None = None
    # Left out for having changed since the preview: files that it showed, and files that match now.
    moved_on: int = 0
    not_previewed: int = 0
    # Of the changed files, those that already waited and only got the priority.
    prioritized: int = 0
    paused: bool = False
    # Its preview had been applied before. This tells of that time, and nothing more was changed.
    repeated: bool = False

    @property
    def total(self) -> int:
        return sum(self.changed.values())

    @property
    def matched(self) -> int:
        return self.total + sum(self.unchanged.values()) + self.left_running + self.left_tidied

    @property
    def only_prioritizes(self) -> bool:
        return 0 < self.prioritized == self.total

    @property
    def headline(self) -> str:
        files = f"{count(self.total, 'file')} of {self.pipeline}"
        if self.repeated:
            return f"This was already applied, to {files}. Nothing more was changed."
        if not (self.matched or self.moved_on or self.not_previewed):
            return f"No file of {self.pipeline} matches."
        if self.only_prioritizes:
            return f"{'Would give' if self.dry_run else 'Gave'} {files} {self.priority} priority."
        verb, did = VERBS[self.action]
        kinds = {f"that had {_EARLIER.get(state, state)}": number for state, number in self.changed.items()}
        states = f": {_by_state(kinds)}" if len(kinds) > 1 else "".join(f" {kind}" for kind in kinds)
        if self.action in UNDOING and self.changed:
            states = f" ({_by_state(self.changed, ' again')})"
        priority = f", with {self.priority} priority" if self.priority else ""
        return f"{f'Would {verb}' if self.dry_run else did} {files}{states}{priority}."

    @property
    def remarks(self) -> list[str]:
        """What was left alone, and what stands in the way."""
        unchanged = dict(self.unchanged)
        waiting = unchanged.pop(State.PENDING, 0) if self.action in ("requeue", "undo") else 0
        remarks = [
            (self.left_running, f"Left alone: {count(self.left_running, 'running file')}."),
            (
                self.left_tidied,
                f"Left alone: {count(self.left_tidied, 'file')} taken away by move_to= or delete_after=. "
                "To run one again, put it back under its name. `batchmap why` says where it went.",
            ),
            (
                self.prioritized and not self.only_prioritizes,
                f"Only the priority changes for {count(self.prioritized, 'file')} already in the queue.",
            ),
            (
                waiting and self.action == "requeue",
                f"Already waiting in the queue: {count(waiting, 'file')}.",
            ),
            (
                waiting and self.action == "undo",
                f"Left in the queue: {count(waiting, 'file')} not requeued, or with a new version since.",
            ),
            (len(unchanged), f"Nothing to {self.action.replace('unskip', 'undo')}: {_by_state(unchanged)}."),
            (
                self.moved_on,
                f"Left out: {count(self.moved_on, 'file')} of the preview, which changed after it.",
            ),
            (
                self.not_previewed,
                f"A new preview would show {count(self.not_previewed, 'file')} that this one did not.",
            ),
            (
                self.paused and self.total and self.action == "requeue",
                f"{self.pipeline} is paused, so no file runs until it is resumed.",
            ),
        ]
        return [remark for number, remark in remarks if number and not self.repeated]

    def lines(self) -> list[str]:
        """All of it in plain words, safe for a terminal or a log."""
        lines = [self.headline, *sample_lines(self.sample, self.total), *self.remarks]
        if self.unknown_keys:
            lines += [
                f"Not in the ledger: {count(len(self.unknown_keys), 'key')}.",
                *(f"  {key}" for key in self.unknown_keys),
            ]
        return [printable(line) for line in lines]


@dataclass(frozen=True)
class Import:
    """What an import did or, as a dry run, would do."""

    pipeline: str
    dry_run: bool
    # Keys that the ledger did not hold, and those that it held unfinished.
    added: int = 0
    marked: int = 0
    already_done: int = 0
    left_running: int = 0
    # Done once, then overwritten or requeued. The list is taken to mean the earlier time.
    left_queued: int = 0
    sample: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.added + self.marked

    def lines(self) -> list[str]:
        """All of it in plain words, safe for a terminal or a log."""
        remarks = {
            "Already done": self.already_done,
            "Left alone because they are running": self.left_running,
            "Left alone because they were overwritten or requeued since they were done": self.left_queued,
        }
        lines = [
            f"{'Would mark' if self.dry_run else 'Marked'} {count(self.total, 'file')} of {self.pipeline} as done.",
            *sample_lines(self.sample, self.total),
            *(f"{remark}: {number:,}." for remark, number in remarks.items() if number),
            *self.notes,
        ]
        return [printable(line) for line in lines]


def whole_key(name: str, prefix: str | None) -> str:
    """With `prefix` before a name that is not yet a URI."""
    folder = (prefix or "").strip()
    start = f"{folder.rstrip('/')}/"
    if not folder or parse(name).scheme:
        return name
    return name if name.startswith(start) else start + name.removeprefix("./").removeprefix("/")


def _by_state(counts: dict[str, int], ending: str = "") -> str:
    return ", ".join(f"{number:,} {state}{ending}" for state, number in counts.items())
