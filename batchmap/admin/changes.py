"""Requeueing, skipping, importing, pruning and pausing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import UTC, datetime, tzinfo

from batchmap.admin import Answer
from batchmap.errors import ConfigError
from batchmap.ledger import Ledger
from batchmap.ledger.changes import requeueing
from batchmap.ledger.changes.requeueing import Request
from batchmap.ledger.queries import status
from batchmap.ledger.queries.selecting import names_that_have_run, never_run
from batchmap.model import check_name
from batchmap.records.changes import Action, Change
from batchmap.text import count
from batchmap.text.times import parse_moment, show_moment


def action_of(command: Action, undo: bool) -> Action:
    return ("unskip" if command == "skip" else "undo") if undo else command


def submit(ledger: Ledger, name: str, request: Request, dry_run: bool) -> Change:
    if request.selection.since and request.selection.since > datetime.now(UTC):
        raise ConfigError("since is in the future, so no file matches. Give an earlier time.")
    return requeueing.submit(ledger, name, request, dry_run)


def requeue_or_skip(ledger: Ledger, name: str, request: Request, zone: tzinfo, dry_run: bool) -> Answer:
    change, selection = submit(ledger, name, request, dry_run), request.selection
    lines = [f"Selected: {selection.describe(zone)}.", *change.lines()]
    is_ok = bool(change.matched or change.moved_on or change.not_previewed)
    if request.ticket and not dry_run:  # The preview has shown the rest.
        lines = [change.headline, *change.remarks]
    elif selection.keys and len(change.unknown_keys) == len(selection.keys):
        lines.append("Give each file's key or its whole name. A CSV needs a column named key.")
    facts = vars(change) | {"total": change.total, "matched": change.matched}
    return Answer(lines if is_ok else lines + selection.hints_when_empty, facts, is_ok)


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


def pause(
    ledger: Ledger, name: str, actor: str, reason: str | None, warn: Callable[[list[str], bool], None]
) -> Answer:
    """A mistyped name or the wrong ledger must not pass for a pause.

    So if the pipeline has never run, `warn` first gets the warnings and whether others have. It may raise.
    """
    check_name(name)
    condition = ledger.condition()
    have_run = ledger.read(names_that_have_run) if condition.revision else []
    if not (has_run := name in have_run):
        creates = f"This creates a ledger at {condition.location}. Check that the DAG uses that one."
        warn([never_run(name, have_run), *([] if condition.revision else [creates])], bool(have_run))
    changed = ledger.pause(name, actor=actor, reason=reason, new=True)
    ending = ". Batches already claimed still run." if has_run else " before its first run."
    return Answer(
        [f"Paused {name}{ending}" if changed else f"{name} was already paused."],
        {"pipeline": name, "paused": True, "changed": changed, "has_run": has_run},
    )


def resume(ledger: Ledger, name: str) -> Answer:
    changed = ledger.resume(name)
    return Answer(
        [f"Resumed {name}." if changed else f"{name} was not paused."],
        {"pipeline": name, "paused": False, "changed": changed},
    )
