"""What the commands share: options, printing and asking."""

from __future__ import annotations

import getpass
import os
from collections.abc import Callable, Sequence
from datetime import tzinfo
from functools import wraps
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from batchmap.admin import FILTERS, Answer
from batchmap.admin.key_lists import KeyFile, is_known_to, known_keys
from batchmap.host import LEDGER_VARIABLE, Host
from batchmap.selection import STATE_WORDS, Selection
from batchmap.storage import is_whole
from batchmap.text import printable
from batchmap.text.times import parse_zone

if TYPE_CHECKING:
    from batchmap.ledger import Ledger

Command = Callable[..., None]


def _ledger_url(context: click.Context, option: click.Parameter, url: str | None) -> str:
    """The option may also stand before the command's name."""
    url = context.find_root().params.get("ledger_url") if url is None else url
    return Host().ledger_url(not_blank(context, option, url))[0]


def not_blank(context: click.Context, _: click.Parameter, given: Any) -> Any:
    """An unset shell variable must not pass for an option that was left out."""
    values = given if isinstance(given, tuple) else [given]
    if any(isinstance(each, str) and not each.strip() for each in values):
        raise click.BadParameter("It is empty. Give it a value, or leave it out.")
    return given


def just_one(context: click.Context, option: click.Parameter, given: tuple[Any, ...]) -> Any:
    """For an option that selects, declared with `multiple`. click would keep the last, and so select other files."""
    if len(given) > 1:
        raise click.BadParameter(
            "It is given more than once. Give one, and repeat the command for the other."
        )
    return not_blank(context, option, given[0]) if given else None


ledger_option = click.option(
    "--ledger",
    "ledger_url",
    metavar="URL",
    callback=_ledger_url,
    help=f"The ledger's database. By default {LEDGER_VARIABLE}, or else batchmap.db in this folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
zone_option = click.option(
    "--tz",
    "zone",
    metavar="ZONE",
    default="UTC",
    envvar="BATCHMAP_TZ",
    callback=lambda context, option, name: parse_zone(name),
    help="The zone of times shown and typed, such as Asia/Tokyo or local. By default BATCHMAP_TZ, or else UTC.",
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only show what would change.")
reason_option = click.option("--reason", help="Why, for the record.")

_SELECTING = [
    click.argument("files", nargs=-1, callback=not_blank),
    click.option(
        "--state",
        "states",
        multiple=True,
        metavar="STATE",
        callback=not_blank,
        help=f"Any of: {', '.join(STATE_WORDS)}.",
    ),
    *(
        click.option(f"--{name}", metavar=each.metavar, multiple=True, callback=just_one, help=each.help)
        for name, each in FILTERS.items()
    ),
    click.option(
        "--from-file",
        type=click.File("rb"),
        multiple=True,
        callback=just_one,
        help="Keys or names, one a line or in a CSV column named key. - is stdin.",
    ),
    zone_option,
]


def open_ledger(url: str, *, create: bool = False) -> Ledger:
    """The ledger is closed when the command ends. Opening it never upgrades it."""
    from batchmap.ledger import Ledger

    return click.get_current_context().with_resource(
        Ledger(url, setting=f"--ledger or {LEDGER_VARIABLE}", create=create, upgrade=False)
    )


def answering(command: Callable[..., Answer]) -> Command:
    """Add --json, print the command's answer, and exit with 1 unless it is ok. Make it the innermost decorator."""

    @wraps(command)
    def shown(as_json: bool, **arguments: Any) -> None:
        show(answer := command(**arguments), as_json)
        if not answer.ok:
            raise click.exceptions.Exit(1)

    return json_option(shown)


def with_selection(command: Command) -> Command:
    """Add the filters, and pass a `selection` and its `zone`."""

    @wraps(command)
    def selected(files: tuple[str, ...], from_file: BinaryIO | None, zone: tzinfo, **arguments: Any) -> None:
        typed = {name: arguments.pop(name) for name in (*FILTERS, "states")}
        if files and (from_file or typed["match"]):
            option = "--from-file" if from_file else "--match"
            raise click.UsageError(
                f"{files[0]!r} stands beside {option}. Give one or the other, and quote a glob."
            )
        if files or from_file:
            ledger, name = open_ledger(arguments["ledger_url"]), arguments["name"]
            keys, scopes = (
                read_key_file(from_file, "--from-file", is_known_to(ledger, name)).whole()
                if from_file
                else (list(files), None)
            )
            typed |= {"keys": from_here(ledger, name, keys), "scopes": scopes}
        command(selection=Selection.parse(zone=zone, **typed), zone=zone, **arguments)

    decorated: Command = selected
    for option in reversed(_SELECTING):
        decorated = option(decorated)
    return decorated


def from_here(ledger: Ledger, pipeline: str, names: list[str]) -> list[str]:
    """A relative path means the file that it leads to from this folder, if the pipeline has that file."""
    paths = {name: os.path.abspath(name) for name in names if not is_whole(name)}  # noqa: PTH100
    known = known_keys(ledger, pipeline, paths.values()) if paths else set()
    return [paths[name] if paths.get(name) in known else name for name in names]


def read_key_file(file: BinaryIO, origin: str, is_known: Callable[[str], bool]) -> KeyFile:
    listed = KeyFile(file, origin, is_known)
    say(*listed.remarks, err=True)
    return listed


def who() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "an unnamed user"


def say(*lines: str, err: bool = False) -> None:
    """Whatever a file's name holds, it reaches the terminal as text."""
    for line in lines:
        click.echo(printable(line), err=err)


def show(answer: Answer, as_json: bool) -> None:
    if as_json:
        from batchmap.records.rows import to_json

        click.echo(to_json(answer.facts))
    else:
        say(*answer.lines)


def confirm(preview: Sequence[str]) -> None:
    """Show what will change and ask, on standard error."""
    say(*preview, err=True)
    try:
        agreed = click.confirm("Go ahead?", err=True)
    except click.Abort:
        raise click.ClickException("No answer, so nothing was changed. In a script, add --yes.") from None
    if not agreed:
        raise click.ClickException("Nothing was changed.")
