"""Every difference between Airflow 2.11 and 3 that concerns DAGs and tasks, and the names to import."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from airflow import __version__
from airflow.exceptions import AirflowRescheduleException

from batchmap.host import NO_SUCH_TASK
from batchmap.model import Interval, Run, TaskRef, Tick

AIRFLOW_3 = not __version__.startswith("2.")
DEFERRED_TASKS_COUNT_AS_ACTIVE = not __version__.startswith(("2.", "3.0.", "3.1."))

if TYPE_CHECKING or AIRFLOW_3:
    from airflow.providers.common.compat.sdk import (
        AirflowFailException,
        AirflowNotFoundException,
        AirflowSkipException,
        Stats,
        conf,
    )
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.sdk import (
        DAG,
        Asset,
        BaseHook,
        BaseOperator,
        BaseOperatorLink,
        Param,
        TaskGroup,
        Variable,
        get_current_context,
        task,
    )
    from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory
    from airflow.sdk.definitions.mappedoperator import MappedOperator
    from airflow.sdk.definitions.xcom_arg import MapXComArg, PlainXComArg, XComArg
    from airflow.sdk.execution_time.context import ConnectionAccessor, VariableAccessor
    from airflow.sdk.execution_time.xcom import XCom
else:
    from airflow import DAG
    from airflow.configuration import conf
    from airflow.datasets import Dataset as Asset
    from airflow.decorators import task
    from airflow.decorators.base import DecoratedOperator, task_decorator_factory
    from airflow.exceptions import AirflowFailException, AirflowNotFoundException, AirflowSkipException
    from airflow.hooks.base import BaseHook
    from airflow.models import BaseOperator, Variable, XCom
    from airflow.models.baseoperatorlink import BaseOperatorLink
    from airflow.models.mappedoperator import MappedOperator
    from airflow.models.param import Param
    from airflow.models.xcom_arg import MapXComArg, PlainXComArg, XComArg
    from airflow.operators.empty import EmptyOperator
    from airflow.operators.python import get_current_context
    from airflow.stats import Stats
    from airflow.utils.context import ConnectionAccessor, VariableAccessor
    from airflow.utils.task_group import TaskGroup

log = logging.getLogger(__name__)


def variable(name: str) -> object:
    return Variable.get(name, None)  # The default's keyword differs; its position does not.


def connection(conn_id: str) -> Any | None:
    """Airflow reports a look-up that failed as "not defined", so it is asked twice."""
    for _ in range(2):
        with suppress(AirflowNotFoundException):
            return BaseHook.get_connection(conn_id)
    return None


def suspensions() -> tuple[type[BaseException], ...]:
    """What a task raises to give up its worker and go on later."""
    names = ("TaskDeferred", "AirflowRescheduleException")
    return tuple(_first_of(f"airflow.sdk.exceptions:{name}", f"airflow.exceptions:{name}") for name in names)


def redacted(text: str) -> str:
    """As Airflow would log it."""
    masker = "airflow.sdk._shared.secrets_masker" if AIRFLOW_3 else "airflow.utils.log.secrets_masker"
    return str(import_module(masker).redact(text))


@contextmanager
def cosmetic(action: str) -> Iterator[None]:
    """Around what only informs people and reaches into Airflow's internals. It must never stop a run."""
    try:
        yield
    except Exception as error:
        log.warning("Could not %s, which does not affect the run: %s", action, type(error).__name__)


@cosmetic("label the task")
def show_label(ti: Any, task: TaskRef, label: str) -> None:
    """Name a mapped task now. Airflow would wait until the task has ended."""
    ti.rendered_map_index = label
    if AIRFLOW_3:
        from airflow.sdk.execution_time import comms, task_runner

        if hasattr(comms, "SetRenderedMapIndex"):  # Early releases of Airflow 3 have no such message.
            task_runner.SUPERVISOR_COMMS.send(comms.SetRenderedMapIndex(rendered_map_index=label))
        return
    with _own_session() as session, session.begin():
        session.query(type(ti)).filter_by(**task._asdict()).update({"rendered_map_index": label})


