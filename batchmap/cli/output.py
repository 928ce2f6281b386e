"""Printing and asking. Whatever a file's name holds, it reaches the terminal as text."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import click

from batchmap.admin import Answer
from batchmap.text import printable


def say(*lines: str, err: bool = False) -> None:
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


@contextmanager
def airflow_hushed() -> Iterator[None]:
    """Airflow logs every step to standard output. Only its warnings are shown, on standard error."""
    logging.disable(logging.INFO)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(*record.getMessage().split("\n"), err=True)


def show_log(level: int) -> None:
    """Print batchmap's own log until the command ends."""
    logger, handler = logging.getLogger("batchmap"), _ToTerminal()
    context, before = click.get_current_context(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    context.call_on_close(lambda: logger.removeHandler(handler))
    context.call_on_close(lambda: logger.setLevel(before))
