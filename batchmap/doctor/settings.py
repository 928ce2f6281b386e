"""The ledger, the Variables, and how the limits fit Airflow and the runner."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from batchmap.clouds import commands
from batchmap.errors import BatchmapError, ConfigError, NoSetting, Unavailable
from batchmap.host import Host
from batchmap.ledger import Ledger, NotFound
from batchmap.ledger.queries import health
from batchmap.limits import Limits, resolve_limits
from batchmap.pipeline import Pipeline
from batchmap.records.checks import NO_JOBS, Check, Result
from batchmap.runners.invocation import ITEM_PLACEHOLDER

# Health findings that describe the last run's settings. Doctor checks today's instead.
_CHECKED_AFRESH = ("no-jobs", "clash")
_UPGRADE = "batchmap ledger upgrade --ledger URL"


def check_ledger(pipeline: Pipeline, host: Host) -> Iterator[Check]:
    setting = None
    try:
        url, setting = host.ledger_url(pipeline.ledger)
        with Ledger(url, setting=setting, create=False) as ledger:
            if ledger.file and (problem := _unwritable(ledger.file.parent)):
                yield problem
                return
            condition = ledger.condition()
    except BatchmapError as error:
        # A database that does not answer may well be the right one.
        fix = None if isinstance(error, Unavailable) else error.fix or commands.set_ledger(setting)
        yield Check("ledger", result_of(error, host), str(error), fix)
        return
    location = condition.location
    if condition.missing_grant:
        yield Check(
            "ledger",
            # Current tables work without it, until an upgrade.
            Result.WARNING if condition.is_current else Result.FAILED,
            f"The user of {location} may not create or upgrade tables.",
            shlex.join(["psql", "ADMIN_URL", "-c", condition.missing_grant]),
        )
    elif condition.revision is None:
        yield Check(
            "ledger",
            Result.WARNING,
            f"{location} holds no ledger yet, and the first run creates one. If this pipeline has run before, "
            f"{setting} names the wrong database, and every file would run again.",
            _UPGRADE,
        )
    elif not condition.is_current:
        yield Check(
            "ledger",
            Result.WARNING,
            f"{location} has the older format {condition.revision}. The next run upgrades it; back it up first.",
            _UPGRADE,
        )
    else:
        yield Check(
            "ledger", Result.OK, f"{location}, from {setting}, has the current format {condition.revision}."
        )
    if condition.is_current:
        with ledger, suppress(NotFound):
            found = [each for each in ledger.status(pipeline.name).health if each.code not in _CHECKED_AFRESH]
            with suppress(BatchmapError):  # The source has a check of its own.
                dag_id = host.run.dag_id if host.run else ""
                found += ledger.read(health.clash_with, pipeline.name, dag_id, pipeline.source.spec(host))
            yield from (Check("health", each.result, each.text(), each.fix) for each in found)


def result_of(error: BatchmapError, host: Host) -> Result:
    """The result of a check that raised. A setting that cannot be seen from here may still exist."""
    return Result.UNCHECKED if isinstance(error, NoSetting) and not host.sees_all_settings else Result.FAILED


def check_limits(pipeline: Pipeline, host: Host, named: bool) -> Iterator[Check]:
    asked: list[str] = []

    def variable(key: str) -> object:
        asked.append(key)
        return host.variable(key)

    def set_own(name: str, value: object) -> str:
        """The pipeline's own Variable wins over every other source."""
        return commands.airflow("variables set", f"{pipeline.name}__{name.upper()}", str(value))

    values, problems = {}, []
    for name, default in asdict(Limits()).items():
        try:
            values[name] = getattr(
                resolve_limits(pipeline.name, (name,), pipeline.limits, {}, variable), name
            )
        except ConfigError as error:  # The last Variable that was asked for is the faulty one.
            if name == "max_running_jobs" and asked[-1].endswith("MAX_JOBS_LIMIT"):
                continue  # Its default is at fault, and has been reported.
            problems.append(
                Check(
                    "variables",
                    Result.FAILED,
                    str(error),
                    commands.airflow("variables set", asked[-1], str(default).lower()),
                )
            )
    problems += _misspelt(pipeline.name, host)
    limits = Limits(**values)
    if limits.max_jobs_limit == 0:
        problems.append(
            Check("variables", Result.WARNING, NO_JOBS, set_own("max_jobs_limit", Limits.max_jobs_limit))
        )
    # A route, or a task of its own for each value, may make batches of one whatever the limit is.
    has_larger_batches = (
        "files_per_job" in values and limits.files_per_job > 1 and not (pipeline.routes or named)
    )
    if has_larger_batches and pipeline.runner.needs_batches_of_one:
        problems.append(
            Check(
                "variables",
                Result.FAILED,
                f"The command, args= or env= names {ITEM_PLACEHOLDER}, but FILES_PER_JOB is {limits.files_per_job}.",
                set_own("files_per_job", 1),
            )
        )
    shown = ", ".join(f"{name.upper()}={str(value).lower()}" for name, value in values.items())
    unread = Check("variables", Result.UNCHECKED, f"Unless a Variable that was not read sets them: {shown}")
    yield from problems or [Check("variables", Result.OK, shown) if host.sees_all_settings else unread]
    if host.max_batches is not None and "max_jobs_limit" in values:
        check = _map_length(limits.max_jobs_limit, host.max_batches)
        yield from [check] if host.sees_all_settings or check.result != Result.OK else []


def _unwritable(folder: Path) -> Check | None:
    if os.access(folder, os.W_OK):
        return None
    fix = ["chmod", "u+w"] if os.path.lexists(folder) else ["mkdir", "-p"]
    return Check(
        "ledger",
        Result.FAILED,
        f"The ledger's folder {folder} is missing or read-only.",
        shlex.join([*fix, str(folder)]),
    )


def _misspelt(pipeline: str, host: Host) -> Iterator[Check]:
    for name in asdict(Limits()):
        own = f"{pipeline}__{name.upper()}"
        spellings = {name: name.upper(), f"{pipeline}__{name}": own, f"{pipeline}_{name.upper()}": own}
        for wrong, right in spellings.items():
            if (value := host.variable(wrong)) is not None and host.variable(right) is None:
                yield Check(
                    "variables",
                    Result.WARNING,
                    f"The Variable {wrong} is not read. Its name would have to be {right}.",
                    commands.airflow("variables set", right, str(value)),
                )


def _map_length(wanted: int, allowed: int) -> Check:
    if wanted <= allowed:
        return Check("max_map_length", Result.OK, f"{allowed:,} covers MAX_JOBS_LIMIT.")
    fix = commands.composer("update", f"--update-airflow-configs=core-max_map_length={wanted}")
    return Check(
        "max_map_length",
        Result.FAILED,
        f"MAX_JOBS_LIMIT is {wanted:,}, but Airflow expands at most {allowed:,} tasks, so a run stops there.",
        fix or f"export AIRFLOW__CORE__MAX_MAP_LENGTH={wanted}  # For every Airflow process.",
    )
