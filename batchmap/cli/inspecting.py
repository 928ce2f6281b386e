"""The commands that only read: `status`, `failures`, `ls`, `why` and `ui`."""

import os
import sys
from collections.abc import Iterable, Iterator
from datetime import tzinfo
from itertools import islice

import click

from batchmap.admin import GROUPS_SHOWN, NO_PIPELINES, Answer, failure_groups
from batchmap.cli.options import (
    answering,
    from_here,
    json_option,
    ledger_option,
    open_ledger,
    who,
    with_selection,
    zone_option,
)
from batchmap.cli.output import say, show, table
from batchmap.records.rows import ItemRecord, csv_lines, short_release, to_json
from batchmap.records.status import Status, worst_first
from batchmap.selection import Selection
from batchmap.text import file_size, printable
from batchmap.text.error_kinds import gist_of
from batchmap.text.times import show_duration, show_moment
from batchmap.web import require_web_extra

_PAGE = 50
_LONGEST_PAGE = 100_000
_ERROR_WIDTH = 120


@click.command()
@click.argument("name", required=False)
@zone_option
@ledger_option
@answering
def status(name: str | None, zone: tzinfo, ledger_url: str) -> Answer:
    """Show the health, counts and backlog of one pipeline, or of all with the unhealthy ones first."""
    from batchmap.ledger.db.rows import pipeline_names

    ledger = open_ledger(ledger_url)
    if name is not None:
        one = ledger.status(name)
        return Answer([*table([("Pipeline", name), *one.facts(zone).items()]), *one.warnings(zone)], one)
    if not (found := worst_first(map(ledger.status, ledger.read(pipeline_names)))):
        return Answer([NO_PIPELINES], found)
    titles = ["pipeline", *found[0].counts, "backlog", "oldest", "done 24h", "runs to drain", "health"]
    rows = [[title.upper() for title in titles], *map(_at_a_glance, found)]
    warnings = [f"{each.name}: {warning}" for each in found for warning in each.warnings(zone)]
    return Answer(table(rows, right=range(1, len(titles) - 1)) + warnings, found)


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
    type=click.IntRange(1, _LONGEST_PAGE),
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
    if as_csv and as_json:
        raise click.UsageError("Choose --csv or --json.")
    ledger = open_ledger(ledger_url)
    if as_csv or as_json:
        records = islice(ledger.export(name, selection, after=after), limit)
        return _stream(_csv(records, zone) if as_csv else _json_array(records))
    page = ledger.items(name, selection, limit=limit or _PAGE, after=after)
    if not page.items:
        nothing = f"No file of {name} matches: {selection.describe(zone)}."
        return say(nothing, *selection.hints_when_empty, err=True)
    titles = ["STATE", "ATTEMPTS", "SIZE", "LAST CHANGED", "KEY", "RELEASE", "NOTE"]
    rows = [titles, *(_row(item, zone) for item in page.items)]
    if not any(item.release for item in page.items):
        rows = [row[:5] + row[6:] for row in rows]
    say(*table(rows, right=(1, 2)))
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
    facts = vars(story) | {"verdict": story.verdict(zone)}
    return Answer(story.lines(zone), facts, ok=story.absence != "ambiguous")


@click.command()
@ledger_option
@zone_option
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 picks one.")
def ui(ledger_url: str, zone: tzinfo, port: int) -> None:
    """Serve the web page to this machine, with no login."""
    require_web_extra()
    from batchmap.ledger.db.rows import pipeline_names
    from batchmap.web.standalone import LOOPBACK, local_app, local_server

    with open_ledger(ledger_url) as ledger:
        ledger.read(pipeline_names)  # A wrong ledger is reported here, not in the browser.
    server = local_server(local_app(ledger_url, who(), zone), port)
    click.echo(f"Serving http://{LOOPBACK}:{server.port}/ until Ctrl-C.")
    server.serve_forever()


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
    error = item.wait_note or (gist_of(item.error, item.key) if item.error else "")
    if item.state == "pending" and (priority := getattr(item, "priority", "normal")) != "normal":
        error = f"{priority.capitalize()} priority. {error}"
    return [
        item.state,
        str(item.attempts),
        file_size(item.size),
        show_moment(item.updated_at, zone),
        f"{item.key} ({item.scope})" if item.scope else item.key,
        short_release(item.release or "-"),
        error
        if len(error) <= _ERROR_WIDTH
        else f"{error[: _ERROR_WIDTH // 2]}…{error[1 - _ERROR_WIDTH // 2 :]}",
    ]


def _csv(records: Iterable[ItemRecord], zone: tzinfo) -> Iterator[str]:
    if sys.stdout.isatty():
        yield from (printable(line.removesuffix("\r\n")) + "\n" for line in csv_lines(records, zone))
        return
    if (
        sys.stdout.seekable()
    ):  # Without a byte order mark Excel misreads UTF-8, but a pipe's reader may trip on it.
        yield "\ufeff"
    yield from csv_lines(records, zone)


def _json_array(records: Iterable[ItemRecord]) -> Iterator[str]:
    yield "["
    for number, record in enumerate(records):
        yield f"{',' if number else ''}\n{to_json(record)}"
    yield "\n]\n"


def _stream(pieces: Iterable[str]) -> None:
    """As UTF-8, whatever the locale."""
    sys.stdout.buffer.writelines(piece.encode() for piece in pieces)
    sys.stdout.buffer.flush()
