"""Reading a DAG file and Airflow's set-up, for `plan`, `doctor` and the admin DAG."""

from __future__ import annotations

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from batchmap.admin import Answer
from batchmap.clouds import commands
from batchmap.doctor import examine
from batchmap.errors import ConfigError
from batchmap.model import Interval, Tick
from batchmap.pipeline import Pipeline
from batchmap.records.checks import Check, Result, summary
from batchmap.tasks import compat
from batchmap.tasks.factories import pipeline_of, pipelines_of
from batchmap.tasks.host import AirflowHost
from batchmap.tasks.waking import waker_among

NOT_READ = (
    "Airflow's database is not set up here, or does not answer, so the Variables and connections in it were "
    "not read. Those in the environment were. The admin DAG's doctor action checks the deployed ones."
)


@cache
def connect() -> bool:
    """Whether Airflow's own database answers. Only then are Variables and connections read from it.

    Airflow would take each failed read for a missing value, and log a traceback.
    """
    try:
        with import_module("airflow.settings").engine.connect() as conn:
            conn.exec_driver_sql("SELECT 1 FROM variable LIMIT 1")
    except Exception:  # Each driver has errors of its own.
        if not compat.AIRFLOW_3:
            configuration = import_module("airflow.configuration")
            configuration.DEFAULT_SECRETS_SEARCH_PATH.remove("airflow.secrets.metastore.MetastoreBackend")
            configuration.secrets_backend_list[:] = configuration.initialize_secrets_backends()
        return False
    # Outside a task, Airflow 3 reads its own database only in a process that says it is a server.
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")
    return True


class Deployed(NamedTuple):
    dag: Any
    pipeline: Pipeline
    deferrable: bool
    named: bool
    # The id of the DAG that wakes this one for the pipeline.
    waker: str | None = None


def pipelines_in(path: str | os.PathLike[str]) -> list[Deployed]:
    """Each pipeline of each DAG in the file."""
    bag = compat.dag_bag(str(Path(path).absolute()))
    for error in bag.import_errors.values():
        raise ConfigError(f"Airflow cannot import {path}: {error.strip().splitlines()[-1]}")
    deployed = []
    for dag in bag.dags.values():
        for pipeline in dict.fromkeys(filter(None, map(pipeline_of, dag.tasks))):
            own = [task for task in dag.tasks if pipeline_of(task) is pipeline]
            named = any(task.python_callable.__name__ == "run_item" for task in own)
            waker = waker_among(bag.dags, dag.dag_id, pipeline)
            deployed.append(
                Deployed(dag, pipeline, bool(waker) or any(map(compat.defers, own)), named, waker)
            )
    if not deployed:
        raise ConfigError(f"{path} has no DAG with batchmap tasks. Give the file that calls tasks.process().")
    return deployed


def scheduled_runs(dag: Any) -> Iterator[tuple[datetime, Interval | None]]:
    """The start and the interval of each run that the scheduler would create for a DAG that has never run."""
    earliest = min(filter(None, [dag.start_date, *(task.start_date for task in dag.tasks)]), default=None)
    return compat.scheduled_runs(dag, earliest, dag.end_date, catchup=dag.catchup)


def terminal_host(dag: Any) -> AirflowHost:
    """This machine's Airflow, for Variables and connections, as the DAG's next run would see it."""
    now, scheduled = datetime.now(UTC), next(scheduled_runs(dag), None)
    interval = (scheduled and scheduled[1]) or Interval(now, now)
    dates = compat.date_variables(Tick(interval.start, interval))
    return AirflowHost(
        {
            **dates,
            **compat.template_helpers(),
            "dag": dag,
            "task": next(filter(pipeline_of, dag.tasks)),
            "dag_run": SimpleNamespace(conf={}, run_type="scheduled" if scheduled else "manual", **dates),
            "ti": SimpleNamespace(dag_id=dag.dag_id),
            "run_id": f"plan__{now.isoformat()}",
            "params": dag.params,
        }
    )


def check_dag_file(dag_file: str | os.PathLike[str], *, in_task: bool = False) -> Answer:
    lines, records, all_checks = [], [], []
    has_database = in_task or connect()
    for deployed in pipelines_in(dag_file):
        host = terminal_host(deployed.dag)
        host.sees_all_settings = has_database
        checks = [
            *([] if has_database else [Check("airflow", Result.UNCHECKED, NOT_READ)]),
            *examine(deployed.pipeline, host, named=deployed.named, beside=pipelines_of(deployed.dag)),
            _triggerer(deployed.deferrable, in_task, has_database),
            *([_waker(deployed.waker, deployed.dag, in_task, has_database)] if deployed.waker else []),
        ]
        about = {"dag": deployed.dag.dag_id, "pipeline": deployed.pipeline.name}
        lines += [
            f"Pipeline {about['pipeline']} in DAG {about['dag']}",
            *(line for check in checks for line in check.lines()),
        ]
        records += [about | check.facts() for check in checks]
        all_checks += checks
    return Answer([*lines, summary(all_checks)], records, not any(check.blocks for check in all_checks))


def _triggerer(is_needed: bool, in_task: bool, has_database: bool) -> Check:
    if not is_needed:
        return Check("triggerer", Result.OK, "No task defers.")
    start = commands.start_triggerer()
    if not has_database:
        return Check("triggerer", Result.UNCHECKED, "Tasks defer, so Airflow needs a triggerer.", start)
    if in_task and compat.AIRFLOW_3:  # There a task cannot read Airflow's own database.
        return Check(
            "triggerer",
            Result.UNCHECKED,
            "Tasks defer, and a task cannot see the triggerer. If Airflow's home page shows none, start one.",
            start,
        )
    from airflow.api.common.airflow_health import get_airflow_health

    if get_airflow_health()["triggerer"]["status"] == "healthy":
        return Check("triggerer", Result.OK, "A triggerer is running.")
    return Check(
        "triggerer",
        Result.FAILED,
        "Tasks defer, but no triggerer is running, so they would wait for ever.",
        start,
    )


def _waker(waker: str, dag: Any, in_task: bool, has_database: bool) -> Check:
    unpause = commands.airflow("dags unpause", waker)
    can_tell = has_database and not (in_task and compat.AIRFLOW_3)
    paused = compat.is_paused(waker) if can_tell else None
    if paused:
        return Check(
            "waker", Result.WARNING, f"The DAG {waker} is paused, so files wait for a scheduled run.", unpause
        )
    if dag.max_active_runs == 1:
        return Check(
            "waker",
            Result.WARNING,
            f"{dag.dag_id} has max_active_runs=1, so one long job holds up every new file. Raise it.",
        )
    if paused is None:
        why = "Airflow has not read" if can_tell else "This check cannot see the state of"
        return Check("waker", Result.UNCHECKED, f"{why} the DAG {waker}. It must not be paused.", unpause)
    return Check("waker", Result.OK, f"The DAG {waker} is not paused.")
