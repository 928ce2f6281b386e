"""Checking a pipeline's set-up. Nothing here launches a job or changes the ledger."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from batchmap.doctor.events import check_events
from batchmap.doctor.files import check_results, check_source, check_staging, check_tidying
from batchmap.doctor.settings import check_ledger, check_limits, result_of
from batchmap.errors import BatchmapError, Denied
from batchmap.host import Host
from batchmap.model import DEFAULT_ROUTE
from batchmap.pipeline import Pipeline
from batchmap.records.checks import Check
from batchmap.sources.files import Files
from batchmap.sources.results import Results


def examine(
    pipeline: Pipeline, host: Host, *, named: bool = False, beside: Collection[Pipeline] = ()
) -> Iterator[Check]:
    """One failure never hides another.

    `named` says that each value has a task of its own, and `beside` has the DAG's pipelines.
    """
    source = pipeline.source
    general = {
        "ledger": check_ledger(pipeline, host),
        "variables": check_limits(pipeline, host, named),
        "source": check_results(pipeline, source, host, beside)
        if isinstance(source, Results)
        else check_source(source, host),
        "tidying": check_tidying(source, host),
        "subscription": check_events(source, host) if isinstance(source, Files) else (),
    }
    for subject, its in general.items():
        yield from _attempt(host, subject, its)
    own_runners = (name for name, route in pipeline.routes.items() if route.runner)
    for route in (DEFAULT_ROUTE, *own_runners):
        runner = pipeline.runners[route].on(host)
        checks = (
            *_attempt(host, "staging", check_staging(runner)),
            *_attempt(host, "job", runner.checks(), runner.grant_command),
        )
        yield from (replace(check, route=route) for check in checks)


def _attempt(
    host: Host, subject: str, checks: Iterable[Check], grant: Callable[[], str | None] = lambda: None
) -> Iterator[Check]:
    """An error that no check expected is a failure too. Its message names the remedy."""
    try:
        yield from checks
    except BatchmapError as error:
        yield Check(
            subject, result_of(error, host), str(error), grant() if isinstance(error, Denied) else error.fix
        )
