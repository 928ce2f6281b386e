"""Each factory returns a TaskFlow task, and passes its keyword arguments on to the operator."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from batchmap.errors import ConfigError
from batchmap.model import DEFAULT_ROUTE, Run, item_route
from batchmap.pipeline import Pipeline
from batchmap.tasks import compat
from batchmap.tasks.host import AirflowHost, run_of
from batchmap.tasks.host.consumers import consumers_of
from batchmap.tasks.operators import LABEL, ReportOperator, RunBatchOperator, StepOperator, as_task

if TYPE_CHECKING:
    from airflow.sdk.bases.decorator import Task

    from batchmap.core.steps import Steps
    from batchmap.host import Consumers
    from batchmap.limits import Limits
    from batchmap.runners.base import Runner


log = logging.getLogger(__name__)


def discover(pipeline: Pipeline, **operator_arguments: Any) -> Task[..., Any]:
    """A task that settles the jobs of earlier runs, then records new files in the ledger. It returns counts."""

    def discover() -> dict[str, int]:
        """Find the files that the ledger has not seen."""
        steps, run = current_steps(pipeline)
        found = steps.discover(run, beside=pipelines_of(compat.get_current_context()["dag"]))
        return {"matched": found.matched, "new": found.new, "skipped": found.skipped}

    # The ledger knows a run by its id and the pipeline's name, so one would take the other's claim for its own.
    name, dag = check_pipeline(pipeline).name, compat.current_dag()
    if dag and any(other.name == name for other in pipelines_of(dag) - {pipeline}):
        raise ConfigError(f"The DAG {dag.dag_id} has two pipelines named {name!r}. Give each its own name.")
    return pipeline_task(pipeline, discover, StepOperator, operator_arguments)


def create_batches(pipeline: Pipeline, *, named: bool = False, **operator_arguments: Any) -> Task[..., Any]:
    """A task that claims the oldest waiting files. It returns batch ids, for `expand(batch=...)`.

    Args:
        named: Give each value of a fixed `Items` list a batch of its own, for `run_item`.
    """

    def create_batches(found: object = None) -> list[str]:
        """Cut the oldest waiting files into batches."""
        steps, run = current_steps(pipeline)
        batch_ids = [
            batch.id for batch in steps.claim(run, named=named, consumers=current_consumers(pipeline))
        ]
        _log_jobs_at_once(len(batch_ids), steps.claim_limits())
        return batch_ids

    return pipeline_task(pipeline, create_batches, StepOperator, operator_arguments)


def select(pipeline: Pipeline, route: str = DEFAULT_ROUTE, **operator_arguments: Any) -> Task[..., Any]:
    """A task that returns the ids of one route's batches. With no route, those that no route took."""

    def select(batches: object = None) -> list[str]:
        """Pick this route's batches."""
        steps, run = current_steps(pipeline)
        batch_ids = steps.batches_of(run, route)
        _log_jobs_at_once(len(batch_ids), steps.limits("max_jobs_limit", "max_running_jobs"))
        return batch_ids

    runner_for(pipeline, route)
    return pipeline_task(
        pipeline, select, StepOperator, {"task_id": f"select_{route or 'rest'}"} | operator_arguments
    )


def run_batch(
    pipeline: Pipeline,
    route: str = DEFAULT_ROUTE,
    *,
    deferrable: bool | None = None,
    **operator_arguments: Any,
) -> Task[..., Any]:
    """A task that launches one batch, or attaches to its live execution, and waits for it.

    Args:
        route: Take this route's operator arguments, such as its queue. A batch always gets its own runner.
        deferrable: Wait in the triggerer. By default as the DAG's `default_args` or Airflow's
            `[operators] default_deferrable` say, except for `Local`, whose jobs the triggerer may not be able
            to see. `InTask` never defers.
    """

    def run_batch(batch: str) -> Any:
        """Run one batch as a job."""
        if not isinstance(batch, str):
            raise compat.AirflowFailException(
                "run_batch takes one batch. Write tasks.run_batch(pipeline).expand(batch=batches), "
                "with the value of create_batches."
            )
        return current_steps(pipeline)[0].driver(batch)

    defaults = {
        "deferrable": _defers(pipeline, route, deferrable),
        "map_index_template": f"{{{{ {LABEL} | default(ti.map_index) }}}}",
    }
    if route:
        defaults["task_id"] = f"run_{route}"
        operator_arguments |= pipeline.routes[route].operator_arguments
    return pipeline_task(pipeline, run_batch, RunBatchOperator, defaults | operator_arguments)


