"""Running each batch in the task that waits for it, and stopping it there.

Two things show that the task lives. A lock in the ledger does even while the process is too busy to write. A
heartbeat does while the lock is lost with its connection. A task counts as dead once it has shown neither for
the grace period, so one that cannot reach the ledger stops itself after half of that, before its retry starts.
"""

from __future__ import annotations

import json
import logging
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self

from batchmap.errors import BatchmapError, ConfigError, Unavailable
from batchmap.host import this_process
from batchmap.model import Ending, Handle, Outcome, Run
from batchmap.protocol.staging import FENCE, MANIFEST, OWNER, LedgerStorage, Staging
from batchmap.records.checks import Check, Result
from batchmap.runners.base import Runner
from batchmap.runners.invocation import Launch
from batchmap.storage.place import Storage
from batchmap.text.masking import masked, secrets_in
from batchmap.text.times import Duration
from batchmap.worker.addresses import Output
from batchmap.worker.crew import Jobs, SignalGuard, Terminated, checked_jobs
from batchmap.worker.handlers import checked_batch, is_airflow_task, unusable
from batchmap.worker.work import work_through

log = logging.getLogger(__name__)

# Files in the execution's staging folder.
_ENDING, _HEARTBEAT, _CANCEL = "ending", "heartbeat", "cancel"
_POLLS_TO_A_BEAT = 5
# Interrupts the main thread. It is ignored by default, so one that arrives late harms nothing.
_WAKE = signal.SIGURG
# A function that swallows the interruption gets another after this long. Sooner would cut into its own clean-up.
_SECONDS_TO_REPEAT = 10
_SECONDS_TO_LET_GO = 5
_TOLD_TO_STOP = Ending(Outcome.PREEMPTED, "The task was told to stop.")
_CUT_OFF = Ending(
    Outcome.PREEMPTED, "The task could not reach the ledger, and stopped so as not to work beside its retry."
)
_active: list[_Stopper] = []


