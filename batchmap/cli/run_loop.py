"""The runs of one `batchmap run`, with a progress bar and a clean Ctrl-C."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from batchmap.admin import Answer
from batchmap.admin.cancel import live_executions, stop
from batchmap.cli.options import say
from batchmap.core.steps import Steps, Supervisor
from batchmap.core.tidying import USUAL_SECONDS
from batchmap.errors import BatchmapError
from batchmap.host import Host, own_run
from batchmap.ledger.queries import history
from batchmap.ledger.queries.outlook import outlook_of
from batchmap.ledger.work import launches
from batchmap.limits import Limits, parse_limit
from batchmap.model import Fate, Outcome, Run
from batchmap.pipeline import Pipeline
from batchmap.records.status import Status
from batchmap.report import Report
from batchmap.text import count

_SECONDS_TO_STOP = 30
_REFRESH_SECONDS = 0.5
# The ledger hears of a job's files when it ends, and the folder is listed again only after that.
_SECONDS_A_JOB = 120
_MOST_FILES = 1000


class RunLoop(Supervisor):
    def __init__(self, pipeline: Pipeline, drain: bool) -> None:
        self.interrupted = False
        self._pipeline = pipeline
        self._name = pipeline.name
        self._drain = drain
        self._ledger = pipeline.steps().ledger
        self._given_size = pipeline.limits["files_per_job"]
        jobs = pipeline.limits["max_jobs_limit"]
        self._most_jobs = (
            Limits.max_jobs_limit if jobs is None else parse_limit("max_jobs_limit", jobs, "--max-jobs")
        )
        self._reports: dict[Run, Report] = {}
        self._errors: list[str] = []
        self._refreshed = 0.0
        # Of the latest run: its jobs, times the seconds for which they ran side by side.
        self._job_seconds = 0.0
        console = Console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._bar = Progress(
            "files", *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("", total=None)

    @property
    def ok(self) -> bool:
        return not (self.interrupted or self._errors) and all(each.ok for each in self._reports.values())

    def work(self) -> None:
        counts = self._ledger.counts(self._name)
        if self._drain and self._pipeline.start_from is None and sum(counts.values()) == counts["pending"]:
            self._pipeline.start_from = "all"  # To ask for draining is to ask for the whole backlog.
        with self._ledger, self._bar, _on_stop_signal(signal.default_int_handler):
            try:
                self._repeat()
            except KeyboardInterrupt:  # Between runs, or a second Ctrl-C. The next run picks up what is left.
                self.interrupted = True
        # A later run may have finished what an earlier one left.
        for run, report in list(self._reports.items())[:-1]:
            if not report.ok:
                self._reports[run] = self._ledger.report(self._name, run)

    def launch(self, steps: Steps, run: Run) -> list[str]:
        status = self._ledger.status(self._name)
        self._pipeline.limits["files_per_job"] = (
            self._job_size(status) if self._given_size is None else self._given_size
        )
        # From here a signal is only noted, and acted on between steps, so that no launch is cut in half.
        with _on_stop_signal(self._note_signal):
            batches = steps.claim(run)
            earlier = sum(each.done + each.gone for each in self._reports.values())
            claimed = sum(len(batch.items) for batch in batches)
            self._bar.update(
                self._task,
                completed=earlier,
                total=earlier + max(claimed, _ready(status) if self._drain else 0),
            )
            started = time.monotonic()
            with suppress(KeyboardInterrupt):
                self._errors = steps.see_through(batches, lambda s: self._wait(s, steps, run, earlier))
        self.tidy_seconds = math.inf if self._drain and claimed >= _ready(status) else USUAL_SECONDS
        if self.interrupted:
            self.tidy_seconds = None
            say("Stopping the jobs. Press Ctrl-C again to leave without waiting.", err=True)
            with steps.ledger as ledger:
                stop(ledger, steps.reconciler, live_executions(ledger, self._name, run.id), _SECONDS_TO_STOP)
        self._job_seconds = len(batches) * (time.monotonic() - started)
        return self._errors

    def answer(self) -> Answer:
        counts, runs = self._ledger.counts(self._name), [each.summary() for each in self._reports.values()]
        return Answer(
            self._lines(counts),
            {
                "pipeline": self._name,
                "ok": self.ok,
                "interrupted": self.interrupted,
                "runs": runs,
                "counts": counts,
            },
            self.ok,
        )

    def _job_size(self, status: Status) -> int:
        """It starts small, so that a wrong command shows on a few files, and grows with the pace of those that work."""
        # A timeout is for a whole job, and was chosen for a small one.
        may_grow = self._job_seconds and self._pipeline.runner.timeout is None and not status.broken_since
        pace = next(reversed(self._reports.values())).done / self._job_seconds if may_grow else 0
        most = min(max(int(pace * _SECONDS_A_JOB), Limits.files_per_job), _MOST_FILES)
        # No more than a fair share, or some of the jobs allowed would have nothing to do.
        return (
            min(most, math.ceil(_ready(status) / self._most_jobs))
            if _ready(status) > 0 and self._most_jobs
            else most
        )

    def _lines(self, counts: dict[str, int]) -> list[str]:
        reports = list(self._reports.values())
        now = ", ".join(f"{number:,} {state}" for state, number in counts.items() if number) or "no files"
        if self.interrupted:
            return [f"{self._name}: interrupted, with {now}. Run the same command to go on."]
        troubles = [line for each in reports if not each.ok for line in (*each.problems, *each.details())]
        overall = (
            f"{self._name}: {'ok' if self.ok else 'FAILED'} after {count(len(reports), 'run')}. Now {now}."
        )
        lines = [
            reports[0].headline if len(reports) == 1 else overall,
            *list(dict.fromkeys([*self._errors, *troubles]))[:20],
        ]
        status = self._ledger.status(self._name)
        lines += [warning for warning in status.warnings() if warning not in lines]
        if waiting := status.backing_off + status.put_off:
            lines.append(
                f"{count(waiting, 'file')} must wait before a retry. `batchmap requeue` ends the wait."
            )
        if not self._drain and _ready(status):
            lines.append(
                f"{count(_ready(status), 'more file')} could run now. Repeat the command, or add --drain."
            )
        return lines

    def _repeat(self) -> None:
        if self._drain:
            self._wait_for_orphans()
        before: Status | None = None
        idle_runs = 0
        while True:
            run = own_run()
            report = self._reports[run] = self._pipeline.steps(Host(run)).run(run, self)
            if self.interrupted or self._errors or not self._drain:
                return
            if not report.claimed:
                if report.ok and self._waited_for_a_slot():
                    continue
                return
            after = self._ledger.status(self._name)
            cancelled = any(
                each.outcome == Outcome.CANCELLED
                for each in self._ledger.read(history.timeline, self._name, run.id)
            )
            outage_goes_on = before and before.broken_since and after.broken_since
            # Some failures use no attempts and have no back-off, and would go round for ever.
            is_idle = before and (before.counts, before.backing_off) == (after.counts, after.backing_off)
            idle_runs = idle_runs + 1 if is_idle else 0
            stuck = after.limits and idle_runs > 2 * after.limits.max_attempts
            if cancelled or outage_goes_on or stuck or not _ready(after):
                return
            before = after

    def _wait_for_orphans(self) -> None:
        """A killed command's jobs go on. Their files are not drained yet, and more jobs would be too many."""
        steps = self._pipeline.steps()

        def any_left() -> bool:
            return any(
                not (each.execution.outcome or each.problem) and steps.host.run_has_ended(each.run)
                for each in self._ledger.read(launches.open_executions, self._name)
            )

        with steps.ledger:
            if any_left():  # They may have ended since.
                steps.reconciler.everything()
            if any_left():
                say("Waiting for the jobs of an earlier run. `batchmap cancel` stops them.", err=True)
                _reconcile_while(steps, any_left)

    def _waited_for_a_slot(self) -> bool:
        """False unless other runs hold every slot while files are ready."""
        steps, status = self._pipeline.steps(), self._ledger.status(self._name)
        cap = status.limits.max_running_jobs if status.limits and status.limits.max_jobs_limit else None

        def is_full() -> bool:
            outlook = self._ledger.read(outlook_of, self._name, (), None)
            return cap is not None and outlook.slots_taken >= cap and not outlook.paused

        if not (_ready(status) and is_full()):
            return False
        say("Waiting for a slot: other runs have as many jobs as --max-jobs allows.", err=True)
        with steps.ledger as ledger:
            _reconcile_while(
                steps,
                lambda: (
                    is_full()
                    and not any(each.problem for each in ledger.read(launches.open_executions, self._name))
                ),
            )
        return not is_full()

    def _wait(self, seconds: float, steps: Steps, run: Run, earlier: int) -> None:
        if not self._bar.disable and time.monotonic() > self._refreshed + _REFRESH_SECONDS:
            self._bar.update(self._task, completed=earlier + self._finished(steps, run))
            self._refreshed = time.monotonic()
        time.sleep(seconds)
        if self.interrupted:
            raise KeyboardInterrupt

    def _finished(self, steps: Steps, run: Run) -> int:
        """The ledger hears of a file only when its job ends, so the live jobs' receipts count too."""
        report = self._ledger.report(self._name, run)
        finished = report.done + report.gone
        for each in live_executions(self._ledger, self._name, run.id):
            with suppress(BatchmapError):
                staging = steps.runner.staging_for(each.execution.token)
                verdicts = staging.read_receipts(each.execution.item_count, contents=False).results.values()
                finished += sum(verdict.fate in (Fate.DONE, Fate.GONE) for verdict in verdicts)
        return finished

    def _note_signal(self, *_: object) -> None:
        self.interrupted = True


def _reconcile_while(steps: Steps, must_wait: Callable[[], bool]) -> None:
    while must_wait():
        time.sleep(_REFRESH_SECONDS)
        steps.reconciler.everything()


def _ready(status: Status) -> int:
    return status.backlog_files - status.backing_off - status.put_off


@contextmanager
def _on_stop_signal(action: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = {number: signal.signal(number, action) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
