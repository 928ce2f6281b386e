"""Running a program once for each item, without a shell."""

from __future__ import annotations

import os
import selectors
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from batchmap.errors import BatchmapError
from batchmap.protocol import IN_WORK_VARIABLE, MANIFEST_VARIABLE
from batchmap.protocol.platforms import environment_with
from batchmap.protocol.receipts import Written
from batchmap.worker.crew import Jobs, Terminated
from batchmap.worker.item import Blocked, WorkItem
from batchmap.worker.loop import SECONDS_TO_STOP, refuse_to_start, run_interruptibly, without_secrets
from batchmap.worker.placeholders import (
    FIELDS,
    fill,
    has_placeholder,
    keeping_own_braces,
    uses,
    wrong_placeholder,
)

_ERROR_CHARACTERS = 2000
_KEPT_BYTES = 65_536
_SECONDS_TO_NOTICE = 0.1
_NOT_FOUND = 127


def missing_program(command: Sequence[str]) -> str | None:
    is_known_later = has_placeholder(command[0]) or "{{" in command[0]
    if is_known_later or shutil.which(command[0]):
        return None
    return f"The program {command[0]!r} was not found. Install it, or give its full path."


def wrong_output(command: Sequence[str], output: str | None) -> str | None:
    """Why this command and this output do not go together."""
    has_out = any(uses(word, "out") for word in keeping_own_braces(command))
    if output is None and has_out:
        return (
            "The command has {out}, but nothing says where to publish it. "
            "Add --output or output=, such as 'gs://bucket/{reldir}/{stem}.webm'."
        )
    if output is not None and not has_out:
        return "There is an output, but the command has no {out}. Put {out} where the program takes the path to write."
    return None


def run_command(command: Sequence[str], output: str | None = None, jobs: Jobs = 1) -> None:
    if error := missing_program(command):
        refuse_to_start(error, _NOT_FOUND)
    if error := wrong_placeholder(command) or wrong_output(command, output):
        refuse_to_start(error)
    runs = _Command(keeping_own_braces(command))
    run_interruptibly(runs, output, jobs, runs.stop)


class _Command:
    """The handler that runs the program. It knows which are running, so that one thread can stop them all."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        self._has_result = any(uses(word, "result") for word in words)
        # The worker reads the source, so the program needs no login. Filling in {url} adds to no_proxy.
        # Without it, one reading of the environment serves every file.
        self._environment = None if any(uses(word, "url") for word in words) else environment_with(login={})
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False
        # Signals interrupt only the main thread, so SIGTERM cannot leave a program unrecorded in this one.
        self._starter = ThreadPoolExecutor(1)

    def __call__(self, item: WorkItem) -> Written | None:
        if not self._has_result:
            return self._run(item)
        with tempfile.TemporaryDirectory(prefix="batchmap-", ignore_cleanup_errors=True) as scratch:
            return self._run(item, Path(scratch, "result.json"))

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            running, self._running = list(self._running), set()
        _stop([process.pid for process in running if process.poll() is None])

    def _run(self, item: WorkItem, result: Path | None = None) -> Written | None:
        arguments = [fill(word, item, result) for word in self._words]
        env = dict(self._environment or environment_with(login={}))
        env[IN_WORK_VARIABLE] = env[MANIFEST_VARIABLE]
        for name, value in FIELDS.items():
            with suppress(Blocked):
                env[f"BATCHMAP_{name.upper()}"] = str(value(item))
        try:
            process = self._starter.submit(self._start, arguments, env).result()
            tail = _relay(process)
        except (Terminated, KeyboardInterrupt):
            self.stop()  # Now, while its files are still there.
            raise
        self._running.discard(process)
        if not (code := process.returncode):
            return Written.to_file(result) if result else None
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        said = without_secrets(tail.decode(errors="replace"), len(tail) == _KEPT_BYTES).strip()
        if len(said) > _ERROR_CHARACTERS:
            said = "…" + said[1 - _ERROR_CHARACTERS :]
        raise BatchmapError(f"{PurePosixPath(self._words[0]).name} {how}" + (f": {said}" if said else "."))

    def _start(self, arguments: Sequence[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_stopped:
                raise Terminated
            process = subprocess.Popen(
                arguments,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                # The program inherits a local job's lock, so the job counts as live even if we are killed.
                close_fds=False,
            )
            self._running.add(process)
            return process


def _relay(process: subprocess.Popen[bytes]) -> bytes:
    """Copy a program's standard output and error to ours until it ends.

    Returns the end of its standard error or, if that is blank, of its standard output.
    """
    tails, open_pipes = {1: b"", 2: b""}, selectors.PollSelector()
    pipes: dict[int, Any] = {1: process.stdout, 2: process.stderr}
    for to, pipe in pipes.items():
        open_pipes.register(pipe, selectors.EVENT_READ, to)

    def copy(until: Callable[[], bool]) -> None:
        while open_pipes.get_map():
            for (_, number, _, to), _ in open_pipes.select(_SECONDS_TO_NOTICE):
                if chunk := os.read(number, _KEPT_BYTES):
                    tails[to] = (tails[to] + chunk)[-_KEPT_BYTES:]
                    with suppress(OSError):  # A log that is full or closed is no fault of the file's.
                        os.write(to, chunk)
                else:
                    open_pipes.unregister(number)
                    pipes[to].close()
            if until():
                return

    try:
        copy(until=lambda: process.poll() is not None)
        process.wait()
        # A daemon that the program started may keep the pipes open.
        give_up_at = time.monotonic() + 1
        copy(until=lambda: time.monotonic() > give_up_at)
    finally:
        if open_pipes.get_map():
            threading.Thread(target=copy, args=[lambda: False], daemon=True).start()
    return tails[2] if tails[2].strip() else tails[1]


def _stop(pids: Iterable[int]) -> None:
    """One SIGTERM for each program and its descendants, since a shell passes none on. Later, SIGKILL."""
    from psutil import STATUS_ZOMBIE, Process

    def with_descendants(parents: list[Process]) -> list[Process]:
        children = for_processes(lambda parent: parent.children(recursive=True), parents)
        return list(dict.fromkeys(chain(parents, *children)))

    def is_at_work(member: Process) -> bool:
        # An orphan stays a zombie where nothing reaps it.
        return member.is_running() and member.status() != STATUS_ZOMBIE

    family = with_descendants(for_processes(Process, pids))
    for_processes(Process.terminate, family)
    give_up_at = time.monotonic() + SECONDS_TO_STOP
    while any(for_processes(is_at_work, family)) and time.monotonic() < give_up_at:
        time.sleep(0.02)
    for_processes(Process.kill, with_descendants(family))


def for_processes(action: Callable[[Any], Any], processes: Iterable[object]) -> list[Any]:
    """What the action returns for each process, leaving out those that have ended or are closed to us."""
    import psutil

    answers = []
    for process in processes:
        with suppress(psutil.Error, OSError):
            answers.append(action(process))
    return answers
