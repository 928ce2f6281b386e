"""Requeueing, skipping, importing, pruning and pausing."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

from batchmap.admin import Answer
from batchmap.admin.key_lists import has_key
from batchmap.errors import ConfigError
from batchmap.ledger import Ledger
from batchmap.ledger.changes import previews, requeueing
from batchmap.ledger.queries import status
from batchmap.ledger.queries.selecting import names_that_have_run, never_run
from batchmap.model import check_name
from batchmap.records.changes import Action, Change, whole_key
from batchmap.text import count
from batchmap.text.times import parse_moment, show_moment


def action_of(command: Action, undo: bool) -> Action:
    return ("unskip" if command == "skip" else "undo") if undo else command


@dataclass
class RequeueOrSkip:
    ledger: Ledger
    name: str
    request: requeueing.Request
    # Any JSON that tells this person's preview from all others. Then only what that showed can be applied.
    ticket: object = None
    # What applies it, if that can be repeated after a newer preview, as a cleared task can.
    sender: str | None = None

    def run(self, dry_run: bool) -> Change:
        ledger, name, request, call = self.ledger, self.name, self.request, secrets.token_hex(12)
        if request.selection.since and request.selection.since > datetime.now(UTC):
            raise ConfigError("since is in the future, so no file matches. Give an earlier time.")
        if dry_run:
            change, shown = ledger.read(previews.make, name, request)
            if self.ticket:
                ledger.write(previews.keep, name, self._preview, shown)
            return change
        if self.ticket:
            return ledger.write(previews.apply, name, self._preview, request, self.sender, call)
        return ledger.write(requeueing.carry_out, name, *request, call)

    def outcome(self) -> Change | None:
        return self.ledger.read(previews.outcome, self.name, self._preview)

    def answer(self, zone: tzinfo, dry_run: bool) -> Answer:
        change, selection = self.run(dry_run), self.request.selection
        lines = [f"Selected: {selection.describe(zone)}.", *change.lines()]
        is_ok = bool(change.matched or change.moved_on or change.not_previewed)
        if self.ticket and not dry_run:  # The preview has shown the rest.
            lines = [change.headline, *change.remarks]
        elif selection.keys and len(change.unknown_keys) == len(selection.keys):
            lines.append("Give each file's key or its whole name. A CSV needs a column named key.")
        facts = vars(change) | {"total": change.total, "matched": change.matched}
        return Answer(lines if is_ok else lines + selection.hints_when_empty, facts, is_ok)

    @property
    def _preview(self) -> str:
        asked = [self.ticket, self.request.action, self.request.priority]
        return hashlib.sha256(json.dumps(asked).encode()).hexdigest()


def is_imported(ledger: Ledger, name: str, prefix: str | None) -> Callable[[str], bool]:
    """Whether the ledger has the key that a line of an import stands for."""
    return lambda line: has_key(ledger, name, whole_key(line, prefix))


def import_done(
    ledger: Ledger,
    name: str,
    keys: Iterable[str],
    prefix: str | None,
    actor: str,
    reason: str | None,
    dry_run: bool,
) -> Answer:
    result = ledger.import_done(name, keys, actor=actor, prefix=prefix, reason=reason, dry_run=dry_run)
    return Answer(result.lines(), vars(result) | {"total": result.total})


def prune(ledger: Ledger, name: str, before: str, setting: str, zone: tzinfo, dry_run: bool) -> Answer:
    """`before` is an age or a time, as it was typed for `setting`."""
    moment = parse_moment(before, setting, ledger.read(status.now), zone)
    pruned = ledger.prune(name, moment, dry_run=dry_run)
    line = (
        f"{'Would remove' if dry_run else 'Removed'} {count(pruned.events, 'event')}, "
        f"{count(pruned.runs, 'run')}, {count(pruned.batches, 'batch', 'batches')} and "
        f"{count(pruned.executions, 'execution')} of {name} from before {show_moment(moment, zone)}. "
        "Runs of the last 7 days, and those with unfinished files, stay."
    )
    facts = {"pipeline": name, "before": moment, "dry_run": dry_run, "total": sum(vars(pruned).values())}
    return Answer([line], facts | vars(pruned))


class Pause:
    """A mistyped name or the wrong ledger must not pass for a pause, so show the `warnings` first."""

    def __init__(self, ledger: Ledger, name: str) -> None:
        check_name(name)
        self._ledger, self._name = ledger, name
        condition = ledger.condition()
        have_run = ledger.read(names_that_have_run) if condition.revision else []
        self._has_run = name in have_run
        self.may_be_mistyped = bool(have_run) and not self._has_run
        self.creates_ledger = not condition.revision
        self.warnings = [] if self._has_run else [never_run(name, have_run)]
        if self.creates_ledger:
            self.warnings.append(
                f"This creates a ledger at {condition.location}. Check that the DAG uses that one."
            )

    def apply(self, actor: str, reason: str | None) -> Answer:
        name = self._name
        changed = self._ledger.pause(name, actor=actor, reason=reason, new=True)
        ending = ". Batches already claimed still run." if self._has_run else " before its first run."
        line = f"Paused {name}{ending}" if changed else f"{name} was already paused."
        return Answer(
            [line], {"pipeline": name, "paused": True, "changed": changed, "has_run": self._has_run}
        )


def resume(ledger: Ledger, name: str) -> Answer:
    changed = ledger.resume(name)
    line = f"Resumed {name}." if changed else f"{name} was not paused."
    return Answer([line], {"pipeline": name, "paused": False, "changed": changed})
