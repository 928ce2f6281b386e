"""The worker as a container's process: its environment, its signals and its exit code."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from batchmap.errors import BatchmapError, ConfigError
from batchmap.limits import parse_limit
from batchmap.protocol import IN_WORK_VARIABLE, MANIFEST_VARIABLE, TOKEN_VARIABLE, platforms
from batchmap.protocol.staging import OWNER, Manifest, Staging
from batchmap.storage import storage_for
from batchmap.text.masking import masked, secrets_in
from batchmap.worker.addresses import Output
from batchmap.worker.crew import Jobs, SignalGuard, Terminated, checked_jobs
from batchmap.worker.handlers import checked_batch, unusable
from batchmap.worker.work import work_through

PREFETCH_VARIABLE = "BATCHMAP_PREFETCH"
# Cloud Run follows SIGTERM with SIGKILL after 10 s.
SECONDS_TO_STOP = 8


def run(
    handler: Callable[[Any], object],
    *,
    output: str | os.PathLike[str] | None = None,
    jobs: Jobs = 1,
    batch: bool | int = False,
) -> None:
    """Call `handler` for each unfinished item of this execution. To fail an item, raise.

    What it returns is the item's result. With `output`, such as `gs://out/{reldir}/{stem}.json`, what it
    writes to `item.out` is published there. `jobs` items are worked on at once, on threads or, for an
    `async def`, on one event loop. `"auto"` is the number of CPUs that the container may use.

    With `batch`, the handler gets a list of up to that many items, or with True all of them. It may return
    a list of results in the same order, or a dict of them by key. `jobs` then counts calls.

    Returns when every item is finished, and otherwise exits the process with a non-zero code.
    """
    run_interruptibly(handler, output, jobs, lambda: None, batch)


def run_interruptibly(
    handler: Callable[[Any], object],
    output: str | os.PathLike[str] | None,
    jobs: Jobs,
    interrupt: Callable[[], object],
    batch: bool | int = False,
) -> None:
    """`run`, which also calls `interrupt` when the work stops early."""
    if problem := unusable(handler):
        refuse_to_start(problem)
    try:
        batch = checked_batch(batch, checked_jobs(jobs))
        template = None if output is None else Output(output)
    except ConfigError as error:
        refuse_to_start(str(error))
    try:
        staging, manifest = take_charge()
        payer = manifest.source.requester_pays if manifest.source else None
        with SignalGuard() as sigterm:
            failures = work_through(
                staging,
                manifest,
                handler,
                output=template,
                batch=batch,
                jobs=jobs,
                storages=partial(storage_for, payer=payer),
                task_index=platforms.task_index() if manifest.task_per_file else 0,
                prefetch=_prefetch(),
                guard=sigterm.guard,
                interrupt=interrupt,
                patience=SECONDS_TO_STOP,
                mask=without_secrets,
                say=_say,
            )
    except Terminated:
        sys.exit(128 + signal.SIGTERM)
    except BatchmapError as error:
        sys.exit(without_secrets(f"batchmap: {error}"))
    if failures:
        sys.exit(f"batchmap: {failures} of {len(manifest.items)} files failed.")


def refuse_to_start(problem: str, code: int = 1) -> NoReturn:
    """Say that the job can do no file at all, so that none uses an attempt."""
    _say(without_secrets(f"batchmap: {problem}"))
    try:
        take_charge()[0].write_startup_error(without_secrets(problem))
    except BatchmapError as error:
        _say(without_secrets(f"batchmap: {error}"))
    sys.exit(code)


def take_charge() -> tuple[Staging, Manifest]:
    """Become the launch's owner and read its manifest, or exit. Never with 0, which would claim that all is done."""
    if not (uri := os.environ.get(MANIFEST_VARIABLE)):
        sys.exit(f"batchmap: {MANIFEST_VARIABLE} is not set. Start this job from a batchmap pipeline.")
    if os.environ.get(IN_WORK_VARIABLE) == uri:
        sys.exit(
            "batchmap: this program goes through a whole batch, but Local, `batchmap run` or `batchmap exec` "
            "starts it once for each file. Give those a plain command with {path}, or give the handler to InTask."
        )
    staging = Staging(storage_for(uri), uri.rpartition("/")[0])
    name = platforms.execution_name() or os.environ.get(TOKEN_VARIABLE) or staging.folder.rpartition("/")[2]
    if staging.take_ownership(name) != name:
        sys.exit("batchmap: this launch was withdrawn, or another execution owns it. Nothing was done.")
    # Read only as the owner. Before that, the launch could still be withdrawn after the read.
    if (manifest := staging.read_manifest()) is None:
        staging.storage.delete(staging.folder, [OWNER])
        staging.storage.remove_folder(staging.folder)
        sys.exit("batchmap: this launch was withdrawn. Nothing was done.")
    return staging, manifest


def without_secrets(text: str, is_a_tail: bool = False) -> str:
    """Mask the secrets of this process's environment, and any password in a URL on its command line."""
    return masked(text, secrets_in({**os.environ, "": " ".join(sys.argv)}), is_a_tail)


def _prefetch() -> int | None:
    if not (typed := os.environ.get(PREFETCH_VARIABLE, "").strip()):
        return None
    return 0 if typed == "0" else parse_limit("max_bytes_per_job", typed, PREFETCH_VARIABLE) or 0


def _say(text: str) -> None:
    # In one piece, or the lines of several jobs would run together.
    print(f"{text}\n", end="", file=sys.stderr, flush=True)
