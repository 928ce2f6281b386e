"""The operators behind the factories. A plain @task can neither defer nor react to being killed."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, cast

from batchmap.errors import BatchmapError
from batchmap.model import Handle, Item
from batchmap.tasks import compat
from batchmap.tasks.host import task_of
from batchmap.tasks.links import PAGE_LINKS, ExecutionLink, LogsLink
from batchmap.text import file_size, printable

if TYPE_CHECKING:
    from airflow.sdk.bases.decorator import Task

    from batchmap.core.driver import Driver

log = logging.getLogger(__name__)

LABEL = "batchmap_label"
_LONGEST_NAME = 60
# Our deadline comes just before Airflow's, so that it has passed when Airflow stops the task.
_TIMEOUT_MARGIN = 1.0


class Calling(compat.BaseOperator):
    """What `DecoratedOperator.execute` hands over to."""

    custom_operator_name = "@batchmap"
    ui_color = "#d6ecf5"
    python_callable: Any
    op_args: Any
    op_kwargs: Any

    def execute(self, context: Any) -> Any:
        return self.python_callable(*self.op_args, **self.op_kwargs)

    def render_template(
        self, content: Any, context: Any, jinja_env: Any = None, seen_oids: set[int] | None = None
    ) -> Any:
        """With `render_template_as_native_obj`, Airflow would turn `1.10` into 1.1 and `1,2` into a tuple."""
        from batchmap.tasks.host.templates import as_text

        # `seen_oids` holds what came from another task, which is never rendered.
        if isinstance(content, str) and id(content) not in (seen_oids or ()):
            return as_text(content, context)
        return super().render_template(content, context, jinja_env, seen_oids)

    def pre_execute(self, context: Any) -> None:
        if template := self.map_index_template:
            compat.keep_label_as_text(context, lambda: self.render_template(template, context))
        super().pre_execute(context)


class StepOperator(compat.DecoratedOperator, Calling):
    operator_extra_links: Any = PAGE_LINKS


class ReportOperator(StepOperator):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.has_dag():
            self.set_downstream(final_task(self.task_id, self.dag))


class _Driving(Calling):
    """Here the callable returns a `Driver`, and the operator does the waiting."""

    deferrable: bool
    _signalled = False

    def execute(self, context: Any) -> Any:
        return self.resume(context)

    def resume(self, context: Any, event: dict[str, Any] | None = None) -> dict[str, object]:
        """Airflow stores this method's name with a deferred task."""
        from batchmap.core.driver import Progress, Wait

        ti, task = context["ti"], task_of(context)
        driver: Driver[Any] = self.python_callable(*self.op_args, **self.op_kwargs)
        driver.task, driver.progress = task, Progress(**event or {})
        driver.on_handle = lambda handle: _push_links(ti, handle)
        if self.execution_timeout:
            started = ti.start_date.timestamp() if ti.start_date else time.time()
            driver.deadline = started + self.execution_timeout.total_seconds() - _TIMEOUT_MARGIN
        if items := driver.items():
            context[LABEL] = _label(items)
            if LABEL in (self.map_index_template or "") and task.map_index >= 0:
                compat.show_label(ti, task, self.render_template(self.map_index_template, context))
        defers = self.deferrable and not driver.runner.in_task
        result = driver.move() if defers else self._wait_here(driver)
        if isinstance(result, Wait):
            from batchmap.tasks.trigger import BatchTrigger

            trigger = BatchTrigger(asdict(result), asdict(driver.progress), list(task))
            self.defer(trigger=trigger, method_name="resume")
        return driver.task_value(result, no_retry=compat.AirflowFailException)

    def on_kill(self) -> None:
        # This runs inside a signal handler, perhaps halfway through a transaction, so it only sets a flag.
        self._signalled = True

    def _wait_here(self, driver: Driver[Any]) -> Any:
        from batchmap.core.driver import drive

        try:
            (result,) = drive([driver], self._sleep)
        except BaseException:
            try:
                driver.after_signal()
            except BatchmapError as error:
                log.warning(
                    "The task is stopping, and its job may go on until a later run sees to it. %s", error
                )
            raise
        if isinstance(result, BatchmapError):
            raise result
        return result

    def _sleep(self, seconds: float) -> None:
        """Airflow 3 lets a task run on after SIGTERM, so we stop ourselves."""
        until = time.monotonic() + seconds
        while not self._signalled:
            if (left := until - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.1))
        raise BatchmapError("The task was told to stop.")


class DriverOperator(compat.DecoratedOperator, _Driving):
    ui_color = "#b5dcec"
    operator_extra_links: Any = (ExecutionLink(),)

    def __init__(self, *, deferrable: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable


class RunBatchOperator(DriverOperator):
    operator_extra_links = (ExecutionLink(), LogsLink(), *PAGE_LINKS)


class Lazily(Sequence[Any]):
    """A list to expand over. Airflow wants all of it in each mapped task, and then reads only that task's entry."""

    def __init__(self, ids: Sequence[Any], read: Callable[[Any], object]) -> None:
        self._ids, self._read = ids, read

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index] if isinstance(index, slice) else self._read(self._ids[index])


def keep_as_text(task: Any) -> None:
    """Airflow leaves what another task gave to `expand()` unrendered, but not the copy that some operators make."""
    given = [
        name for name, value in compat.expanded_arguments(task).items() if isinstance(value, compat.XComArg)
    ]
    task.template_fields = tuple(name for name in task.template_fields if name not in given)


def final_task(name: str, dag: Any) -> Any:
    """An empty task that fails when its upstream does, and that nothing else follows.

    Airflow colours a run by its last tasks, so without it a failure notification that succeeds would turn
    the run green. It stands outside every group, where `group >> task` cannot put a task after it.
    """
    return compat.EmptyOperator(
        task_id=f"{name.replace('.', '_')}_verdict",
        dag=dag,
        task_group=dag.task_group,
        trigger_rule="all_success",
    )


def as_task(function: Callable[..., Any], operator: type[Any], arguments: dict[str, Any]) -> Task[..., Any]:
    # The next task needs the value, whatever the DAG's `default_args` say.
    arguments = {"multiple_outputs": False, "do_xcom_push": True} | arguments
    task = compat.task_decorator_factory(function, decorated_operator_class=operator, **arguments)
    return cast("Task[..., Any]", task)


def _push_links(ti: Any, handle: Handle) -> None:
    for link, url in ((ExecutionLink(), handle.url), (LogsLink(), handle.log_url)):
        if url:
            ti.xcom_push(link.xcom_key, url)


def _label(items: Sequence[Item]) -> str:
    name = printable(items[0].key.rpartition("/")[2])
    name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…"
    others = f" + {len(items) - 1:,} more" if len(items) > 1 else ""
    size = sum(item.size for item in items)
    return f"{name}{others}" + (f" ({file_size(size)})" if size else "")
