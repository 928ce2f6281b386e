"""Calling a handler, and telling what its return proves about each file."""

from __future__ import annotations

import inspect
import signal
import subprocess
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from types import CodeType
from typing import Any

from batchmap.errors import BatchmapError, ConfigError
from batchmap.model import Fate, Verdict
from batchmap.protocol.receipts import not_kept, plain, seconds_to_wait, verdict_on
from batchmap.text import count
from batchmap.text.times import Duration, show_duration
from batchmap.worker.crew import EventLoop, Jobs, whole_number
from batchmap.worker.item import WorkItem

Handler = Callable[[WorkItem], object]
BatchHandler = Callable[[list[WorkItem]], object]

# What a handler has "returned" when it calls `sys.exit(0)`.
EXITED = object()
_NEVER_RUNS = (
    "The handler is a generator or a context manager, so calling it does not run its body. "
    "Use a def or an async def with no yield."
)
_LAZY = (
    "The function returned work that may not have run, such as a map(), coroutines or futures. "
    "Finish it before returning, for instance with list(map(...))."
)


class Skip(Exception):
    """There is nothing to do. The file is `skipped`, with this text as the reason and with no output."""


class Reject(Exception):
    """No try can succeed. The file is `failed` at once, with this text as the error."""


class RetryLater(Exception):
    """It is not the file's fault, as with a rate limit. The file waits, and uses no attempt.

    Args:
        delay: A duration of up to 35 days, or the value of a `Retry-After` header. None means the
            pipeline's `retry_delay`.
    """

    seconds: float | None = None

    def __init__(self, delay: Duration | None = None) -> None:
        super().__init__(delay)
        self.seconds = seconds_to_wait(delay, "RetryLater's delay")


def verdict_in(error: BaseException) -> Verdict | None:
    """The verdict that a handler gives by this exception. None for an ordinary error."""
    if isinstance(error, ExceptionGroup):  # As a TaskGroup raises.
        found = [verdict for each in error.exceptions if (verdict := verdict_in(each))]
        is_unanimous = len(found) == len(error.exceptions) and len({each.fate for each in found}) == 1
        return max(found, key=lambda each: each.delay or 0) if is_unanimous else None
    if isinstance(error, RetryLater):
        span = "" if error.seconds is None else f" for {show_duration(error.seconds)}"
        return Verdict(Fate.LATER, f"The handler put it off{span}.", delay=error.seconds)
    if isinstance(error, Reject):
        return Verdict(Fate.REJECTED, str(error) or "The handler rejected it.")
    if isinstance(error, Skip) or _is_airflows_skip(error):
        return Verdict(Fate.SKIPPED, str(error) or "The handler skipped it.")
    return None


def checked_batch(batch: object, jobs: Jobs) -> bool | int:
    if batch is True and jobs != 1:
        raise ConfigError(
            "With batch=True there is one call for all the files, so leave jobs= out, or give batch= a number."
        )
    if isinstance(batch, bool):
        return batch
    if (size := whole_number(batch)) < 1:
        raise ConfigError(
            f"batch= is {batch!r}. Give the most files for one call as a whole number from 1, or True for all."
        )
    return size


def is_airflow_task(function: object) -> bool:
    """By the mark that `@task` leaves, since Airflow need not be installed."""
    return bool(getattr(function, "_airflow_is_task_decorator", False))


def unusable(handler: object) -> str | None:
    """Why this handler can do no file at all, where that shows without calling it."""
    if not callable(handler):
        return "worker.run() needs the handler itself: write worker.run(handle), not worker.run(handle())."
    if is_airflow_task(handler):
        return "The handler is an Airflow task, so calling it does not run its body. Remove @task."
    return (
        _NEVER_RUNS if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler) else None
    )


def call_to_the_end(handler: Handler | BatchHandler, loop: EventLoop, work: Any) -> object:
    """Call a handler from any thread, and return only once the work is over."""
    result = handler(work)
    while isinstance(result, Future) or inspect.isawaitable(result):
        result = result.result() if isinstance(result, Future) else loop.result(result)
    # A context manager made from a generator keeps it in `gen`.
    body = result.gen if type(result).__module__ == "contextlib" and hasattr(result, "gen") else result
    if inspect.isasyncgen(body) or (inspect.isgenerator(body) and not _only_maps(body.gi_code)):
        raise BatchmapError(_NEVER_RUNS)
    if (failure := failure_in(result)) is not None:
        raise failure
    if isinstance(work, list) and _holds_work(result):
        raise BatchmapError(_LAZY)
    return result