def run_item(
    pipeline: Pipeline, key: str, *, deferrable: bool | None = None, **operator_arguments: Any
) -> Task[..., Any]:
    """Like `run_batch`, for one value after `create_batches(named=True)`. Skipped if the run did not claim it."""

    def run_item(batches: object = None) -> Any:
        """Run this value as a job."""
        steps, run = current_steps(pipeline)
        if not (batch_ids := steps.batches_of(run, item_route(key))):
            raise compat.AirflowSkipException(
                "This run did not claim it: it is finished, or waits for a later run."
            )
        return steps.driver(batch_ids[-1])

    task_id = re.sub(r"[^\w-]", "_", key)[:100]
    defaults = {"task_id": task_id, "deferrable": _defers(pipeline, DEFAULT_ROUTE, deferrable)}
    return pipeline_task(pipeline, run_item, RunBatchOperator, defaults | operator_arguments)


def announce(pipeline: Pipeline, **operator_arguments: Any) -> Task[..., Any]:
    """A task that updates `finished_asset(pipeline)` if any file of the run is done, even when others failed."""
    asset = finished_asset(check_pipeline(pipeline))

    def announce(*results: object) -> None:
        """Tell downstream DAGs that files have finished."""
        steps, run = current_steps(pipeline)
        collect(steps, run, current_consumers(pipeline))
        if not (done := len(steps.result_lengths(run))):
            raise compat.AirflowSkipException("No file finished in this run.")
        compat.get_current_context()["outlet_events"][asset].extra = {"run_id": run.id, "done": done}

    vars(announce)["hands_on"] = pipeline.name  # For `consumers_of`.
    return pipeline_task(
        pipeline,
        announce,
        StepOperator,
        {"trigger_rule": "all_done", "outlets": [asset]} | operator_arguments,
    )


def report(pipeline: Pipeline, **operator_arguments: Any) -> Task[..., Any]:
    """A task that always runs, and fails unless the ledger proves that the run finished its work.

    It returns a summary, and also pushes it as the XCom `summary`, where a failed run has it too.
    """

    def report(*results: object) -> dict[str, object]:
        """Judge the run by the ledger."""
        steps, run = current_steps(pipeline)
        context = compat.get_current_context()
        try:
            steps.tidy(run, beside=pipelines_of(context["dag"]) - {pipeline})
            result = steps.report(run)
            context["ti"].xcom_push("summary", result.summary())
            steps.expect_next_run()
        finally:
            if not any(task.is_teardown for task in context["task"].downstream_list):  # As emr_cluster adds.
                steps.end_run()
        _send_metrics(pipeline.name, steps.gauges())
        if not result.ok:
            raise compat.AirflowFailException(str(result))  # The ledger would say the same to a retry.
        log.info("%s", result)
        return result.summary()

    return pipeline_task(pipeline, report, ReportOperator, {"trigger_rule": "all_done"} | operator_arguments)


_announce = announce  # `process` has an argument of that name.


def process(
    pipeline: Pipeline,
    *,
    group_id: str | None = None,
    deferrable: bool | None = None,
    named: bool = False,
    announce: bool = False,
    **operator_arguments: Any,
) -> compat.TaskGroup:
    """Discovery, batches, a mapped `run_batch` for each route, and the report.

    Args:
        group_id: By default the pipeline's name.
        deferrable: As for `run_batch`.
        named: For a fixed `Items` list: one named task for each value.
        announce: Update `finished_asset(pipeline)` when files finish.
        operator_arguments: For every task. `trigger_rule` goes only to the first, and
            `execution_timeout`, `pool` and the like to all, so use the single factories to vary them.
    """
    check_pipeline(pipeline)
    keys = pipeline.source.keys
    if named and (keys is None or pipeline.routes):
        raise ConfigError("named=True needs a fixed list, such as Items(['a', 'b']), and no routes.")
    first = {name: operator_arguments.pop(name) for name in {"trigger_rule"} & set(operator_arguments)}
    waiting = {"deferrable": deferrable, **operator_arguments}
    with compat.TaskGroup(group_id or pipeline.name) as group:
        found = discover(pipeline, **operator_arguments, **first)()
        batches = create_batches(pipeline, named=named, **operator_arguments)(found)
        results = [run_item(pipeline, key, **waiting)(batches) for key in (named and keys) or ()]
        for route in [*pipeline.routes, DEFAULT_ROUTE]:
            # With named tasks, what is left for this route is what earlier intervals did not finish.
            own = (
                select(pipeline, route, **operator_arguments)(batches)
                if named or pipeline.routes
                else batches
            )
            task_id: dict[str, Any] = {"task_id": "carried_over"} if named else {}
            results.append(run_batch(pipeline, route, **waiting, **task_id).expand(batch=own))
        judged = report(pipeline, **operator_arguments)()
        results >> judged
        if announce:
            results >> _announce(pipeline, **operator_arguments)() >> judged
    return group


def finished_asset(pipeline: Pipeline | str) -> Any:
    """The asset that `announce` updates. Schedule a DAG on it to follow the pipeline."""
    return compat.Asset(f"batchmap://{pipeline if isinstance(pipeline, str) else pipeline.name}/finished")


