"""The threads and the event loop that work side by side, and stopping them together, as at SIGTERM."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from typing import Any, Literal, Self, cast

from batchmap.errors import BatchmapError, ConfigError

Jobs = int | Literal["auto"]
MOST_JOBS = 1024
# A signal that lands on another thread does not wake the main one.
_SECONDS_TO_NOTICE = 0.1
_SECONDS_TO_CLOSE = 8


class Terminated(BaseException):
    """The work must stop now. The items in progress get no receipt."""


def whole_number(value: object) -> int:
    """0 for what is none. Digits count, since a setting may come from the environment."""
    number = int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 10 else value
    return number if isinstance(number, int) and not isinstance(number, bool) else 0


def checked_jobs(jobs: object) -> Jobs:
    if jobs == "auto":
        return "auto"
    if not 1 <= (number := whole_number(jobs)) <= MOST_JOBS:
        raise ConfigError(f"jobs is {jobs!r}. Give a whole number from 1 to {MOST_JOBS:,}, or 'auto'.")
    return number


def job_count(jobs: Jobs) -> int:
    if (jobs := checked_jobs(jobs)) != "auto":
        return jobs
    from joblib import cpu_count  # Unlike the standard library's, it heeds a container's CPU quota.

    return min(int(cpu_count()), MOST_JOBS)


class SignalGuard:
    """While it is entered, SIGTERM stops a handler, but never the writing of a receipt.

    Only the main thread can be interrupted. In any other, the work stops once the handler has returned.
    """

    signals: tuple[int, ...] = (signal.SIGTERM,)
    # Why the work must stop, once it must.
    reason: object = None

    def __enter__(self) -> Self:
        self.can_interrupt = threading.current_thread() is threading.main_thread()
        self.guarded_threads: set[int] = set()
        self._previous = {
            each: signal.signal(each, self._handle) for each in self.signals if self.can_interrupt
        }
        return self

    def __exit__(self, *_: object) -> None:
        self.restore_signals()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Marks code that may be interrupted. It raises `Terminated` if the work must stop."""
        try:
            self.guarded_threads.add(threading.get_ident())
            if self.reason:
                raise Terminated
            yield
        except (Exception, SystemExit):
            if not self.reason:  # Otherwise the interruption caused it, and the file is not at fault.
                raise
        finally:
            self.guarded_threads.discard(threading.get_ident())
        if self.reason:  # If the handler swallowed the interruption, its return proves nothing.
            raise Terminated

    def restore_signals(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: object) -> None:
        self.reason = number
        if threading.get_ident() in self.guarded_threads:
            # Only once: a second signal must not cut into the handler's clean-up.
            self.guarded_threads.discard(threading.get_ident())
            raise Terminated


class Crew(AbstractContextManager["Crew"]):
    """Threads that work side by side. An error that ends one, or the thread that made the crew, stops them all.

    Args:
        guard: The caller's way of stopping the work. Any thread may enter it.
        interruptions: They end what the threads are waiting for, as far as that can be done.
        patience: Seconds to wait for them after that, or None for as long as they take.
    """

    def __init__(
        self,
        guard: Callable[[], AbstractContextManager[object]],
        interruptions: Sequence[Callable[[], object]],
        patience: float | None,
    ) -> None:
        self._guard, self._interruptions, self._patience = guard, interruptions, patience
        self._threads: set[threading.Thread] = set()
        self._cause: BaseException | None = None

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        cause = self._cause = self._cause or error
        give_up_at = time.monotonic() + (float("inf") if self._patience is None else self._patience)
        for interrupt in self._interruptions:
            interrupt()
        while self._threads and time.monotonic() < give_up_at:
            time.sleep(0.01)
        if isinstance(error, Terminated) and cause is not error:
            raise cause

    def start(self, work: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._cause = self._cause or error
            finally:
                self._threads.discard(thread)

        # A daemon, so that a container can exit while a handler hangs.
        thread = threading.Thread(target=copy_context().run, args=[run], daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            self._threads.discard(thread)
            raise ConfigError(f"Cannot start another thread ({error}). Lower jobs.") from None
        return thread

    def wait_for(self, *threads: threading.Thread | None) -> None:
        for thread in filter(None, threads):
            while thread.is_alive():
                with self.guard():
                    thread.join(_SECONDS_TO_NOTICE)
        self._check()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Once the work is stopping, neither a return nor an error says anything about a file."""
        self._check()
        try:
            with self._guard():
                yield
        except (Exception, SystemExit):
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if self._cause:
            raise Terminated


class EventLoop:
    """Runs async handlers. It has its own thread, since the caller's may already run a loop, as a notebook's does.

    It starts on first use, and its methods import asyncio themselves: that is slow, and few jobs need it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._calls: set[Any] = set()
        self._is_cancelled = False

    def result(self, awaitable: Awaitable[object]) -> object:
        """Returns or raises only once the awaitable has ended, even if the caller is interrupted."""
        import asyncio

        with self._lock:
            if not self._thread.ident:
                self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
                self._thread.start()
        call = asyncio.run_coroutine_threadsafe(self._outcome(awaitable), self._loop)
        try:
            value, error = call.result()
        except BaseException:
            self.cancel()
            while not call.done():
                with suppress(Terminated):
                    call.result()
            raise
        if isinstance(error, asyncio.CancelledError):
            raise BatchmapError("The handler was cancelled before it had finished.")
        if error:
            raise error
        return value

    def cancel(self) -> None:
        """Only an async handler can be stopped from another thread."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._cancel)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(_SECONDS_TO_CLOSE)

    def _serve(self) -> None:
        import asyncio

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            while not self._closing.is_set():
                # Raised in a task that a handler started, these stop the loop. It runs on, to tell the handler.
                with suppress(SystemExit, KeyboardInterrupt):
                    runner.run(self._closing.wait())

    def _cancel(self) -> None:
        if not self._is_cancelled:  # Cancelling twice would cut into the handlers' clean-up.
            self._is_cancelled = True
            for call in self._calls:
                call.cancel()

    async def _outcome(self, awaitable: Awaitable[object]) -> tuple[object, BaseException | None]:
        import asyncio

        call = cast("asyncio.Task[Any]", asyncio.current_task())
        self._calls.add(call)
        if self._is_cancelled:
            call.cancel()
        try:
            return await awaitable, None
        except BaseException as error:
            return None, error
        finally:
            self._calls.discard(call)
