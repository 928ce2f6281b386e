"""The `batchmap` command. `--help` imports every command's file, so none imports the ledger at its top."""

import io
import sys
from pkgutil import resolve_name
from typing import Any

import click

from batchmap.errors import BatchmapError
from batchmap.text import printable

# Each is imported when it is asked for: `exec` starts in every job, and the others keep a person waiting.
_COMMANDS = {
    "init": "batchmap.cli.init:init",
    "doctor": "batchmap.cli.checking:doctor",
    "status": "batchmap.cli.inspecting:status",
    "failures": "batchmap.cli.inspecting:failures",
    "ls": "batchmap.cli.inspecting:ls",
    "why": "batchmap.cli.inspecting:why",
    "requeue": "batchmap.cli.changing:requeue",
    "skip": "batchmap.cli.changing:skip",
    "import": "batchmap.cli.changing:import_command",
    "pause": "batchmap.cli.changing:pause",
    "resume": "batchmap.cli.changing:resume",
    "cancel": "batchmap.cli.changing:cancel",
    "prune": "batchmap.cli.changing:prune",
    "ledger": "batchmap.cli.changing:ledger_group",
    "run": "batchmap.cli.run:run",
    "plan": "batchmap.cli.checking:plan",
    "ui": "batchmap.cli.inspecting:ui",
    "exec": "batchmap.cli:exec_command",
}
# `exec` and `run` share it. It is not among the other options, which `exec` should not have to import.
output_option = click.option(
    "--output",
    metavar="TEMPLATE",
    help="Where to publish what COMMAND writes to {out}, such as 'out/{reldir}/{stem}.webm'. "
    "End it with / for a folder.",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BatchmapError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option("--ledger", "ledger_url", hidden=True)
@click.version_option(package_name="batchmap")
def main(ledger_url: str | None) -> None:
    """Run a job on every new file, and keep a ledger of what is done."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    command = click.get_current_context().invoked_subcommand
    if ledger_url is not None and command in ("doctor", "plan"):
        raise click.UsageError(f"{command} uses the ledger that the DAG would use. Leave --ledger out.")


@click.command("exec", context_settings={"allow_interspersed_args": False})
@output_option
@click.option(
    "--jobs",
    "-j",
    default="1",
    metavar="N|auto",
    help="Files to work on at once. auto is one for each CPU. [default: 1]",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_command(command: tuple[str, ...], output: str | None, jobs: Any) -> None:
    """In a job's container: run COMMAND once for each file, and write its receipt.

    \b
    batchmap exec --output 'gs://out/{reldir}/{stem}.webm' -- ffmpeg -i {path} {out}
    """
    from batchmap.worker.command import run_command

    run_command(command, output, jobs)