def check_pipeline(pipeline: object) -> Pipeline:
    if not isinstance(pipeline, Pipeline):
        raise ConfigError(f"A task factory takes a Pipeline, not a {type(pipeline).__name__}.")
    return pipeline


def runner_for(pipeline: Pipeline, route: str) -> Runner:
    if route not in check_pipeline(pipeline).runners:
        raise ConfigError(f"The pipeline has no route {route!r}. Add it to routes=.")
    return pipeline.runners[route]


def _defers(pipeline: Pipeline, route: str, deferrable: bool | None) -> bool:
    runner = runner_for(pipeline, route)
    if runner.needs_its_operator:
        raise ConfigError(runner.needs_its_operator)
    if deferrable is not None:
        return deferrable and not runner.in_task
    return runner.remote and compat.defers_by_default()


def pipeline_task(
    pipeline: Pipeline, function: Callable[..., Any], operator: type[Any], arguments: dict[str, Any]
) -> Task[..., Any]:
    vars(function)["pipeline"] = check_pipeline(pipeline)  # For `plan` and `doctor` to find.
    return as_task(function, operator, arguments)


def pipeline_of(task: Any) -> Pipeline | None:
    return getattr(getattr(task, "python_callable", None), "pipeline", None)


def pipelines_of(dag: Any) -> set[Pipeline]:
    return set(filter(None, map(pipeline_of, dag.tasks)))


def current_consumers(pipeline: Pipeline) -> Consumers:
    return consumers_of(compat.get_current_context()["dag"], pipeline.name)


def collect(steps: Steps, run: Run, consumers: Consumers, most: int | None = None) -> None:
    """A consumer that has ended and was not cleared would miss what is added. That waits for a later run."""
    states = {task: compat.task_states(run, task) for task in consumers if consumers[task] is not None}
    if not any("success" in its for task, its in states.items() if consumers[task]):
        # A branch or a trigger rule can also end a consumer before the first list is made.
        has_ended = any(its & {"success", "skipped"} for its in states.values())
        steps.collect(run, consumers, most=most, once=has_ended)


def current_steps(pipeline: Pipeline, context: Any = None) -> tuple[Steps, Run]:
    context = context or compat.get_current_context()
    return pipeline.steps(AirflowHost(context)), run_of(context, pipeline.source.pattern)


def _send_metrics(pipeline: str, gauges: dict[str, int]) -> None:
    # The name carries the pipeline, because plain StatsD drops tags. Airflow takes only ASCII there.
    name = pipeline.encode("ascii", "backslashreplace").decode().replace("\\", "")
    for gauge, value in gauges.items():
        compat.Stats.gauge(f"batchmap.{name}.{gauge}", value)


@compat.cosmetic("tell how many jobs run at once")
def _log_jobs_at_once(jobs: int, limits: Limits) -> None:
    for task in compat.get_current_context()["task"].downstream_list:
        if getattr(task, "operator_class", None) is RunBatchOperator:  # The mapped ones.
            _log_bottleneck(task, jobs, limits)


def _log_bottleneck(task: Any, jobs: int, limits: Limits) -> None:
    name, tightest = min(_caps(task, limits).items(), key=lambda cap: cap[1], default=("", jobs))
    if tightest < jobs:
        message = "%s: at most %d of its %d jobs run at once. The bottleneck is %s."
        log.info(message, task.task_id, tightest, jobs, name)
    elif jobs >= limits.max_jobs_limit > 0:
        log.info("%s: all %d jobs may run at once. The bottleneck is MAX_JOBS_LIMIT.", task.task_id, jobs)
    elif jobs:
        log.info("%s: all %d jobs may run at once.", task.task_id, jobs)
    if jobs > 1 and compat.AIRFLOW_3 and task.pool != "default_pool":
        log.info("The pool %r may allow fewer; an Airflow 3 task cannot read its size.", task.pool)


def _caps(task: Any, limits: Limits) -> dict[str, int]:
    defers = compat.defers(task)
    caps = {"MAX_RUNNING_JOBS": limits.max_running_jobs}
    if not defers:
        caps["[core] parallelism"] = compat.conf.getint("core", "parallelism")
        caps["the DAG's max_active_tasks"] = task.dag.max_active_tasks
    if not defers or compat.DEFERRED_TASKS_COUNT_AS_ACTIVE:
        caps["the task's max_active_tis_per_dag"] = task.max_active_tis_per_dag
        caps["the task's max_active_tis_per_dagrun"] = task.max_active_tis_per_dagrun
    if slots := compat.pool_slots(task.pool, deferred=defers):
        caps[f"the pool {task.pool!r}"] = slots // task.pool_slots
    return {name: cap for name, cap in caps.items() if cap}
