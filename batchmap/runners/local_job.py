"""The process that `Local` starts: `batchmap exec`, plus what a cloud platform would do around it.

It keeps a few files beside its receipts, so that any later process can attach to it. That folder is named by
the launch's token, which is also the execution's name.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from batchmap.protocol import EXECUTION_VARIABLE, MANIFEST_VARIABLE
from batchmap.storage.local import LocalStorage
from batchmap.worker.command import for_processes, run_command
from batchmap.worker.loop import SECONDS_TO_STOP

if TYPE_CHECKING:
    import psutil

LOCK, PID, EXIT_CODE, CANCELLED, LOG = "job.lock", "job.pid", "job.exit", "job.cancelled", "job.log"
_LONGEST_LOG = 1 << 20
_KEPT_LOG = _LONGEST_LOG // 4
# By then a worker that still answers has killed its command.
_TIME_TO_END = timedelta(seconds=SECONDS_TO_STOP + 2)
_WATCH_SECONDS = 0.05


def main() -> None:
    storage = LocalStorage()
    manifest = os.environ[MANIFEST_VARIABLE]
    folder = Path(manifest).parent
    if storage.read(manifest) is None:  # Withdrawn; writing anything would bring the folder back.
        return
    storage.write(f"{folder}/{PID}", str(os.getpid()).encode())
    if (folder / CANCELLED).exists():
        return
    threading.Thread(target=_watch, args=[folder, threading.get_ident()], daemon=True).start()
    code = 0
    try:
        run_command(sys.argv[2:], output=sys.argv[1] or None)
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr, flush=True)
    storage.write(f"{folder}/{EXIT_CODE}", str(code).encode())


def _watch(folder: Path, worker_thread: int) -> None:
    """However often and from wherever the job is cancelled, the worker gets one SIGTERM."""
    told = False
    while True:
        time.sleep(_WATCH_SECONDS)
        trim_log(folder)
        if not told and (told := (folder / CANCELLED).exists()):
            signal.pthread_kill(worker_thread, signal.SIGTERM)


def is_locked(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def tail(path: Path, size: int = _KEPT_LOG) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
        return file.read(size).decode(errors="replace").strip()
    return ""


def trim_log(folder: Path) -> None:
    """Shorten the log without replacing the file, since the job's programs have it open for appending."""
    with suppress(OSError):
        if (folder / LOG).stat().st_size > _LONGEST_LOG:
            kept = tail(folder / LOG)
            with (folder / LOG).open("ab") as log:
                log.truncate(0)
                log.write(f"{kept}\n".encode()[-_KEPT_LOG:])


def kill_leftovers(folder: Path) -> bool:
    """As when a container ends, kill all that a stopped or killed job left. Returns whether there was any.

    A job that ran to its end keeps its daemons, such as an ssh master, which other jobs may be using.
    """
    import psutil

    if not (pid := tail(folder / PID)):
        return False
    worker, cancelled_at = int(pid), written_at(folder / CANCELLED)
    is_overdue = cancelled_at and datetime.now(UTC) > cancelled_at + _TIME_TO_END
    if not (is_overdue or (folder / EXIT_CODE).exists()):
        try:
            if _belongs(psutil.Process(worker), worker, folder):
                return False
        except psutil.AccessDenied:  # It may well be at work.
            return False
        except (psutil.Error, OSError):
            pass
    if tail(folder / EXIT_CODE) in ("0", "1") and not (folder / CANCELLED).exists():
        return False

    def kill(pid: int) -> bool:
        if is_the_jobs := _belongs(process := psutil.Process(pid), worker, folder):
            process.kill()
        return is_the_jobs

    return any(for_processes(kill, psutil.pids()))


def written_at(file: Path) -> datetime | None:
    with suppress(FileNotFoundError):
        return datetime.fromtimestamp(file.stat().st_mtime, UTC)
    return None


def _belongs(process: psutil.Process, worker: int, folder: Path) -> bool:
    """Whether the process is the job's, by the variable or the lock that it inherited.

    The process group would miss a daemon, and a process id alone may have been reused.
    """
    if process.status() == "zombie":
        return False
    return process.environ().get(EXECUTION_VARIABLE) == folder.name or (
        os.getsid(process.pid) == worker
        and str((folder / LOCK).resolve()) in (file.path for file in process.open_files())
    )


if __name__ == "__main__":
    main()
