"""The process that `Local` starts: `batchmap exec`, plus what a cloud platform would do around it."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from batchmap.protocol.variables import MANIFEST_VARIABLE
from batchmap.runners.local_folder import CANCELLED, EXIT_CODE, PID, trim_log
from batchmap.storage.local import LocalStorage
from batchmap.worker.command import run_command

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


if __name__ == "__main__":
    main()