def keep_label_as_text(context: Any, label: Callable[[], str]) -> None:
    """In a DAG that renders native objects, Airflow 2 reads a mapped task's name as a Python literal."""
    if not AIRFLOW_3 and context["dag"].render_template_as_native_obj:
        context["batchmap_quoted_label"] = lambda: repr(label())
        context["map_index_template"] = "{{ batchmap_quoted_label() }}"


def task_state(task: TaskRef) -> str | None:
    return next(
        iter(task_states(Run(task.run_id, task.dag_id), task.task_id, map_index=task.map_index)), NO_SUCH_TASK
    )


def task_states(run: Run, task_id: str, **index: Any) -> set[str | None]:
    """Of all the task's instances, or of the one with a `map_index`."""
    if AIRFLOW_3:
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        states = RuntimeTaskInstance.get_task_states(
            run.dag_id, task_ids=[task_id], run_ids=[run.id], **index
        )
        return set(states.get(run.id, {}).values())
    from airflow.models.taskinstance import TaskInstance

    with _own_session() as session:
        rows = session.query(TaskInstance.state).filter_by(
            dag_id=run.dag_id, run_id=run.id, task_id=task_id, **index
        )
        return {row.state for row in rows}


def branch_choice(run: Run, task_id: str) -> dict[str, list[str]]:
    """The tasks that a branch `followed`, or that a short circuit `skipped`. Empty for any other task."""
    where: dict[str, Any] = {
        "key": "skipmixin_key",
        "dag_id": run.dag_id,
        "run_id": run.id,
        "task_id": task_id,
    }
    if AIRFLOW_3:
        return XCom.get_one(**where) or {}
    with _own_session() as session:
        return XCom.get_one(**where | {"session": session}) or {}


def is_executing() -> bool:
    """False where Airflow renders a task's arguments only to show them."""
    try:
        get_current_context()
    except Exception:  # Its kind differs by version.
        return False
    return True


def expanded_arguments(task: Any) -> Any:
    """What a mapped task's `expand()` or `expand_kwargs()` was given."""
    return getattr(task, "op_kwargs_expand_input", task.expand_input).value


def count_runs(dag_id: str, states: list[str], run_id: str | None = None) -> int:
    """How many of the DAG's runs are in those states. A trigger may ask too."""
    if AIRFLOW_3:
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        return RuntimeTaskInstance.get_dr_count(dag_id, run_ids=[run_id] if run_id else None, states=states)
    from airflow.models.dagrun import DagRun

    key = {"dag_id": dag_id} | ({"run_id": run_id} if run_id else {})
    with _own_session() as session:
        return int(session.query(DagRun.id).filter_by(**key).filter(DagRun.state.in_(states)).count())


def start_run(dag_id: str, run_id: str, date: datetime) -> None:
    """What `TriggerDagRunOperator` does, which on Airflow 3 would also end the task."""
    if AIRFLOW_3:
        from airflow.sdk.execution_time import comms, task_runner

        task_runner.SUPERVISOR_COMMS.send(
            comms.TriggerDagRun(dag_id=dag_id, run_id=run_id, logical_date=date)
        )
        return
    trigger_dag = resolve_name("airflow.api.common.trigger_dag:trigger_dag")
    trigger_dag(dag_id, run_id, execution_date=date, replace_microseconds=False)


def is_paused(dag_id: str) -> bool | None:
    """None if Airflow has not seen the DAG. It reads Airflow's database, which a task of Airflow 3 may not."""
    from airflow.models.dag import DagModel

    with _own_session() as session:
        paused: bool | None = session.query(DagModel.is_paused).filter_by(dag_id=dag_id).scalar()
    return paused


def current_dag() -> Any:
    """That of the `with` block around the call, if any."""
    newer = "airflow.sdk.definitions._internal.contextmanager:DagContext"
    return _first_of(newer, "airflow.models.dag:DagContext").get_current_dag()


