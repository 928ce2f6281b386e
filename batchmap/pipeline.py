"""What to process, where, and within which limits."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from batchmap.errors import ConfigError
from batchmap.host import Host, own_run
from batchmap.limits import parse_limit
from batchmap.model import DEFAULT_ROUTE, NAME, Batch, Discovery, Run, check_name
from batchmap.policy.tolerance import Tolerance
from batchmap.runners.base import Runner
from batchmap.sources.base import Source
from batchmap.sources.items import Items
from batchmap.sources.results import Results
from batchmap.text import unquoted
from batchmap.text.times import Duration, Moment, parse_duration, parse_moment

if TYPE_CHECKING:
    from batchmap.core.steps import Steps
    from batchmap.policy.definition import Condition
    from batchmap.report import Report


class Route:
    """Takes the items that meet all its conditions. An item goes to the first route that takes it.

    Args:
        runner: By default the pipeline's own.
        min_size: Such as "1GB".
        max_size: Such as "10MB".
        match: A glob for the end of the key, such as `*.mov` or `raw/**`.
        operator_arguments: For this route's `run_batch` task, such as `queue=` and `pool=`.
    """

    def __init__(
        self,
        runner: Runner | None = None,
        *,
        min_size: int | str | None = None,
        max_size: int | str | None = None,
        match: str | None = None,
        **operator_arguments: Any,
    ) -> None:
        from batchmap.policy.definition import Condition

        if min_size is None and max_size is None and not match:
            raise ConfigError(
                "A Route needs min_size=, max_size= or match=. The rest goes to the pipeline's runner."
            )
        if not isinstance(runner, Runner | None):
            raise ConfigError("A Route's first argument must be a runner, such as CloudRun(...).")
        self.runner = runner
        self.condition = Condition(_size(min_size, "min_size=") or 0, _size(max_size, "max_size="), match)
        self.operator_arguments = operator_arguments


class Pipeline:
    """A source, a runner and their limits. Building one does no I/O.

    Args:
        name: Identifies the pipeline in the ledger. Under another name, every file is new.
        source: Where items come from, such as `Files`.
        runner: Where batches run, such as `CloudRun` or `Local`.
        ledger: A database URL. Otherwise the Airflow connection `batchmap_ledger`, then `BATCHMAP_LEDGER`,
            then (outside Airflow only) `batchmap.db` in the current folder.
        files_per_job: The most items in a job.
        max_jobs_limit: The most batches in one run. 0 pauses launching.
        max_running_jobs: The most live executions across all runs, or "none". By default `max_jobs_limit`.
        max_bytes_per_job: The most bytes in a job, such as "10GB". A larger file goes alone.
        max_attempts: How often an item may be at fault before it is `failed`.
        retry_delay: How long an item waits after its first failure. It doubles with each attempt.
        tolerate: How many files, or what share such as "5%", may stay unfinished in a green run.
        start_from: Skip the files that are older than this age or time at the first listing,
            or "all" to process any backlog.
        lease: How long a batch may wait for its task before a later run takes its files.
        routes: Other runners, queues or pools for some items, by name. All share one `max_jobs_limit`.
        target_duration: Give a job no more work than fits this time and its runner's timeout, judging
            by how long earlier files took. `files_per_job` stays the most.
        fair_by: With "folder", the folders just below the pattern's fixed part take turns, so that one's
            backlog does not hold the others up. Otherwise the oldest files go first.
        max_wait: A run is red while a file has waited longer than this, unless its priority is low.
        release: Recorded with each attempt, so that its files can be selected later. Any text of up to 500
            characters, or a template. By default the job's image, on Cloud Run and Cloud Batch.
            A new release reruns nothing.
    """

    def __init__(
        self,
        name: str,
        *,
        source: Source,
        runner: Runner,
        ledger: str | None = None,
        files_per_job: int | str | None = None,
        max_jobs_limit: int | str | None = None,
        max_running_jobs: int | str | None = None,
        max_bytes_per_job: int | str | None = None,
        max_attempts: int | str | None = None,
        retry_delay: Duration = timedelta(minutes=5),
        tolerate: float | str = 0,
        start_from: Moment | None = None,
        lease: Duration = timedelta(hours=6),
        routes: Mapping[str, Route] | None = None,
        target_duration: Duration | None = None,
        fair_by: str | None = None,
        max_wait: Duration | None = None,
        release: str | None = None,
    ) -> None:
        check_name(name)
        if not isinstance(source, Source):
            raise ConfigError(f"source= is {source!r}. Give a source, such as Files('gs://bucket/**/*.mp4').")
        if isinstance(source, Results) and source.name == name:
            raise ConfigError(f"{name} would take its own results. Give Results() the pipeline before it.")
        if not isinstance(runner, Runner):
            raise ConfigError("runner= must be a runner, such as CloudRun(...) or Local([...]).")
        if not isinstance(ledger, str | None):
            raise ConfigError("ledger= must be a URL, such as 'sqlite:///ledger.db'.")
        self.name = name
        self.source = source
        self.runner = runner
        self.ledger = ledger
        self.limits = {
            "files_per_job": files_per_job,
            "max_jobs_limit": max_jobs_limit,
            "max_running_jobs": max_running_jobs,
            "max_bytes_per_job": max_bytes_per_job,
            "max_attempts": max_attempts,
        }
        for limit, value in self.limits.items():
            if value is not None:
                parse_limit(limit, value, f"{limit}= (the limit {limit.upper()})")
        self.retry_delay = parse_duration(retry_delay, "retry_delay=")
        self.tolerance = Tolerance.parse(tolerate)
        self.start_from = _checked_start(start_from)
        self.lease = parse_duration(lease, "lease=")
        self.target_duration = parse_duration(target_duration or 0, "target_duration=")
        self.fair_by = _checked_fairness(fair_by, source)
        self.max_wait = None if max_wait is None else parse_duration(max_wait, "max_wait=")
        self.release = None if release is None else _checked_release(release)
        # `tasks.waker` sets it to its DAG's `max_active_runs`.
        self.woken_runs = 1
        self.routes = dict(routes or {})
        if not all(isinstance(route, Route) and NAME.fullmatch(key) for key, route in self.routes.items()):
            raise ConfigError(
                "routes= must map short names to routes, such as {'large': Route(min_size='1GB')}."
            )

    def __repr__(self) -> str:
        return f"Pipeline({self.name!r}, source={self.source!r}, runner={self.runner!r})"

    def discover(self, run_id: str | None = None) -> Discovery:
        """Settle the jobs of earlier runs, then record what is new. `.new` is how many items became pending."""
        return self.steps().discover(Run(run_id) if run_id else None)

    def claim(self, run_id: str) -> list[Batch]:
        """Cut the next pending items into batches. The same id gets the same batches again."""
        return self.steps().claim(Run(run_id))

    def run(self, run_id: str | None = None) -> Report:
        """One whole run, with its jobs side by side. Failed files and jobs are in the report, not raised."""
        run = own_run(run_id)
        return self.steps(Host(run)).run(run)

    @property
    def runners(self) -> dict[str, Runner]:
        """By route. The pipeline's own comes first."""
        by_route = {name: route.runner or self.runner for name, route in self.routes.items()}
        return {DEFAULT_ROUTE: self.runner, **by_route}

    @property
    def conditions(self) -> dict[str, Condition]:
        return {name: route.condition for name, route in self.routes.items()}

    def steps(self, host: Host | None = None) -> Steps:
        from batchmap.core.steps import Steps

        return Steps(self, host or Host())


def _checked_fairness(fair_by: str | None, source: Source) -> str | None:
    word = "" if fair_by is None else unquoted(fair_by).lower()
    if word not in ("", "folder"):
        raise ConfigError(f"fair_by= is {fair_by!r}. Give 'folder', or leave it out for oldest first.")
    if word and isinstance(source, Items):
        raise ConfigError("fair_by='folder' needs a pattern, and Items is a list of values. Leave it out.")
    return word or None


def _checked_release(release: str) -> str:
    from batchmap.selection import checked_release

    return checked_release(release)


def _checked_start(start_from: Moment | None) -> Moment | None:
    if isinstance(start_from, str) and start_from.strip().lower() == "all":
        return "all"
    if start_from is not None:
        parse_moment(start_from, "start_from=", datetime.now(UTC))
    return start_from


def _size(value: int | str | None, setting: str) -> int | None:
    return None if value is None else parse_limit("max_bytes_per_job", value, setting)
