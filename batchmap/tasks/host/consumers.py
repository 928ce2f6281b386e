"""Which tasks receive a run's results, and what their states say about whether they did."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from batchmap.host import NO_SUCH_TASK, Consumers, HandOff
from batchmap.model import Run
from batchmap.tasks import compat

# A task with one of these rules does not run when all goes well.
_FOR_TROUBLE = ("one_failed", "all_failed", "all_skipped")


def consumers_of(dag: Any, pipeline: str) -> Consumers:
    """The pipeline's `finished` and `announce` tasks, and the user's own tasks that follow `finished`."""
    givers = [task for task in dag.tasks if _mark(task, "hands_on") == pipeline]
    found: dict[str, list[str] | None] = {task.task_id: None for task in givers}
    ahead = [task for task in givers if _mark(task, "gives_a_list")]
    while ahead:
        parent = ahead.pop()
        for task in parent.downstream_list:
            # Beyond the first consumers, a task that also waits for a report is taken for a notification.
            is_about_the_run = parent not in givers and any(
                _mark(up, "pipeline") and not _mark(up, "gives_a_list") for up in task.upstream_list
            )
            is_other = is_about_the_run or _mark(task, "pipeline") or task.trigger_rule in _FOR_TROUBLE
            if not (is_other or task.task_id in found):
                found[task.task_id] = (
                    sorted(task.upstream_task_ids) if task.trigger_rule == "all_success" else []
                )
                ahead.append(task)
    return found


def hand_off(run: Run, consumers: Consumers) -> HandOff:
    is_live = compat.count_runs(run.dag_id, ["queued", "running"], run.id)
    # A deleted run has no tasks.
    states = {task: compat.task_states(run, task) - {NO_SUCH_TASK} or {NO_SUCH_TASK} for task in consumers}
    if not (seen := set().union(*states.values()) - {"success"}):
        return HandOff.RECEIVED
    if is_live:
        return HandOff.OWED
    choice_of = cache(partial(compat.branch_choice, run))

    def was_passed_over(task: str) -> bool:
        """By a branch, or because a consumer before it was skipped, which is judged by itself."""
        return any(
            "skipped" in states.get(parent, ())
            or task in choice_of(parent).get("skipped", ())
            or task not in choice_of(parent).get("followed", [task])
            for parent in consumers[task] or ()
        )

    # A timeout, or marking the run as failed, leaves its unfinished tasks skipped too.
    was_cut_short = bool(seen - {"skipped", "failed", "upstream_failed"}) or (
        any("skipped" in states[task] and not was_passed_over(task) for task in consumers)
        and not compat.count_runs(run.dag_id, ["success"], run.id)
    )
    if any("failed" in states[task] for task, parents in consumers.items() if parents is not None):
        return HandOff.FAILED_OR_STOPPED if was_cut_short else HandOff.FAILED
    return HandOff.STRANDED if was_cut_short or seen != {"skipped"} else HandOff.RECEIVED


def _mark(task: Any, name: str) -> Any:
    return getattr(getattr(task, "python_callable", None), name, None)
