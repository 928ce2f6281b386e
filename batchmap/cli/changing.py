"""The commands that change a ledger: `requeue`, `skip`, `import`, `pause`, `resume`, `cancel`, `prune`, `ledger`."""

from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from secrets import token_hex
from typing import BinaryIO

import click

from batchmap.admin import PRIORITY_HELP, PRUNE_BEFORE, UNDO_HELP, Answer
from batchmap.admin.key_lists import is_known_to
from batchmap.cli.options import (
    answering,
    confirm,
    dry_run_option,
    json_option,
    just_one,
    ledger_option,
    open_ledger,
    read_key_file,
    reason_option,
    say,
    show,
    who,
    with_selection,
    yes_option,
    zone_option,
)
from batchmap.host import DEFAULT_LEDGER, Host
from batchmap.model import Priority
from batchmap.records.changes import Action
from batchmap.selection import Selection
from batchmap.text import count
from batchmap.text.times import parse_duration


def _after_asking(change: Callable[[bool], Answer], dry_run: bool, yes: bool) -> Answer:
    """`change` takes whether it is a dry run."""
    if dry_run or not yes:
        preview = change(True)
        if dry_run or not preview.facts["total"]:
            return preview
        confirm(preview.lines)
    return change(False)


def _command(action: Action, purpose: str) -> click.Command:
    @click.command(action, help=f"{purpose}\n\nFILES are keys, paths or just names.")
    @click.argument("name")
    @ledger_option
    @with_selection
    @click.option("--all", "everything", is_flag=True, help="Every file of the pipeline, with no filter.")
    @click.option("--undo", is_flag=True, help=UNDO_HELP)
    @reason_option
    @dry_run_option
    @yes_option
    @answering
    def command(
        ledger_url: str,
        name: str,
        selection: Selection,
        zone: tzinfo,
        everything: bool,
        reason: str | None,
        dry_run: bool,
        yes: bool,
        undo: bool,
        priority: str | None = None,
    ) -> Answer:
        from batchmap.admin.changes import action_of, requeue_or_skip
        from batchmap.ledger.changes.requeueing import Request

        if selection.is_everything and not everything:
            example, verb = ("--release v1", "undo") if undo else ("--state failed", action)
            raise click.UsageError(f"Give a filter such as {example}, or --all to {verb} every file.")
        ticket = not (dry_run or yes) and token_hex()
        request = Request(action_of(action, undo), selection, Priority.parse(priority), who(), reason, ticket)
        return _after_asking(
            partial(requeue_or_skip, open_ledger(ledger_url), name, request, zone), dry_run, yes
        )

    return command


requeue = _command("requeue", "Run files again, with all their attempts. Running files are left alone.")
click.option("--priority", metavar="high|normal|low", help=PRIORITY_HELP)(requeue)
skip = _command("skip", "Keep pending and failed files from running. Running files are left alone.")


@click.command("import")
@click.argument("name")
@click.argument("file", type=click.File("rb"))
@click.option("--prefix", metavar="URI", help="For a list of bare names: their folder, such as gs://bucket/.")
@reason_option
@dry_run_option
@yes_option
@ledger_option
@answering
def import_command(
    name: str,
    file: BinaryIO,
    prefix: str | None,
    reason: str | None,
    dry_run: bool,
    yes: bool,
    ledger_url: str,
) -> Answer:
    """Mark the files listed in FILE as done, so that they never run. Running files are left alone.

    FILE has one key on each line, or is a CSV with a column such as key or path. - is stdin.
    """
    from batchmap.admin.changes import import_done

    ledger = open_ledger(ledger_url, create=True)
    keys = read_key_file(file, "The file", is_known_to(ledger, name, prefix))
    return _after_asking(partial(import_done, ledger, name, keys, prefix, who(), reason), dry_run, yes)


@click.command()
@click.argument("name")
@reason_option
@yes_option
@ledger_option
@answering
def pause(name: str, reason: str | None, yes: bool, ledger_url: str) -> Answer:
    """Stop runs from claiming files, also before the first run. Discovery and jobs under way go on."""
    from batchmap.admin import changes

    ledger = open_ledger(ledger_url, create=True)

    def warn(warnings: list[str], may_be_mistyped: bool) -> None:
        # A forgotten --ledger.
        may_lack_option = ledger_url == DEFAULT_LEDGER and not ledger.condition().revision
        if (may_be_mistyped or may_lack_option) and not yes:
            confirm([*warnings, f"Would pause {name} before its first run."])
        else:
            say(*warnings, err=True)

    return changes.pause(ledger, name, who(), reason, warn)


