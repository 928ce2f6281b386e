"""Running a program once for each item, without a shell."""

from __future__ import annotations

import os
import select
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from batchmap.errors import BatchmapError
from batchmap.protocol.platforms import environment_with
from batchmap.protocol.receipts import Written
from batchmap.worker.crew import Jobs, Terminated
from batchmap.worker.item import Blocked, WorkItem
from batchmap.worker.loop import SECONDS_TO_STOP, refuse_to_start, run_interruptibly, without_secrets
from batchmap.worker.placeholders import (
    FIELDS,
    RELATIVE_FIELDS,
    fill,
    has_placeholder,
    keeping_own_braces,
    uses,
    wrong_placeholder,
)

_ERROR_CHARACTERS = 2000
_KEPT_BYTES = 65_536
_MILLISECONDS_TO_NOTICE = 100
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
    programs = _Programs()
    words = keeping_own_braces(command)
    # The worker reads the source, so the program needs no login.
    environment = partial(environment_with, login={})
    # Filling in {url} adds to no_proxy. Without it, one reading of the environment serves every file.
    has_url = any(uses(word, "url") for word in words)
    once = partial(_run_once, programs, words, environment if has_url else environment().copy)
    handler = partial(_run_for_result, once) if any(uses(word, "result") for word in words) else once
    run_interruptibly(handler, output, jobs, programs.stop)


class _Programs:
    """The programs that are running, so that one thread can stop them all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False
        # Signals interrupt only the main thread, so SIGTERM cannot leave a program unrecorded in this one.
        self._starter = ThreadPoolExecutor(1)

    def run(self, arguments: Sequence[str], env: dict[str, str]) -> tuple[int, bytearray]:
        """The exit code, and the end of its standard error or, if that is blank, of its standard output."""
        process = self._starter.submit(self._start, arguments, env).result()
        relay = _Relay(process)
        try:
            relay.copy(until=lambda: process.poll() is not None)
            code = process.wait()
            # A daemon that the program started may keep the pipes open.
            give_up_at = time.monotonic() + 1
            relay.copy(until=lambda: time.monotonic() > give_up_at)
        finally:
            if relay.pipes:
                threading.Thread(target=relay.copy, args=[lambda: False], daemon=True).start()
        self._running.discard(process)
        return code, relay.tails[2] if relay.tails[2].strip() else relay.tails[1]

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            running, self._running = list(self._running), set()
        _stop(running)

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


class _Relay:
    """Copies a program's standard output and error to ours, and keeps the end of each."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.tails = {1: bytearray(), 2: bytearray()}
        self.pipes = {
            pipe.fileno(): (pipe, to) for to, pipe in enumerate((process.stdout, process.stderr), 1) if pipe
        }
        self._poll = select.poll()
        for number in self.pipes:
            self._poll.register(number, select.POLLIN)

    def copy(self, until: Callable[[], bool]) -> None:
        while self.pipes:
            for number, _ in self._poll.poll(_MILLISECONDS_TO_NOTICE):
                pipe, to = self.pipes[number]
                if chunk := pipe.read(_KEPT_BYTES):
                    self.tails[to] = (self.tails[to] + chunk)[-_KEPT_BYTES:]
                    with suppress(OSError):  # A log that is full or closed is no fault of the file's.
                        os.write(to, chunk)
                else:
                    self._poll.unregister(number)
                    self.pipes.pop(number)[0].close()
            if until():
                return


def _run_for_result(run_once: Callable[[WorkItem, Path], None], item: WorkItem) -> Written | None:
    with tempfile.TemporaryDirectory(prefix="batchmap-", ignore_cleanup_errors=True) as scratch:
        run_once(item, path := Path(scratch, "result.json"))
        return Written.to_file(path)


def _run_once(
    programs: _Programs,
    command: Sequence[str],
    environment: Callable[[], dict[str, str]],
    item: WorkItem,
    result: Path | None = None,
) -> None:
    arguments = [fill(argument, item, result) for argument in command]
    env = environment()
    for name, value in (FIELDS | RELATIVE_FIELDS).items():
        with suppress(Blocked):
            env[f"BATCHMAP_{name.upper()}"] = str(value(item))
    try:
        code, tail = programs.run(arguments, env)
    except (Terminated, KeyboardInterrupt):
        programs.stop()  # Now, while its files are still there.
        raise
    if code:
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        said = without_secrets(tail.decode(errors="replace"), len(tail) == _KEPT_BYTES).strip()
        if len(said) > _ERROR_CHARACTERS:
            said = "…" + said[1 - _ERROR_CHARACTERS :]
        raise BatchmapError(f"{PurePosixPath(command[0]).name} {how}" + (f": {said}" if said else "."))


def _stop(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    """One SIGTERM for each program and its descendants, since a shell passes none on. Later, SIGKILL."""
    import psutil

    def with_descendants(parents: list[psutil.Process]) -> list[psutil.Process]:
        found = list(parents)
        for parent in parents:
            with suppress(psutil.Error):
                found += parent.children(recursive=True)
        return list(dict.fromkeys(found))

    def is_alive(member: psutil.Process) -> bool:
        with suppress(psutil.Error):  # An orphan stays a zombie where nothing reaps it.
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE
        return False

    programs = []
    for process in processes:
        with suppress(psutil.Error):
            programs += [psutil.Process(process.pid)] if process.poll() is None else []
    family = with_descendants(programs)
    for member in family:
        with suppress(psutil.Error):
            member.terminate()
    give_up_at = time.monotonic() + SECONDS_TO_STOP
    while any(map(is_alive, family)) and time.monotonic() < give_up_at:
        time.sleep(0.02)
    for member in with_descendants(family):
        with suppress(psutil.Error):
            member.kill()
