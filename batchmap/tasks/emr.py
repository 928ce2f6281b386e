"""Factories for multi-step EMR jobs, on a cluster that lasts as long as a block of tasks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from batchmap.core.emr_step_driver import EmrStepDriver
from batchmap.errors import ConfigError
from batchmap.runners.emr import EMR
from batchmap.tasks import compat, operators
from batchmap.tasks.host import AirflowHost, task_of
from batchmap.tasks.operators import as_task

if TYPE_CHECKING:
    from airflow.sdk.bases.decorator import Task


@contextmanager
def emr_cluster(emr: EMR, *, group_id: str = "emr", **operator_arguments: Any) -> Iterator[compat.TaskGroup]:
    """A TaskGroup whose tasks share the run's cluster, which is terminated once all of them have ended.

    If any of them fails, or terminating does, the run is red. Operator arguments go to `terminate`.
    """

    def terminate() -> None:
        """Terminate this run's cluster, if it has one."""
        _bound(emr).end_run()
        _fail_if_report_skipped(batches)

    _check(emr)
    with compat.TaskGroup(group_id) as group:
        yield group
        work: list[Any] = list(group.iter_tasks())
        if not work:
            raise ConfigError("The block `with tasks.emr_cluster(...)` is empty. Define the steps inside it.")
        # It creates nothing, because Airflow skips the teardown of a setup that failed. It is here so that
        # clearing any one task clears `terminate` too.
        start = compat.EmptyOperator(task_id="start").as_setup()
        inside = {task.task_id for task in work}
        start.set_downstream([task for task in work if inside.isdisjoint(task.upstream_task_ids)])
        # An earlier run's failure must not keep this run's cluster alive, whatever default_args say.
        arguments = {"depends_on_past": False, "wait_for_downstream": False} | operator_arguments
        teardown = cast(Any, as_task(terminate, operators.StepOperator, arguments)()).operator
        teardown.as_teardown(setups=start, on_failure_fail_dagrun=True)
        # After every task, not just the last: those fail early, while other branches still use the cluster.
        teardown.set_upstream(work)
        # A pipeline's report judges its batches, and may tolerate a failed one.
        batches = [task for task in work if issubclass(task.operator_class, operators.RunBatchOperator)]
        judged = [teardown, *(task for task in work if task not in batches)]
        end = compat.EmptyOperator(task_id="end", trigger_rule="none_failed")
        end.set_upstream(judged)
    # Marking a run failed skips every waiting task but the teardowns, and Airflow then colours the run by
    # its last tasks. So the final task must be a teardown too, or such a run would turn green.
    final = operators.final_task(str(group.group_id), end.dag)
    final.as_teardown(setups=start, on_failure_fail_dagrun=True)
    final.trigger_rule = end.trigger_rule
    final.set_upstream([*judged, end])


def emr_step(emr: EMR, *, deferrable: bool | None = None, **operator_arguments: Any) -> Task[..., Any]:
    """A task that runs a command as one EMR step, or attaches to its live step, and waits for it.

    Call it with the command, a list that may hold templates and other tasks' results. It returns the
    ids of the cluster and the step.

    Args:
        deferrable: Wait in the triggerer. The default is that of `run_batch`.
    """

    def emr_step(command: Sequence[str]) -> EmrStepDriver:
        """Run one EMR step."""
        context = compat.get_current_context()
        if not (emr.cluster_id or any(each.is_teardown for each in context["task"].downstream_list)):
            raise compat.AirflowFailException(
                "Nothing would terminate this step's cluster. Define the task inside `with tasks.emr_cluster(...)`."
            )
        # Clearing a task raises its max_tries, and a run that is made again under the same id starts anew.
        this_round = f"{context['dag_run'].start_date}/{context['ti'].max_tries}"
        return EmrStepDriver(runner=_bound(emr), task=task_of(context), command=command, round=this_round)

    _check(emr)
    if deferrable is None:
        deferrable = compat.defers_by_default()
    return as_task(emr_step, operators.DriverOperator, {"deferrable": deferrable} | operator_arguments)


def _fail_if_report_skipped(batches: Sequence[Any]) -> None:
    """Marking a run failed skips a pipeline's report, and nothing else would keep that run red."""
    here = task_of(compat.get_current_context())

    def states(task_ids: Iterable[str]) -> set[str | None]:
        return {compat.task_state(here._replace(task_id=task_id)) for task_id in task_ids}

    for batch in batches:
        reports = [
            task.task_id for task in batch.downstream_list if isinstance(task, operators.ReportOperator)
        ]
        if "skipped" in states(reports) and states(batch.upstream_task_ids) == {"success"}:
            raise compat.AirflowFailException(
                "The cluster is terminated. The run was stopped before its report, so it stays failed."
            )


def _check(emr: object) -> None:
    if not isinstance(emr, EMR):
        raise ConfigError(f"An EMR task factory takes an EMR runner, not a {type(emr).__name__}.")


def _bound(emr: EMR) -> EMR:
    return emr.on(AirflowHost(compat.get_current_context()))
