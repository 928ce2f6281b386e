"""`plan` and `doctor`: what a DAG file would start, and what would stop it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime, tzinfo
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from batchmap.admin import Answer, table
from batchmap.cli.options import answering, zone_option
from batchmap.errors import BatchmapError
from batchmap.text import count, file_size, sample_lines
from batchmap.text.times import show_moment

if TYPE_CHECKING:
    from batchmap.tasks.inspecting import Deployed

_MOST_RUNS_COUNTED = 20_000
_BATCHES_SHOWN = 20


@click.command()
@click.argument("dag_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1, 1000), default=5, help="How many runs to show.")
@zone_option
@answering
def plan(dag_file: Path, runs: int, zone: tzinfo) -> Answer:
    """Show the runs and batches that deploying DAG_FILE would start. Changes nothing.

    It needs Airflow, and uses this machine's Variables, connections and credentials.
    """
    with _airflow_hushed():
        from batchmap.tasks import inspecting

        warning = None if inspecting.connect() else inspecting.NOT_READ
        plans = [
            _plan(deployed, runs) | {"warning": warning} for deployed in inspecting.pipelines_in(dag_file)
        ]
    lines = [
        line
        for each in plans
        for line in [
            f"DAG {each['dag']}, pipeline {each['pipeline']}",
            *_schedule_lines(each, zone),
            *_batch_lines(each),
            "",
        ]
    ]
    return Answer(
        [*lines, warning] if warning else lines, plans, ok=not any("error" in each for each in plans)
    )


@click.command()
@click.argument("dag_file", type=click.Path(exists=True, dir_okay=False))
@answering
def doctor(dag_file: str) -> Answer:
    """Check the set-up of each pipeline in DAG_FILE, and print the commands that fix it. Launches nothing.

    It needs Airflow, and uses this machine's Variables, connections and credentials. On Composer, use the
    admin DAG's doctor action. The exit code is 1 if a check fails; a warning does not count.
    """
    with _airflow_hushed():
        from batchmap.tasks.inspecting import check_dag_file

        return check_dag_file(dag_file)


def _plan(deployed: Deployed, shown: int) -> dict[str, Any]:
    from batchmap.core.plan import plan_run
    from batchmap.tasks.factories import pipelines_of
    from batchmap.tasks.inspecting import scheduled_runs, terminal_host

    now, counted = datetime.now(UTC), islice(scheduled_runs(deployed.dag), _MOST_RUNS_COUNTED)
    due = sum(1 for _ in takewhile(lambda run: run[0] <= now, counted))
    facts: dict[str, Any] = {
        "dag": deployed.dag.dag_id,
        "pipeline": deployed.pipeline.name,
        "due_at_once": due,
        "max_active_runs": deployed.dag.max_active_runs,
        "runs": [
            {"starts": starts, "interval": interval and interval._asdict()}
            for starts, interval in islice(scheduled_runs(deployed.dag), shown)
        ],
    }
    host = terminal_host(deployed.dag)
    assert host.run is not None
    try:
        result = plan_run(
            deployed.pipeline, host, host.run, named=deployed.named, beside=pipelines_of(deployed.dag)
        )
    except BatchmapError as error:
        return facts | {"error": str(error)}
    batches = [
        {
            "route": result.routes[batch.id],
            "bytes": sum(item.size for item in batch.items),
            "keys": [item.key for item in batch.items],
        }
        for batch in result.batches
    ]
    return facts | {
        "to_tidy": result.to_tidy,
        "new": result.found.new,
        "skipped": result.found.skipped,
        "hint": result.found.hint,
        "companions": result.unready,
        "has_ledger": result.has_ledger,
        "batches": batches,
        "waiting": result.waiting,
    }


def _schedule_lines(facts: dict[str, Any], zone: tzinfo) -> list[str]:
    if not facts["runs"]:
        return ["It has no scheduled runs."]
    due = facts["due_at_once"]
    number = f"{'at least ' if due == _MOST_RUNS_COUNTED else ''}{count(due, 'run')}"
    pace = f", {facts['max_active_runs']} at a time" if due > facts["max_active_runs"] else ""
    rows = [
        [
            show_moment(run["starts"], zone),
            *([show_moment(each, zone) for each in (run["interval"] or {}).values()] or ["", ""]),
        ]
        for run in facts["runs"]
    ]
    return [
        f"If it has never run, unpausing it starts {number} at once{pace}.",
        *table([["STARTS", "INTERVAL FROM", "TO"], *rows]),
    ]


def _batch_lines(facts: dict[str, Any]) -> list[str]:
    if "error" in facts:
        return [f"The next run would fail. {facts['error']}"]
    batches = facts["batches"]
    skipped = f", skip {facts['skipped']:,}" if facts["skipped"] else ""
    remarks: list[Any] = [
        not facts["has_ledger"] and "No ledger was found, so everything counts as new.",
        facts["hint"],
        f"The next run would find {facts['new']:,} new{skipped}, launch {count(len(batches), 'job')} "
        f"and leave {facts['waiting']:,} waiting.",
        facts["companions"],
        facts["to_tidy"]
        and f"Due to be moved or deleted: {count(facts['to_tidy'], 'file')} that earlier runs finished.",
    ]
    rows = [
        [str(len(batch["keys"])), file_size(batch["bytes"]), batch["route"], batch["keys"][0]]
        for batch in batches[:_BATCHES_SHOWN]
    ]
    heading, *shown = table([["ITEMS", "SIZE", "ROUTE", "FIRST"], *rows], right=(0, 1))
    return [
        *filter(None, remarks),
        *([heading] if rows else []),
        *sample_lines(shown, len(batches), indent=""),
    ]


@contextmanager
def _airflow_hushed() -> Iterator[None]:
    """Airflow logs every step to standard output. Only its warnings are shown, on standard error."""
    logging.disable(logging.INFO)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)