@click.command()
@click.argument("name")
@ledger_option
@answering
def resume(name: str, ledger_url: str) -> Answer:
    """Let a paused pipeline claim files again."""
    from batchmap.admin import changes

    return changes.resume(open_ledger(ledger_url), name)


@click.command()
@click.argument("name")
@click.option(
    "--run", "run_id", metavar="RUN_ID", multiple=True, callback=just_one, help="Only this run's jobs."
)
@click.option("--execution", metavar="NAME", multiple=True, callback=just_one, help="Only this job.")
@click.option("--wait", default="60s", show_default=True, help="How long to wait for the jobs to stop.")
@click.option(
    "--give-up",
    is_flag=True,
    help="Free the files of a job that cannot be reached or does not stop. If it still runs, they run twice.",
)
@dry_run_option
@yes_option
@ledger_option
@json_option
def cancel(
    ledger_url: str,
    name: str,
    run_id: str | None,
    execution: str | None,
    wait: str,
    give_up: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Stop a pipeline's running jobs. Their unfinished files wait for a later run."""
    from batchmap.admin import cancel as cancelling
    from batchmap.core.reconciler import Reconciler
    from batchmap.ledger.db.rows import known_pipeline
    from batchmap.ledger.work import claims

    ledger = open_ledger(ledger_url)
    seconds = parse_duration(wait, "--wait").total_seconds()
    ledger.read(known_pipeline, name)  # Refuses an unknown name.
    wanted = [
        each
        for each in cancelling.live_executions(ledger, name, run_id)
        if execution is None or execution.rpartition("/")[2] == each.name
    ]
    if not wanted:
        raise click.ClickException(f"{name} has no {'such ' if run_id or execution else ''}running job.")
    lines = [f"Would cancel {count(len(wanted), 'job')} of {name}.", *map(str, wanted)]
    if give_up:
        lines.append("Jobs that do not stop will be given up. If one still runs, its files may run twice.")
    if not dry_run:
        if not yes:
            confirm(lines)
        reconciler = Reconciler(ledger, name, Host())
        cancelling.stop(ledger, reconciler, wanted, seconds)
        for each in wanted:
            if give_up and not each.execution.outcome:
                cancelling.give_up(ledger, reconciler, each, who())
        ended = sum(bool(each.execution.outcome) for each in wanted)
        lines = [f"{ended:,} of {count(len(wanted), 'job')} ended.", *map(str, wanted)]
        if unlaunched := sum(
            run_id in (None, each.run.id) for each in ledger.read(claims.unlaunched_claims, name)
        ):
            lines.append(f"Not launched yet, and so not cancelled: {count(unlaunched, 'batch', 'batches')}.")
    show(Answer(lines, [each.facts() for each in wanted]), as_json)
    if not dry_run and not all(each.execution.outcome for each in wanted):
        raise click.ClickException(
            "Not every job has stopped. The request is stored, and later runs repeat it. "
            "If a job's runner can never be reached again, add --give-up."
        )


@click.command()
@click.argument("name")
@click.option("--before", default=PRUNE_BEFORE, show_default=True, metavar="TIME", help="An age or a time.")
@zone_option
@dry_run_option
@yes_option
@ledger_option
@answering
def prune(ledger_url: str, name: str, before: str, zone: tzinfo, dry_run: bool, yes: bool) -> Answer:
    """Remove old history. Every file keeps its state, so nothing runs again.

    Runs of the last 7 days stay, whatever --before says, and so do those whose files are unfinished.
    """
    from batchmap.admin import changes

    return _after_asking(
        partial(changes.prune, open_ledger(ledger_url), name, before, "--before", zone), dry_run, yes
    )


@click.group("ledger")
def ledger_group() -> None:
    """Look after the ledger itself."""


@ledger_group.command()
@ledger_option
@answering
def upgrade(ledger_url: str) -> Answer:
    """Create the ledger's tables, or bring them up to date. A pipeline's run does this too."""
    ledger = open_ledger(ledger_url, create=True)
    before, after = ledger.upgrade()
    lines = {None: f"Created {ledger!r}, in format {after}.", after: f"Format {after} is current."}
    return Answer(
        [lines.get(before, f"Upgraded from format {before} to {after}.")], {"before": before, "after": after}
    )
