"""A small DAG beside a pipeline's own, which starts a run of that one whenever it would have work."""

from __future__ import annotations

import logging
import re
import time
from collections import ChainMap
from collections.abc import Container
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any

from batchmap.errors import ConfigError
from batchmap.pipeline import Pipeline
from batchmap.policy.waking import Pacing
from batchmap.sources.files import Files
from batchmap.sources.patterns import DATE_VARIABLE
from batchmap.sources.results import Results
from batchmap.tasks import compat
from batchmap.tasks.factories import check_pipeline, pipeline_of
from batchmap.tasks.host import LEDGER_CONNECTION, AirflowHost
from batchmap.tasks.operators import Calling, as_task

log = logging.getLogger(__name__)

# A run of the waker ends about this often, so that it follows edits and its log stays short.
_RUN_SECONDS = 3600
_PASSWORD = re.compile(r"://[^/@]*:.*@|password=", re.IGNORECASE)
_DATED = (
    "A waker cannot start runs of {name}: its source depends on the run's date, and a run that is woken has no "
    "interval of its own. Use Files() with a pattern that covers every date, or remove tasks.waker()."
)
_ABOUT = """\
Starts a run of `{dag_id}` when the pipeline `{name}` has files to do and a free slot.

Its task is deferred nearly all the time, and holds no worker slot. While this DAG is paused, `{dag_id}` runs
only on its schedule.
"""


def waker(pipeline: Pipeline, dag: compat.DAG | None = None, **operator_arguments: Any) -> compat.DAG:
    """Start a run of the DAG when files or `Results` arrive, and while a backlog waits and a slot is free.

    It adds a DAG that waits in the triggerer, named `<dag_id>_<pipeline>_waker`, or `<dag_id>_waker` if the
    two names are the same. The woken DAG keeps its own schedule.
    Without `events=` on `Files`, only that schedule finds new files, and the waker works off the backlog.

    Args:
        dag: The DAG that has the pipeline's tasks. By default that of the `with` block around the call.
        operator_arguments: For the waker's one task, such as `queue`.
    """
    woken: Any = dag or compat.current_dag()
    if not isinstance(woken, compat.DAG):
        raise ConfigError(
            "tasks.waker() needs the DAG to wake. Call it inside that DAG's `with` block, or pass dag=."
        )
    _check_can_be_woken(check_pipeline(pipeline))
    pipeline.woken_runs = woken.max_active_runs

    def wait(event: dict[str, Any] | None = None) -> object:
        """Start a run if the trigger asks for one, and wait for the next."""
        return _wake_and_wait(pipeline, woken, event or {})

    inherited = {name: woken.default_args[name] for name in {"owner", "queue"} & set(woken.default_args)}
    # The next run starts as soon as this one fails, so only retries slow a failing waker down.
    defaults = {"retries": 10, "retry_delay": timedelta(minutes=1), "do_xcom_push": False}
    with compat.DAG(
        _own_id(woken.dag_id, pipeline.name),
        schedule="@continuous",
        start_date=datetime(2020, 1, 1, tzinfo=UTC),
        catchup=False,
        max_active_runs=1,
        is_paused_upon_creation=False,
        tags=sorted({"batchmap", *(woken.tags or ())}),
        access_control=woken.access_control,
        doc_md=_ABOUT.format(dag_id=woken.dag_id, name=pipeline.name),
    ) as own:
        # Named, because a task would otherwise join a TaskGroup that is open in the other DAG.
        inside = {"dag": own, "task_group": own.task_group}
        as_task(wait, WakerOperator, inherited | defaults | operator_arguments | inside)()
    return own


def waker_among(dag_ids: Container[str], dag_id: str, pipeline: Pipeline) -> str | None:
    own = _own_id(dag_id, pipeline.name)
    return own if own in dag_ids else None


class _Deferring(Calling):
    """Here the callable returns the trigger to wait for, or None to end."""

    def execute(self, context: Any) -> None:
        self.resume(context)

    def resume(self, context: Any, event: dict[str, Any] | None = None) -> None:
        """Airflow stores this method's name with a deferred task."""
        if trigger := self.python_callable(event):
            self.defer(trigger=trigger, method_name="resume")


class WakerOperator(compat.DecoratedOperator, _Deferring):
    """Its name is stored with the waker's DAG."""


def _wake_and_wait(pipeline: Pipeline, dag: Any, event: dict[str, Any]) -> object:
    context: Any = compat.get_current_context()
    pacing = Pacing(**event.get("pacing", {}))
    if not any(pipeline_of(task) is pipeline for task in dag.tasks):
        raise ConfigError(
            f"The DAG {dag.dag_id} has no tasks of {pipeline.name}. Give tasks.waker() the DAG that has them."
        )
    if cause := event.get("cause"):
        now = datetime.now(UTC)
        pacing.run_id, pacing.cause = f"{cause}__{now.isoformat()}", cause
        compat.start_run(dag.dag_id, pacing.run_id, now)
        log.info("Started the run %s of %s.", pacing.run_id, dag.dag_id)
    elif event and pacing.is_calm:
        return None

    from batchmap.core.watch import Watched
    from batchmap.tasks.wake_trigger import WakeTrigger

    # The pattern's templates are those of the other DAG.
    host = AirflowHost(ChainMap({"dag": dag, "params": dag.params.dump()}, context))
    if pipeline.source.spec(host).is_dated:
        raise ConfigError(_DATED.format(name=pipeline.name))
    until = event["until"] if event.get("until", 0) > time.time() else time.time() + _RUN_SECONDS
    return WakeTrigger(asdict(Watched.of(pipeline, dag.dag_id, host)), asdict(pacing), until)


def _check_can_be_woken(pipeline: Pipeline) -> None:
    source = pipeline.source
    if not isinstance(source, Files | Results):
        raise ConfigError(
            f"A waker watches for files or results, and the source of {pipeline.name} is not Files() or Results(). "
            "Remove tasks.waker()."
        )
    if DATE_VARIABLE.search(source.pattern):
        raise ConfigError(_DATED.format(name=pipeline.name))
    if pipeline.ledger and _PASSWORD.search(pipeline.ledger):
        raise ConfigError(
            "A waker reads the ledger from the triggerer, and Airflow would store and show the password in "
            f"ledger=. Remove ledger=, and name the database in the connection {LEDGER_CONNECTION}."
        )


def _own_id(dag_id: str, name: str) -> str:
    """A DAG may have several pipelines, each with a waker."""
    return f"{dag_id}_waker" if dag_id == name else f"{dag_id}_{name}_waker"
