"""`run`: a pipeline with no Airflow."""

import logging
from typing import Any

import click

from batchmap.cli import output_option
from batchmap.cli.options import json_option, ledger_option, not_blank, say, show
from batchmap.errors import ConfigError, LargeBacklog

_INTERRUPTED = 130
_COMMAND = "batchmap.command"


class _EndsWithCommand(click.Command):
    """Split at `--` ourselves, or a pattern that the shell expanded would run its second file as the command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(*record.getMessage().split("\n"), err=True)


@click.command(cls=_EndsWithCommand, context_settings={"allow_extra_args": True})
@click.argument("name")
@click.argument("pattern")
@output_option
@click.option(
    "--files-per-job",
    metavar="N",
    help="The most files in a job.  [default: 5, and more with --drain if files are quick]",
)
@click.option("--max-jobs", "max_jobs_limit", metavar="N", help="The most jobs side by side.  [default: 5]")
@click.option("--drain", is_flag=True, help="Repeat until no file is ready to run.")
@click.option("--exclude", multiple=True, metavar="GLOB", callback=not_blank, help="Leave these files out.")
@click.option(
    "--ready-when",
    multiple=True,
    metavar="NAME",
    help="Wait for this file beside each, such as '{stem}.json'.",
)
@click.option("--on-overwrite", default="rerun", help="For a finished file that changes: rerun or ignore.")
@click.option(
    "--requester-pays", default="", metavar="PROJECT", help="The project to bill for reading. For S3, true."
)
@click.option("--move-to", metavar="FOLDER", callback=not_blank, help="Move each finished file there.")
@click.option(
    "--delete-after",
    metavar="TIME",
    callback=not_blank,
    help="Delete each file this long after it was done: 7d or more.",
)
@click.option("--max-attempts", metavar="N", help="How often a file may fail.  [default: 3]")
@click.option("--retry-delay", default="5m", show_default=True, help="The wait after a first failure.")
@click.option("--timeout", help="The longest a job may run.")
@click.option(
    "--start-from",
    metavar="TIME",
    callback=not_blank,
    help="On the first run, skip older files. 'all' takes any backlog.",
)
@click.option(
    "--fair-by",
    metavar="folder",
    callback=not_blank,
    help="Let the folders below the fixed part of PATTERN take turns.",
)
@click.option(
    "--release", metavar="TEXT", callback=not_blank, help="Record this with each attempt, such as v2."
)
@click.option("--verbose", "-v", is_flag=True, help="Show each step, and the command's output.")
@ledger_option
@json_option
@click.pass_context
def run(
    context: click.Context,
    /,
    name: str,
    pattern: str,
    output: str | None,
    drain: bool,
    exclude: tuple[str, ...],
    ready_when: tuple[str, ...],
    on_overwrite: Any,
    move_to: str | None,
    delete_after: str | None,
    requester_pays: str,
    timeout: str | None,
    verbose: bool,
    ledger_url: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Run COMMAND once for each new file that matches PATTERN, with no Airflow.

    \b
    batchmap run clips 'in/**/*.mp4' --drain -- ffprobe {path}
    batchmap run webm 'in/**/*.mp4' --output 'out/{reldir}/{stem}.webm' -- ffmpeg -i {path} {out}
    """
    from batchmap import Files, Local, Pipeline
    from batchmap.cli.run_loop import RunLoop
    from batchmap.worker.command import missing_program
    from batchmap.worker.placeholders import wrong_placeholder

    command = context.meta[_COMMAND]
    if not command:
        raise click.UsageError("Give the command after --, as in: -- ffprobe {path}")
    if context.args:
        raise click.UsageError(
            "There is more than one PATTERN. Quote it, so that the shell does not expand it."
        )
    if problem := missing_program(command) or wrong_placeholder(command):
        raise ConfigError(problem)
    _show_log(logging.INFO if verbose else logging.WARNING)
    source = Files(
        pattern,
        exclude=exclude,
        ready_when=ready_when,
        on_overwrite=on_overwrite,
        move_to=move_to,
        delete_after=delete_after,
        requester_pays=requester_pays,
    )
    runner = Local(command, output=output, timeout=timeout)
    loop = RunLoop(Pipeline(name, source=source, runner=runner, ledger=ledger_url, **options), drain)
    try:
        loop.work()
    except LargeBacklog as error:
        raise ConfigError(error.worded("Add --start-from")) from None
    show(loop.answer(), as_json)
    context.exit(_INTERRUPTED if loop.interrupted else 0 if loop.ok else 1)


def _show_log(level: int) -> None:
    """Print batchmap's own log until the command ends."""
    logger, handler = logging.getLogger("batchmap"), _ToTerminal()
    context, before = click.get_current_context(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    context.call_on_close(lambda: logger.removeHandler(handler))
    context.call_on_close(lambda: logger.setLevel(before))