def failure_in(value: object) -> Exception | None:
    """The error, if a returned value shows that the work failed or is not over."""
    if isinstance(value, Exception):
        return value
    if isinstance(value, type) and issubclass(value, BaseException):  # `raise` needs no brackets either.
        if issubclass(value, Exception) and value in (Skip, Reject, RetryLater):
            return value()
        return BatchmapError(f"The handler returned the class {value.__name__}.")
    if isinstance(value, BaseException):  # As gather() gives for a cancelled task.
        return BatchmapError(f"The work was ended by {value!r}.")
    if isinstance(value, subprocess.CompletedProcess | subprocess.Popen):
        code = value.poll() if isinstance(value, subprocess.Popen) else value.returncode
        if code is None:
            return BatchmapError("The function returned a process that is still running. Wait for it first.")
        return (
            BatchmapError(f"The function returned a process that exited with code {code}.") if code else None
        )
    # A cursor or an open file is an iterator too, but holds no work.
    is_lazy = isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")
    return BatchmapError(_LAZY) if is_lazy else None


def answers_in(
    value: object, items: Sequence[WorkItem], is_in_order: bool, answer: Callable[[object], Verdict]
) -> list[Verdict]:
    """A verdict for each item from what a handler returned for a whole batch. A file with no answer is not done."""
    keys = [item.key for item in items]
    remedy = (
        f"Return None, a list of {count(len(keys), 'result')} in the items' order, or a dict by item.key."
    )

    def unanswered(what: str) -> Verdict:
        fate = Fate.SUSPECT if len(keys) > 1 else Fate.FAILED
        return Verdict(fate, f"The function {what}, so nothing shows that this file was done. {remedy}")

    if value is EXITED and len(keys) > 1:
        return [unanswered("called sys.exit()")] * len(keys)
    if value is None or value is EXITED:
        return [Verdict(Fate.DONE)] * len(keys)
    with suppress(Exception):
        value = plain(value)
    if isinstance(value, dict):
        if value and value.keys().isdisjoint(keys):  # Smaller batches would only repeat the work.
            return [not_kept(f"no key of the dict is a file's. {remedy}")] * len(keys)
        return [answer(value[key]) if key in value else unanswered("left it out") for key in keys]
    if isinstance(value, str | bytes) or not isinstance(value, Collection):
        if (stray := verdict_on(value)).fate is Fate.DONE and stray.error:  # Not data, so it counts as None.
            return [stray] * len(keys)
        one = unanswered(f"returned one {type(value).__name__} for the whole batch")
        return [one._replace(fate=Fate.REJECTED)] * len(keys)
    if isinstance(value, Sequence) and len(value) == len(keys):
        if is_in_order or all(each is None for each in value):
            return list(map(answer, value))
        why = "the function changed its list of items, so their order is unknown. Return a dict by item.key."
        return [not_kept(why)] * len(keys)
    return [unanswered(f"returned a {type(value).__name__} of {len(value):,}")] * len(keys)


def came_from_sigterm(stop: SystemExit) -> bool:
    """A library may take SIGTERM over, and answer it with `sys.exit(0)`."""
    code = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    return any(frame.f_code is code for frame, _ in traceback.walk_tb(stop.__traceback__))


def _only_maps(code: CodeType) -> bool:
    """Whether a generator is an expression or an executor's map(), and not the handler's own body."""
    return code.co_name == "<genexpr>" or "/concurrent/futures/" in code.co_filename


def _is_airflows_skip(error: BaseException) -> bool:
    """By name, since Airflow need not be installed and has moved the class."""
    return any(
        kind.__name__ == "AirflowSkipException" and kind.__module__.startswith("airflow.")
        for kind in type(error).__mro__
    )


def _holds_work(result: object) -> bool:
    """Whether a batch's function returned work that has not run, such as a list of futures."""
    parts = (
        result.values()
        if isinstance(result, dict)
        else result
        if isinstance(result, list | tuple)
        else [result]
    )
    return any(isinstance(part, Future | Iterator) or inspect.isawaitable(part) for part in parts)
