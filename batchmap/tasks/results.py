"""Handing what a run finished to the tasks after it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from batchmap.pipeline import Pipeline
from batchmap.records.rows import Finished
from batchmap.tasks import compat
from batchmap.tasks.factories import check_pipeline, collect, current_consumers, current_steps, pipeline_task
from batchmap.tasks.operators import Lazily, StepOperator, keep_as_text

if TYPE_CHECKING:
    from batchmap.core.steps import Steps
    from batchmap.model import Run

# Characters of JSON. Anything larger is not shown in XCom.
_LARGEST_XCOM = 48_000
# Nor is JSON that XCom may refuse or change: names that it reads as a class's, NUL, and numbers over 64 bits.
_UNSAFE_IN_XCOM = re.compile(r'"__|\\u0000|(?<![\d.])\d{19}|\de\+')


def finished(pipeline: Pipeline, **operator_arguments: Any) -> Callable[..., Any]:
    """A task that gives what this run finished, even when other files failed.

    Call it with what it should wait for: the mapped `run_batch`, or the group from `process`. Pass its value to
    a task, which gets a list, or `expand()` over it. Each entry has `key`, `version`, `result`, `output` and
    `release`.
    """

    def finished() -> object:
        """Hand on the files that this run finished."""
        task = compat.get_current_context()["task"]
        if not task.upstream_task_ids:
            raise compat.AirflowFailException(
                "tasks.finished() waits for nothing. Call it with the run's batches."
            )
        takers = list(task.iter_mapped_dependants())
        for each in takers:
            if isinstance(each, compat.MappedOperator) and not isinstance(
                compat.expanded_arguments(each), dict
            ):
                raise compat.AirflowFailException(
                    f"{each.task_id} uses expand_kwargs(), which would render file names and results as templates. "
                    "Use expand(). The next run then hands these results on."
                )
        steps, run = current_steps(pipeline)
        collect(steps, run, current_consumers(pipeline), steps.host.max_batches if takers else None)
        lengths = steps.result_lengths(run)
        if len(lengths) + sum(lengths.values()) <= _LARGEST_XCOM and _fits_xcom(
            done := list(steps.results(run).values())
        ):
            return list(map(dict, done))
        # Airflow counts the tasks to expand by the length of this value.
        return list(map(str, lengths)) if takers else {"done": len(lengths)}

    def call(*upstream: Any) -> Any:
        plain = pipeline_task(
            pipeline, finished, StepOperator, {"trigger_rule": "all_done"} | operator_arguments
        )()
        for each in upstream:
            each >> plain
        return _FinishedArg(plain.operator)  # type: ignore[attr-defined]

    vars(finished).update(hands_on=check_pipeline(pipeline).name, gives_a_list=True)  # For `consumers_of`.
    return call


class _FinishedArg(compat.PlainXComArg):
    def resolve(self, *args: Any, **kwargs: Any) -> Sequence[Finished]:
        """Airflow calls this in the task that takes the value, with its context first.

        The task may have been cleared long after the XCom was written, so the results come from the ledger.
        """
        if (value := super().resolve(*args, **kwargs)) is None:
            raise compat.AirflowFailException(
                f"The task {self.operator.task_id} did not succeed, so its files are not known."
            )
        steps, run = current_steps(self.operator.python_callable.pipeline, args[0])  # type: ignore[union-attr]
        task = args[0]["task"]
        expanded = {each.node_id for each in self.operator.iter_mapped_dependants()}
        # Airflow unmaps a task once it has expanded it. What is resolved after that was given to `partial()`.
        mapped = [task] if hasattr(task, "partial_kwargs") else []
        if expanded.isdisjoint(each.node_id for each in (*mapped, *task.iter_mapped_task_groups())):
            return list(steps.results(run).values())
        if mapped and task.task_id in expanded:
            keep_as_text(task)
        if isinstance(value, dict) or any(isinstance(each, int) for each in value):
            raise compat.AirflowFailException(
                f"The value of {self.operator.task_id} does not say which file each mapped task is for. "
                "Clear that task, with those after it."
            )
        items = [int(each) if isinstance(each, str) else (each["scope"], each["key"]) for each in value]
        return _AsExpanded(steps, run, items)


class _AsExpanded(Lazily):
    """The list as it was expanded. A result that has left it keeps its position, so that no other task's shifts."""

    def __init__(self, steps: Steps, run: Run, items: list[int | tuple[str, str]]) -> None:
        super().__init__(items, self._entry)
        self._steps, self._run = steps, run

    def _entry(self, item: int | tuple[str, str]) -> Finished:
        if (entry := self._steps.result(self._run, item)) is None:
            raise compat.AirflowSkipException("Another run hands on this file's latest result.")
        return entry

    def __iter__(self) -> Iterator[Finished]:
        done, own = self._steps.results(self._run), set(self._ids)
        return (each for id_, each in done.items() if id_ in own or (each.scope, each.key) in own)


def _fits_xcom(done: list[Finished]) -> bool:
    results = json.dumps([each.result for each in done])
    return len(json.dumps(done)) <= _LARGEST_XCOM and not _UNSAFE_IN_XCOM.search(results)
