"""Mapping any operator over a run's batches.

XCom holds only the batches' ids. A mapped task takes its files from the ledger as Airflow resolves its argument,
which happens at the start of every try.

The user builds that task after `hand_out` has returned, and Airflow has no hook for that moment. So its
`post_execute=` and `template_fields` are changed as the argument is resolved. A test on each Airflow line checks both.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from batchmap.errors import BatchmapError, ConfigError
from batchmap.host import Host
from batchmap.model import DEFAULT_ROUTE
from batchmap.pipeline import Pipeline
from batchmap.protocol import SECRET_VARIABLE
from batchmap.report import Tally
from batchmap.runners.in_operator import InOperator
from batchmap.tasks import compat
from batchmap.tasks.factories import current_consumers, current_steps, pipeline_task, runner_for
from batchmap.tasks.host import task_of
from batchmap.tasks.operators import Lazily, StepOperator, keep_as_text
from batchmap.text.masking import hidden_in, secrets_in

if TYPE_CHECKING:
    from batchmap.core.hand_over import HandedBatch, HandOver

# After so many polls for a slot, a task reschedules itself: the batch that holds the slot may need its worker.
_POLLS_WITH_A_WORKER = 12
# Airflow clears a task's XComs for a new try, and keeps them when it comes back from being deferred.
_TAKEN = "batchmap_has_batch"
# A template that reads a connection, a Variable or a param.
_READS_A_SETTING = re.compile(r"\{\{[^{}]*\b(?:conn|var|params)\b[^{}]*\}\}")
_HOW = "Write Operator.partial(...).expand(env=batches.map(lambda batch: batch.env)), with any one argument."


def hand_out(pipeline: Pipeline, route: str = DEFAULT_ROUTE, **operator_arguments: Any) -> Callable[..., Any]:
    """A task that claims batches for an operator of your own. The pipeline's runner must be `InOperator`.

    Call it with the value of `discover`, and `expand()` one argument of one operator over its value, through
    `map()`. Each batch has `keys`, `env` and `items`. Put `report` after that operator.

    Args:
        route: Hand out this route's batches. In a pipeline with routes, call it with the value of `create_batches`.
    """

    def hand_out(found: object = None) -> list[str]:
        """Hand batches to the mapped operator."""
        from batchmap.ledger.work import claims

        steps, run = current_steps(pipeline)
        problem = mapping_problem(compat.get_current_context()["task"])
        if pipeline.routes and not isinstance(found, list):
            problem = "The pipeline has routes, so call tasks.hand_out() with the value of create_batches."
        if problem:
            with steps.ledger as ledger:
                ledger.write(claims.fail_step, pipeline.name, run, "claim", problem)
            raise compat.AirflowFailException(problem)
        if pipeline.routes:
            return steps.batches_of(run, route)
        return [batch.id for batch in steps.claim(run, consumers=current_consumers(pipeline))]

    def call(found: Any = None) -> Any:
        defaults = {"task_id": f"hand_out_{route}"} if route else {}
        plain = pipeline_task(pipeline, hand_out, StepOperator, defaults | operator_arguments)(found)
        return _HandedArg(plain.operator)  # type: ignore[attr-defined]

    if not isinstance(runner := runner_for(pipeline, route), InOperator):
        raise ConfigError(f"tasks.hand_out() needs runner=InOperator(staging=...), not {runner!r}.")
    return call


def mapping_problem(hand_out: Any) -> str | None:
    """Why the DAG would not give each batch to exactly one task, as it is."""
    takers = list(hand_out.iter_mapped_dependants())
    if len(takers) != 1:
        return (
            f"{len(takers)} tasks are expanded over {hand_out.task_id}, and a batch needs exactly one. {_HOW}"
        )
    (taker,) = takers
    if not isinstance(taker, compat.MappedOperator) or taker.get_closest_mapped_task_group():
        return f"A task group is expanded over {hand_out.task_id}, but a batch needs a single task. {_HOW}"
    arguments = compat.expanded_arguments(taker)
    if not isinstance(arguments, dict):
        return f"{taker.task_id} uses expand_kwargs(), which would render file names as templates. {_HOW}"
    argument, *others = arguments.values()
    while isinstance(argument, compat.MapXComArg):
        argument = argument.arg
    if others or not isinstance(argument, _HandedArg):
        return (
            f"{taker.task_id} is expanded over more than the batches, so it would not get each once. {_HOW}"
        )
    return None


class _HandedArg(compat.PlainXComArg):
    def resolve(self, *args: Any, **kwargs: Any) -> Any:
        """Airflow calls this in the task that takes the value, with its context first."""
        batch_ids, context = super().resolve(*args, **kwargs), args[0]
        source: Any = self.operator
        if context["ti"].task_id not in (each.node_id for each in source.iter_mapped_dependants()):
            return batch_ids  # It only waits for them.
        if problem := mapping_problem(source):  # The DAG may have been edited since the claim.
            raise compat.AirflowFailException(problem)
        if batch_ids is None:
            raise compat.AirflowFailException(
                f"The task {source.task_id} did not succeed, so there is no batch."
            )
        return Lazily(batch_ids, partial(_take, source.python_callable.pipeline, context))


def _take(pipeline: Pipeline, context: Any, batch_id: str) -> HandedBatch:
    from batchmap.core.hand_over import HandedBatch, HandOver

    ti = context["ti"]
    hand_over = HandOver(current_steps(pipeline, context)[0], batch_id, task_of(context))
    driver = hand_over.driver
    keep_as_text(ti.task)
    if not compat.is_executing():  # As under `airflow tasks render`.
        return HandedBatch.of(list(driver.items()), {})
    patience = _POLLS_WITH_A_WORKER * driver.runner.poll_interval
    is_resuming = ti.xcom_pull(task_ids=ti.task_id, key=_TAKEN, map_indexes=ti.map_index)
    taken = hand_over.resume() if is_resuming else hand_over.take(patience.total_seconds())
    if taken is None:
        raise compat.AirflowRescheduleException(datetime.now(UTC) + patience / 2)
    if isinstance(taken, Tally):
        driver.task_value(taken, no_retry=compat.AirflowFailException)
        raise compat.AirflowSkipException("No file of this batch is left to do.")
    ti.xcom_push(_TAKEN, True)
    taken.env.update(_secrets_in_templates(ti.task, driver.bound.host))
    own = ti.task.partial_kwargs.get("post_execute")
    ti.task.partial_kwargs["post_execute"] = _Settle(hand_over, own.own if isinstance(own, _Settle) else own)
    return taken


def _secrets_in_templates(task: Any, host: Host) -> dict[str, str]:
    """As variables, by which the worker knows to mask them if the operator's command holds one."""
    found: set[str] = set()
    templates = _texts([task.partial_kwargs.get(name) for name in task.template_fields])
    for expression in _READS_A_SETTING.findall(" ".join(templates)):
        with suppress(BatchmapError):
            text = host.render_setting(expression)
            found |= secrets_in({expression: text}) | hidden_in(text, host.masked(text))
    return {f"{SECRET_VARIABLE}TASK_{number}": secret for number, secret in enumerate(sorted(found), 1)}


def _texts(value: object) -> list[str]:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [value] if isinstance(value, str) else [text for each in parts for text in _texts(each)]


@dataclass
class _Settle:
    """Airflow calls an operator's `post_execute=` only when it has returned."""

    hand_over: HandOver
    own: Callable[..., object] | None

    def __call__(self, context: Any, result: object = None) -> None:
        if self.own:
            self.own(context, result)
        if tally := self.hand_over.finish():
            self.hand_over.driver.task_value(tally, no_retry=compat.AirflowFailException)

    def __deepcopy__(self, memo: object) -> _Settle:
        """Airflow copies operators, and a ledger's connections cannot be copied."""
        return self
