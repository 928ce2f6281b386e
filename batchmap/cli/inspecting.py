"""The commands that only read: `status`, `failures`, `ls`, `why` and `ui`."""

import os
import sys
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from itertools import chain, islice

import click

from batchmap.admin import GROUPS_SHOWN, Answer
from batchmap.cli.options import (
    answering,
    from_here,
    json_option,
    ledger_option,
    open_ledger,
    say,
    show,
    who,
    with_selection,
    zone_option,
)
from batchmap.records.rows import ItemRecord, csv_lines, to_json
from batchmap.selection import Selection
from batchmap.text import printable
from batchmap.web import require_web_extra

_PAGE = 50


@click.command()
@click.argument("name", required=False)
@zone_option
@ledger_option
@answering
def status(name: str | None, zone: tzinfo, ledger_url: str) -> Answer:
    """Show the health, counts and backlog of one pipeline, or of all with the unhealthy ones first."""
    from batchmap.admin import questions

    return questions.status(open_ledger(ledger_url), name, zone)


@click.command()
@click.argument("name")
@click.option(
    "--limit",
    type=click.IntRange(1),
    help=f"The most groups. By default {GROUPS_SHOWN}, and all with --json.",
)
@zone_option
@ledger_option
@json_option
def failures(name: str, limit: int | None, zone: tzinfo, ledger_url: str, as_json: bool) -> None:
    """Group failed and retrying files by the kind of their error, the largest group first."""
    from batchmap.admin.questions import failure_groups

    advice = "ls, requeue and skip take a group, as in --group {group}. why shows a file's whole error and its log."
    limit = limit or (None if as_json else GROUPS_SHOWN)
    show(failure_groups(open_ledger(ledger_url), name, zone, limit, advice), as_json)


@click.command()
@click.argument("name")
@ledger_option
@json_option
@with_selection
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    help=f"The most files. By default {_PAGE} in a table, and all with --csv or --json.",
)
@click.option(
    "--after", type=click.IntRange(1, 2**63 - 1), metavar="N", help="Go on from where a table ended."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet or --from-file.")
def ls(
    ledger_url: str,
    name: str,
    selection: Selection,
    zone: tzinfo,
    limit: int | None,
    after: int | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """List a pipeline's files, the last discovered first. FILES are keys, paths or just names."""
    from batchmap.admin.questions import file_table

    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json.")
    ledger = open_ledger(ledger_url)
    if as_csv or as_json:  # As UTF-8, whatever the locale.
        records = islice(ledger.export(name, selection, after=after), limit)
        sys.stdout.buffer.writelines(map(str.encode, _csv(records, zone) if as_csv else _json_array(records)))
        sys.stdout.buffer.flush()
        return
    page = ledger.items(name, selection, limit=limit or _PAGE, after=after)
    if not page.items:
        say(f"No file of {name} matches: {selection.describe(zone)}.", *selection.hints_when_empty, err=True)
        return
    say(*file_table(page.items, zone))
    if selection.since or selection.until:
        say(f"Shown: {selection.describe(zone)}.", err=True)
    if page.next:
        say(f"There are more. Add --after {page.next} for the next page, or --csv for all.", err=True)


@click.command()
@click.argument("name")
@click.argument("key")
@zone_option
@ledger_option
@answering
def why(name: str, key: str, zone: tzinfo, ledger_url: str) -> Answer:
    """Tell what happened to a file. KEY is its URI, its path or just its name."""
    ledger = open_ledger(ledger_url)
    story = ledger.why(name, from_here(ledger, name, [key])[0])
    if not story.chapters and story.absence != "ambiguous" and os.path.isfile(key):  # noqa: PTH113
        story = ledger.why(name, os.path.abspath(key))  # noqa: PTH100
    return Answer(
        story.lines(zone), vars(story) | {"verdict": story.verdict(zone)}, ok=story.absence != "ambiguous"
    )


@click.command()
@ledger_option
@zone_option
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 picks one.")
def ui(ledger_url: str, zone: tzinfo, port: int) -> None:
    """Serve the web page to this machine, with no login."""
    require_web_extra()
    from batchmap.ledger.db.rows import pipeline_names
    from batchmap.web.app import LOOPBACK, local_app, local_server

    with open_ledger(ledger_url) as ledger:
        ledger.read(pipeline_names)  # A wrong ledger is reported here, not in the browser.
    server = local_server(local_app(ledger_url, who(), zone), port)
    click.echo(f"Serving http://{LOOPBACK}:{server.port}/ until Ctrl-C.")
    server.serve_forever()


def _csv(records: Iterable[ItemRecord], zone: tzinfo) -> Iterator[str]:
    lines = csv_lines(records, zone)
    if sys.stdout.isatty():
        return (printable(line.removesuffix("\r\n")) + "\n" for line in lines)
    # Without a byte order mark Excel misreads UTF-8, but a pipe's reader may trip on it.
    return chain(["\ufeff"] if sys.stdout.seekable() else [], lines)


def _json_array(records: Iterable[ItemRecord]) -> Iterator[str]:
    yield "["
    for number, record in enumerate(records):
        yield f"{',' if number else ''}\n{to_json(record)}"
    yield "\n]\n"