def pool_slots(name: str, *, deferred: bool) -> int | None:
    """The pool's size, where it limits such a task and a task can read it."""
    if AIRFLOW_3:
        return None
    from airflow.models.pool import Pool

    with _own_session() as session:
        pool = session.query(Pool.slots, Pool.include_deferred).filter_by(pool=name).first()
    return int(pool.slots) if pool and pool.slots > 0 and (pool.include_deferred or not deferred) else None


def defers_by_default() -> bool:
    defaults = getattr(current_dag(), "default_args", {})
    return bool(
        defaults.get("deferrable", conf.getboolean("operators", "default_deferrable", fallback=False))
    )


def defers(task: Any) -> bool:
    """A mapped task keeps its operator's arguments aside until it runs."""
    return bool(getattr(task, "partial_kwargs", vars(task)).get("deferrable"))


def dag_bag(path: str) -> Any:
    kind = _first_of("airflow.dag_processing.dagbag:DagBag", "airflow.models.dagbag:DagBag")
    has_examples = "include_examples" in inspect.signature(kind).parameters
    return kind(path, safe_mode=False, **{"include_examples": False} if has_examples else {})


def scheduled_runs(
    dag: Any, earliest: datetime | None, latest: datetime | None, *, catchup: bool
) -> Iterator[tuple[datetime, Interval | None]]:
    """When each run that the scheduler would create starts, and its data interval."""
    import pendulum
    from airflow.timetables.base import TimeRestriction

    timetable, last = _timetable_of(dag), None
    restriction = TimeRestriction(earliest and pendulum.instance(earliest), latest, catchup)  # type: ignore[arg-type]
    while info := timetable.next_dagrun_info(last_automated_data_interval=last, restriction=restriction):
        yield info.run_after, info.data_interval and Interval(*info.data_interval)
        if info.data_interval in (None, last):
            return
        last = info.data_interval


def date_variables(tick: Tick) -> dict[str, Any]:
    """What a run at that tick would give its templates. Airflow 3 has only some of them."""
    import pendulum

    date, start, end = (
        pendulum.instance(each).in_timezone("UTC")
        for each in (tick.date, *(tick.interval or [tick.date] * 2))
    )
    length, day = timedelta(seconds=end.timestamp() - start.timestamp()), timedelta(days=1)
    variables: dict[str, Any] = {
        "logical_date": date,
        "execution_date": date,
        "prev_execution_date": date - length,
        "next_execution_date": end,
        "run_after": end,
        "data_interval_start": start,
        "data_interval_end": end,
        "prev_data_interval_start_success": start - length,
        "prev_data_interval_end_success": start,
        "ts": date.isoformat(),
        "ts_nodash": f"{date:%Y%m%dT%H%M%S}",
        "ts_nodash_with_tz": f"{date:%Y%m%dT%H%M%S%z}",
    }
    days = {"": date, "prev_": date - length, "next_": end, "yesterday_": date - day, "tomorrow_": date + day}
    for name, moment in days.items():
        variables |= {f"{name}ds": f"{moment:%Y-%m-%d}", f"{name}ds_nodash": f"{moment:%Y%m%d}"}
    return variables


def _timetable_of(dag: Any) -> Any:
    """From 3.2, a DAG's timetable only describes the one that the scheduler calculates with."""
    if hasattr(dag.timetable, "next_dagrun_info"):
        return dag.timetable
    return resolve_name("airflow.serialization.encoders:coerce_to_core_timetable")(dag.timetable)


def template_helpers() -> dict[str, Any]:
    """The template variables that are the same in every run."""
    return {
        "macros": _first_of("airflow.sdk.execution_time.macros", "airflow.macros"),
        "var": {
            "value": VariableAccessor(deserialize_json=False),
            "json": VariableAccessor(deserialize_json=True),
        },
        "conn": ConnectionAccessor(),
    }


def _first_of(newer: str, older: str) -> Any:
    try:
        return resolve_name(newer)
    except (ImportError, AttributeError):
        return resolve_name(older)


def _own_session() -> Any:
    """Closing the thread's shared session would detach the running task's objects."""
    from airflow import settings

    return settings.Session.session_factory()  # type: ignore[union-attr]
