"""The steps of a run, in order, for one pipeline on one host."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from datetime import timedelta
from functools import cache, cached_property
from typing import Literal, cast

from batchmap.core.announcements import Announcements
from batchmap.core.batch_driver import BatchDriver
from batchmap.core.binding import BoundPipeline, Settings, check_chain, own_file_test
from batchmap.core.discovery import Discoverer, Listable, read_results
from batchmap.core.driver import drive
from batchmap.core.reconciler import Reconciler
from batchmap.core.tidying import USUAL_SECONDS, Tidier
from batchmap.errors import BatchmapError, ConfigError
from batchmap.host import Consumers, HandOff, Host
from batchmap.ledger import Ledger, NotFound
from batchmap.ledger.queries.status import gauges
from batchmap.ledger.work import claims, listings, tidying
from batchmap.ledger.work.queue import Demand
from batchmap.ledger.work.results import (
    collect,
    debts,
    handed_on,
    lengths_handed_on,
    one_handed_on,
    owe,
    record_hand_off,
    uncollected_before_debts,
)
from batchmap.limits import Limits, Variables, resolve_limits
from batchmap.model import DEFAULT_ROUTE, Batch, Discovery, RetryPolicy, Run
from batchmap.policy.definition import Capacity
from batchmap.policy.packing import USABLE_SHARE
from batchmap.records.rows import Finished
from batchmap.report import Report
from batchmap.runners.base import Runner
from batchmap.sources.files import Files
from batchmap.sources.results import Results
from batchmap.text import count, unquoted

log = logging.getLogger(__name__)


class Supervisor:
    """The parts of `Steps.run` that the command line does its own way."""

    # How long the run then spends on moving or deleting finished files. None leaves that out.
    tidy_seconds: float | None = USUAL_SECONDS

    def launch(self, steps: Steps, run: Run) -> list[str]:
        """Claim, and see each batch through. Returns the errors that ended a wait."""
        return steps.see_through(steps.claim(run))


class Steps(BoundPipeline):
    """No step leaves a database connection open."""

    def __init__(self, pipeline: Settings, host: Host, ledger: Ledger | None = None) -> None:
        super().__init__(pipeline, host, ledger)
        self.reconciler = Reconciler(self.ledger, pipeline.name, host, self)
        # Each is worked out once, since reading a Variable costs a request.
        self.limits = cache(self._limits)
        self.claim_limits = cache(self._claim_limits)

    def discover(
        self, run: Run | None, *, fetched: Listable | None = None, beside: Collection[Settings] = ()
    ) -> Discovery:
        """A plan gives listings that it has `fetched`. Then no service is asked, and no job is touched."""
        with self.ledger, self._recording_failure(run, "discovery"):
            if fetched is None:
                self.reconciler.everything()
                self._review_hand_offs(self.pipeline.name)
            if isinstance(self.pipeline.source, Results):
                check_chain(self, self.pipeline.source, beside)
                return read_results(self.ledger, self.begin_discovery(run).listing)
            discoverer = self.begin_discovery(run)
            if fetched is None and self.definition.source.subscription:
                return Announcements(discoverer, cast(Files, self.pipeline.source)).run()
            return discoverer.run(fetched or self.pipeline.source)

    def begin_discovery(self, run: Run | None) -> Discoverer:
        name, source, ledger = self.pipeline.name, self.pipeline.source, self.ledger
        period = source.period(self.host, run)
        if run and (request := _reprocess_request(self.host.conf)):
            redone = ledger.write(claims.reprocess, name, run, period.scope, request)
            log.info("Reprocessing %s.", count(redone, "item"))
        listing = ledger.write(listings.begin_listing, name, self.definition, run, period)
        is_own = own_file_test([runner.staging for runner in self.runners.values()], ledger.file)
        return Discoverer(ledger, listing, source, self.host, is_own)

    def claim(self, run: Run, *, named: bool = False, consumers: Consumers | None = None) -> list[Batch]:
        """With `consumers`, the run owes them its results, and takes over those that others left stranded."""
        pipeline = self.pipeline
        with self.ledger, self._recording_failure(run, "claim"):
            if consumers:
                self._owe(run, consumers)
            demand = Demand(
                self.claim_limits(),
                pipeline.source.period(self.host, run),
                {
                    route: _capacity(runner, pipeline.target_duration)
                    for route, runner in self.runners.items()
                },
                named,
                self.host.max_batches,
                pipeline.max_wait,
                pipeline.woken_runs,
            )
            batches, note = self.ledger.write(
                claims.claim, pipeline.name, run, self.definition, demand, lease=pipeline.lease
            )
            if self._variables.seen != self._variables.remembered:
                self.ledger.write(claims.remember_variables, pipeline.name, self._variables.seen)
        if note:
            log.warning("%s", note)
        sizes = [len(batch.items) for batch in batches]
        log.info(
            "Claimed %s in %s: %s", count(sum(sizes), "file"), count(len(sizes), "batch", "batches"), sizes
        )
        return batches

    def driver(self, batch_id: str) -> BatchDriver:
        with self.ledger:
            limits = self.limits("max_attempts", "max_running_jobs")
            route = self.ledger.read(claims.route_of, batch_id) if len(self.runners) > 1 else DEFAULT_ROUTE
        policy = RetryPolicy(limits.max_attempts, self.pipeline.retry_delay)
        runner = self.runners.get(route, self.runner)  # Its route may have been removed since.
        return BatchDriver(self, self.reconciler, batch_id, policy, limits.max_running_jobs, runner=runner)

    def tidy(self, run: Run, *, seconds: float = USUAL_SECONDS, beside: Iterable[Settings] = ()) -> None:
        """Move or delete what is due. `beside` has the DAG's other pipelines, which may not have run yet."""
        with self.ledger:
            if self.ledger.read(tidying.has_tidying, self.pipeline.name):
                self._review_hand_offs(None)  # Any pipeline's consumers may need these files.
                Tidier(self, run, seconds).tidy(beside)

    def report(self, run: Run) -> Report:
        with self.ledger:
            self.reconciler.own_run(run)
            report = self.ledger.report(self.pipeline.name, run)
        report.tolerance = self.pipeline.tolerance
        return report

    def expect_next_run(self) -> None:
        with self.ledger:
            self.ledger.write(claims.expect_next_run, self.pipeline.name, self.host.next_run_at())

    def collect(
        self, run: Run, consumers: Consumers | None = None, *, most: int | None = None, once: bool = False
    ) -> Report:
        """The report, after which the run's results no longer grow. The consumers can be given `most` of them.

        With `once`, a run that was collected before keeps the results that it had then.
        """
        report = self.report(run)
        with self.ledger:
            self._review_hand_offs(self.pipeline.name)
            self.ledger.write(collect, self.pipeline.name, run, consumers, most, once)
        return report

    def results(self, run: Run) -> dict[int, Finished]:
        """What the run hands on now, by item id."""
        with self.ledger:
            return self.ledger.read(handed_on, self.pipeline.name, run)

    def result_lengths(self, run: Run) -> dict[int, int]:
        """The length of each result that the run hands on now, by item id."""
        with self.ledger:
            return self.ledger.read(lengths_handed_on, self.pipeline.name, run)

    def result(self, run: Run, item: int | tuple[str, str]) -> Finished | None:
        """One of them, by its item's id, or scope and key."""
        with self.ledger:
            return self.ledger.read(one_handed_on, self.pipeline.name, run, item)

    def _owe(self, run: Run, consumers: Consumers) -> None:
        """Record that the run owes its results to the consumers.

        So do runs from before the ledger recorded hand-offs, if their `finished` task never succeeded.
        """
        name = self.pipeline.name
        earlier = self.ledger.read(uncollected_before_debts, name, run)
        cut_off = [each for each in earlier if self.host.never_handed_on(each, consumers)]
        for each in (*cut_off, run):
            self.ledger.write(owe, name, each, consumers)
        if cut_off:
            self._review_hand_offs(name)

    def _review_hand_offs(self, name: str | None) -> None:
        """Ask what became of the results that runs still owe. With no name, in every pipeline."""
        for debt in self.ledger.read(debts, name):
            standing = self.host.hand_off(debt.run, debt.consumers)
            # Another pipeline may run in another Airflow, whose runs would seem deleted from here.
            is_sure = standing is not HandOff.STRANDED or debt.pipeline == self.pipeline.name
            if standing and is_sure and standing != debt.standing:
                self.ledger.write(record_hand_off, debt, standing)

    def run(self, run: Run, supervisor: Supervisor | None = None) -> Report:
        """Every step in turn, in this process."""
        if why := next(filter(None, (each.needs_its_operator for each in self.runners.values())), None):
            raise ConfigError(why)
        supervisor = supervisor or Supervisor()
        try:
            self.discover(run)
            errors = supervisor.launch(self, run)
            if supervisor.tidy_seconds:
                self.tidy(run, seconds=supervisor.tidy_seconds)
            report = self.collect(run)
        finally:
            self.end_run()
        report.problems[:0] = dict.fromkeys(errors)
        return report

    def see_through(self, batches: Iterable[Batch], sleep: Callable[[float], None] = time.sleep) -> list[str]:
        """Run the batches side by side. Returns the errors that ended a wait."""
        # Work in this process holds the others up, so their jobs are launched first.
        drivers = sorted((self.driver(batch.id) for batch in batches), key=lambda each: each.runner.in_task)
        return [str(each) for each in drive(drivers, sleep) if isinstance(each, BatchmapError)]

    def end_run(self) -> None:
        """Give up what the runners started for the run as a whole, such as a cluster."""
        for runner in self.runners.values():
            runner.end_run()

    def gauges(self) -> dict[str, int]:
        with self.ledger, suppress(NotFound):
            return self.ledger.read(gauges, self.pipeline.name)
        return {}

    def batches_of(self, run: Run, route: str) -> list[str]:
        with self.ledger:
            routes = self.ledger.read(claims.routes_of, self.pipeline.name, run)
        return [batch_id for batch_id, its_route in routes.items() if its_route == route]

    def _limits(self, *names: str) -> Limits:
        """The named limits, for the tasks after the claim."""
        return self._resolve(names, self._variables.as_at_the_claim)

    def _claim_limits(self) -> Limits:
        return self._resolve(tuple(each.name for each in fields(Limits)), self._variables.confirmed)

    def _resolve(self, names: tuple[str, ...], variable: Callable[[str], object]) -> Limits:
        return resolve_limits(self.pipeline.name, names, self.pipeline.limits, self.host.conf, variable)

    @cached_property
    def _variables(self) -> Variables:
        return Variables(self.host.variable, self.ledger.read(claims.variables, self.pipeline.name))

    @contextmanager
    def _recording_failure(self, run: Run | None, step: Literal["discovery", "claim"]) -> Iterator[None]:
        _ = self.ledger.id  # An unreachable ledger can record nothing, so do not wait for it twice.
        try:
            yield
        except Exception as error:
            if run:
                # Another kind of error may quote a secret; the task's log has it, masked.
                cause = (
                    str(error)
                    if isinstance(error, BatchmapError)
                    else f"See the {type(error).__name__} in its log."
                )
                with suppress(BatchmapError):
                    self.ledger.write(claims.fail_step, self.pipeline.name, run, step, cause)
            raise


def _capacity(runner: Runner, target: timedelta) -> Capacity:
    seconds = USABLE_SHARE * min(target, runner.timeout or target).total_seconds()
    # Files that run side by side have times that do not add up.
    return Capacity(
        None if runner.task_per_file else seconds,
        runner.room_for_keys(),
        runner.receipts,
        bool(runner.keys_use),
        runner.most_keys(),
    )


def _reprocess_request(conf: Mapping[str, object]) -> str | None:
    """`true`, or any other word: a new word redoes a run that has been reprocessed before."""
    value = next((value for key, value in conf.items() if str(key).strip().lower() == "reprocess"), None)
    text = unquoted(value).lower()
    if text in ("", "none", "null", "false", "no", "off", "0"):
        return None
    return "true" if text in ("yes", "on", "1") else text[:200]