class InTask(Runner):
    """Call a Python function in the mapped task itself, or in the process that calls `Pipeline.run()`.

    Args:
        function: Gets a `WorkItem`, and returns its result. To fail the item, it raises.
        batch: Call it with a list of up to this many items, or with True a whole batch. It may return a list
            of results in the same order, or a dict of them by key.
        jobs: How many calls to make at once, or `"auto"` for one for each CPU.
        output: Where to publish what it writes to `item.out`, such as `gs://out/{reldir}/{stem}.json`.
        timeout: The longest a batch may run.
    """

    remote = False
    in_task = True
    receipts = True
    longest_poll_interval = 15
    _ledger: LedgerStorage | None = None

    def __init__(
        self,
        function: Callable[[Any], object],
        *,
        batch: bool | int = False,
        jobs: Jobs = 1,
        output: str | os.PathLike[str] | None = None,
        timeout: Duration | None = None,
    ) -> None:
        if is_airflow_task(function) or not callable(function):
            raise ConfigError(
                "InTask needs a plain function, without @task: write InTask(load), not InTask(load())."
            )
        if problem := unusable(function):
            raise ConfigError(problem)
        self.jobs = checked_jobs(jobs)
        # A relative folder is fixed now, since the function may change the working folder.
        self.output = None if output is None else Output(output)
        self.function, self.batch = function, checked_batch(batch, self.jobs)
        # Never a repr, which for a partial shows its arguments.
        named = getattr(function, "func", function)
        self.name: str = getattr(named, "__name__", type(named).__name__)
        # By token. It answers polls even if the ending could not be written to the ledger.
        self._endings: dict[str, Ending] = {}
        super().__init__(
            staging="ledger://staging", env=None, timeout=timeout, poll_interval=1, launch_grace="2m"
        )

    def __repr__(self) -> str:
        return f"InTask({self.name})"

    def beside(self, ledger: LedgerStorage) -> Self:
        self._ledger, self._endings = ledger, {}
        return self

    @property
    def storage(self) -> LedgerStorage:
        if self._ledger is None:
            raise ConfigError(
                f"{self!r} keeps its receipts in the ledger, and cannot be followed without it."
            )
        return self._ledger

    def room_for_keys(self) -> None:
        return None

    def checks(self) -> Iterator[Check]:
        yield Check("job", Result.UNCHECKED, f"{self!r} calls your own function, which only a run does.")

    def launch(self, launch: Launch) -> Handle:
        """There is nothing to send: the manifest has been written. The batch's task then calls `work`."""
        if self.function is _elsewhere:
            raise ConfigError(f"{self!r} cannot start here: only the batch's own task has its function.")
        return Handle(launch.token)

    def find(self, token: str, sent_at: datetime) -> Handle | None:
        return None if self.storage.age(self.staging_for(token).manifest_uri) is None else Handle(token)

    def handle_of(self, owner: str) -> Handle:
        return Handle(owner.partition(" ")[0])

    def poll(self, handle: Handle) -> Ending | None:
        staging = self.staging_for(handle.name)
        if ending := self._endings.get(handle.name):
            return ending
        if (owner := staging.owner()) is None:
            if self._is_recent(staging.manifest_uri):
                return None
            owner = staging.take_ownership(FENCE)
        if owner is None:  # Its staging takes no more writes.
            return Ending(Outcome.UNKNOWN, "The execution has been settled.")
        if owner == FENCE:
            return Ending(Outcome.LOST, "The task ended before it began the work.", started=False)
        # In this order: the ending is written before the lock is let go.
        is_alive = self._is_alive(staging, owner)
        if note := self.storage.read(f"{staging.folder}/{_ENDING}"):
            outcome, error, *at = json.loads(note)  # An older release wrote no time.
            return Ending(Outcome(outcome), error, at=datetime.fromtimestamp(at[0], UTC) if at else None)
        died = "The task's process died, as it does when it is killed or runs out of memory."
        return None if is_alive else Ending(Outcome.FAILED, died)

    def cancel(self, handle: Handle) -> bool:
        staging = self.staging_for(handle.name)
        if staging.take_ownership(FENCE) != FENCE:
            self.storage.write(f"{staging.folder}/{_CANCEL}", b"", create_only=True)
        return True

    def work(self, handle: Handle, deadline: float | None, storages: Callable[[str], Storage]) -> bool:
        token, grace = handle.name, self.launch_grace.total_seconds()
        folder = self.staging_for(token).folder
        if self.staging_for(token).owner() is not None:
            return False
        # Wait for a database that restarts, rather than lose a finished file's receipt.
        staging = Staging(self.storage.patient(grace / 2), folder)
        beat = _POLLS_TO_A_BEAT * self.poll_interval.total_seconds()
        heartbeat = _Heartbeat(self.storage, folder, beat=beat, grace=grace, deadline=deadline)
        name = f"{token} {secrets.token_hex(4)} {this_process()}"
        with _Stopper() as stopper, heartbeat.kept(stopper):
            if staging.take_ownership(name) != name:
                return False
            ending = _TOLD_TO_STOP
            try:
                ending = self._work_through(staging, stopper, storages)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                ending = Ending(Outcome.FAILED, f"The work was ended by {type(error).__name__}.")
                raise
            finally:
                self._endings[token] = ending
                with suppress(BatchmapError):
                    note = json.dumps([ending.outcome, ending.error, time.time()]).encode()
                    self.storage.write(f"{folder}/{_ENDING}", note)
        return True

    def _work_through(
        self, staging: Staging, stopper: _Stopper, storages: Callable[[str], Storage]
    ) -> Ending:
        try:
            if (manifest := staging.read_manifest()) is None:
                return Ending(Outcome.LOST, "The launch was withdrawn.")
            failures = work_through(
                staging,
                manifest,
                self.function,
                call=self.host.call,
                jobs=self.jobs,
                output=copy(self.output),  # What a job learns about its folders is kept under this object.
                batch=self.batch,
                storages=storages,
                guard=stopper.guard,
                mask=lambda text: self.host.masked(masked(text, secrets_in(os.environ))),
                say=partial(log.info, "%s"),
            )
        except Terminated:
            return stopper.reason or _TOLD_TO_STOP
        except BatchmapError as error:  # The ledger failed, so no file is at fault.
            return Ending(Outcome.PREEMPTED, str(error))
        if failures:
            return Ending(Outcome.FAILED, f"{failures:,} of {len(manifest.items):,} files failed.")
        return Ending(Outcome.SUCCEEDED)

    def _is_alive(self, staging: Staging, owner: str) -> bool:
        token, _, process = owner.split(" ", 2)
        if self.storage.is_locked(token):
            return True
        if not self.storage.can_lose_locks or self.host.run_has_ended(Run(token, process=process)):
            return False
        return any(self._is_recent(f"{staging.folder}/{name}") for name in (_HEARTBEAT, OWNER))

    def _is_recent(self, uri: str) -> bool:
        age = self.storage.age(uri)
        return age is not None and age < self.launch_grace.total_seconds()

    def _arguments(self) -> dict[str, Any]:
        return {"job": self.name}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> InTask:
        runner = cls(_elsewhere)
        runner.name = arguments["job"]
        runner.poll_interval = timedelta(seconds=arguments["poll_interval"])
        runner.launch_grace = timedelta(seconds=arguments["launch_grace"])
        return runner


class _Stopper(SignalGuard):
    """Stops the function for any reason, from any thread, and passes SIGTERM on afterwards."""

    signals = (signal.SIGTERM, _WAKE)
    reason: Ending | None = None
    _got_sigterm = False
    _next_interruption = 0.0

    def __enter__(self) -> Self:
        _active.append(super().__enter__())
        return self

    def __exit__(self, *_: object) -> None:
        """Airflow, or whoever else had a handler for SIGTERM, gets the signal now."""
        _active.remove(self)
        self.restore_signals()
        if self._got_sigterm:
            signal.raise_signal(signal.SIGTERM)

    def stop(self, reason: Ending) -> None:
        """From any thread, as often as need be. The first reason stands."""
        self.reason = self.reason or reason
        if self.can_interrupt and time.monotonic() >= self._next_interruption:
            self._next_interruption = time.monotonic() + _SECONDS_TO_REPEAT
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGTERM:
            self._got_sigterm, self.reason = True, self.reason or _TOLD_TO_STOP
            self._next_interruption = time.monotonic() + _SECONDS_TO_REPEAT
        if self.reason and threading.get_ident() in self.guarded_threads:
            raise Terminated


class _Heartbeat:
    """Shows that the task lives. It stops the work at a cancel, at the deadline, or without the ledger."""

    def __init__(
        self, storage: LedgerStorage, folder: str, *, beat: float, grace: float, deadline: float | None
    ) -> None:
        self._storage, self._folder, self._token = storage, folder, folder.rpartition("/")[2]
        self._beat, self._grace = beat, grace
        self._deadline = float("inf") if deadline is None else deadline
        self._over = threading.Event()
        # Seconds since the ledger last answered. Counted in ticks and not by the clock, because a process
        # that was frozen has kept its lock, and must not stop itself on waking.
        self._silence = 0.0

    @contextmanager
    def kept(self, stopper: _Stopper) -> Iterator[None]:
        self._storage.hold_lock(self._token)
        # Two threads, because a request to the ledger can hang.
        threads = [
            threading.Thread(target=each, args=[stopper], daemon=True) for each in (self._renew, self._watch)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._over.set()
            for thread in threads:
                thread.join(_SECONDS_TO_LET_GO)

    def _renew(self, stopper: _Stopper) -> None:
        storage = self._storage
        while not self._over.wait(self._beat):
            try:
                if storage.can_lose_locks:
                    storage.write(f"{self._folder}/{_HEARTBEAT}", b"")
                self._silence = 0
                was_given_up = storage.age(f"{self._folder}/{MANIFEST}") is None
                if was_given_up or storage.age(f"{self._folder}/{_CANCEL}") is not None:
                    stopper.stop(Ending(Outcome.CANCELLED, "The work was cancelled."))
            except Unavailable as error:
                log.warning("%s The work goes on for now.", error)
            except BatchmapError as error:
                stopper.stop(Ending(Outcome.PREEMPTED, str(error)))
        storage.release_lock(self._token)

    def _watch(self, stopper: _Stopper) -> None:
        tick = min(self._beat, 0.25)
        while not self._over.wait(tick):
            self._silence += tick * self._storage.can_lose_locks
            if time.time() >= self._deadline:
                stopper.stop(Ending(Outcome.TIMED_OUT, "The work ran past its deadline."))
            if reason := stopper.reason or (self._silence >= self._grace / 2 and _CUT_OFF):
                stopper.stop(reason)
            if self._silence >= self._grace * 0.85 and stopper.guarded_threads and stopper.can_interrupt:
                log.error("%s Its function would not stop, so the process ends.", _CUT_OFF.error)
                os.kill(os.getpid(), signal.SIGKILL)


def _elsewhere(item: object) -> None:
    """Stands for the function in a runner that was rebuilt from the ledger, and only follows the work."""


def _restore_in_child() -> None:
    """A forked child gets the usual signals back, since a process pool ends its members with SIGTERM."""
    for stopper in reversed(_active):
        stopper.restore_signals()


os.register_at_fork(after_in_child=_restore_in_child)
