"""Working through a manifest, with a receipt for each item. It knows nothing of the process that it runs in."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any

from batchmap.chunks import chunks
from batchmap.model import FINAL, UNVERSIONED
from batchmap.protocol.staging import Manifest, Receipts, Staging
from batchmap.storage import service_of, storage_for
from batchmap.storage.place import Storage
from batchmap.worker.addresses import Output
from batchmap.worker.crew import Crew, EventLoop, Jobs, job_count
from batchmap.worker.downloads import Downloads, default_budget
from batchmap.worker.handlers import BatchHandler, Handler, call_to_the_end
from batchmap.worker.journal import GroupJournal, SingleJournal
from batchmap.worker.outputs import refusal_of_all
from batchmap.worker.tries import Tries

log = logging.getLogger(__name__)


def work_through(
    staging: Staging,
    manifest: Manifest,
    handler: Handler | BatchHandler,
    *,
    output: Output | None = None,
    batch: bool | int = False,
    jobs: Jobs = 1,
    storages: Callable[[str], Storage] = storage_for,
    task_index: int = 0,
    prefetch: int | None = None,
    guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    interrupt: Callable[[], object] = lambda: None,
    patience: float | None = None,
    call: Callable[[Callable[[Any], object], object], object] = lambda handler, work: handler(work),
    mask: Callable[[str], str] = str,
    say: Callable[[str], object] = log.info,
) -> int:
    """Do what earlier tries left of a launch that the caller owns. Returns how many items failed.

    Raises `BatchmapError` if a receipt cannot be written. What is no `Exception`, such as `Terminated`,
    passes through.

    Args:
        staging: Where the receipts go.
        manifest: The items.
        handler: Gets a `WorkItem`, and returns its result.
        output: The template of the address at which `item.out` is published.
        batch: The handler gets a list of up to this many items, or with True all. It may return a list of
            results in the same order, or a dict of them by key. If it raises an error, all are suspects, and
            run again in smaller batches. So are those for which it has no answer.
        jobs: How many calls of the handler to make at once. Above 1, each is on a thread.
        storages: Gives the storage, with its credentials, for an input's or output's address, as in
            `partial(storage_for, google=..., aws=...)`. It is asked once for each service.
        task_index: With `task_per_file`, the item that is this task's.
        prefetch: Bytes to download ahead, and bytes of outputs to upload behind. By default, a share of the
            disk and memory.
        guard: Entered around each step of an item: its start, the handler, and publishing. It stops the
            work by raising `Terminated`, on entry or on exit. Several threads may be in it.
        interrupt: Called when the work stops early, to end what the handler's other calls wait for.
        patience: Seconds to wait for those calls then. By default, as long as they take.
        call: Calls the handler with its argument.
        mask: Hides secrets in errors and in what is said.
        say: Gets a line for each item, and tracebacks.
    """
    services: dict[str, Storage] = {}

    def storage(uri: str) -> Storage:
        service = service_of(uri).scheme
        return services.get(service) or services.setdefault(service, storages(uri))

    indexes, receipts = _unfinished(staging, manifest, task_index)
    is_whole = len(indexes) == len(manifest.items) and not manifest.task_per_file
    if output and is_whole and (problem := refusal_of_all(output, manifest)):
        # As a startup error: blocked items would each wait out a delay, even after the setting is mended.
        say(mask(f"batchmap: {problem}"))
        staging.write_startup_error(mask(problem))
        return len(indexes)
    size = max(len(indexes) if batch is True else min(batch, len(indexes)), 1)
    jobs = max(min(job_count(jobs), math.ceil(len(indexes) / size)), 1)
    budget = default_budget() if prefetch is None else prefetch
    # With one task for each file, each looks for its own receipt by name, so none is grouped.
    in_groups = manifest.reads_groups and not manifest.task_per_file
    journal = (
        GroupJournal(staging, jobs, receipts.tries)
        if in_groups
        else SingleJournal(staging, jobs == size == 1)
    )
    if jobs > 1:
        files = {item.output or item.key for item in manifest.items if item.version != UNVERSIONED}
        for address in {service_of(each): each for each in (*files, output.root if output else "")}.values():
            with suppress(Exception):  # It comes again, explained, for the first file that needs the service.
                storage(address).connect()  # Now, since Airflow answers only the task's own thread.
    with (
        closing(Downloads([manifest.items[index] for index in indexes], storage, budget, jobs)) as downloads,
        closing(EventLoop()) as loop,
        Crew(guard, [loop.cancel, interrupt], patience) as crew,
    ):
        tries = Tries(
            journal=journal,
            manifest=manifest,
            handler=partial(call, partial(call_to_the_end, handler, loop)),
            batch=bool(batch),
            output=output,
            largest_upload_behind=budget // jobs if in_groups and not batch else 0,
            storages=storage,
            downloads=downloads,
            crew=crew,
            mask=mask,
            say=say,
        )
        turns = list(enumerate(indexes))
        # What was in progress at a crash runs apart, a call at a time, so that another crash narrows it down.
        innocent = len(indexes) - len(receipts.in_progress) - len(receipts.side_by_side)
        # Each thread, and then this one, takes calls until it gets a None.
        calls = deque([*chunks(turns[:innocent], size), *[None] * (jobs + 1)])
        if jobs > 1:
            crew.wait_for(*[crew.start(partial(tries.work, iter(calls.popleft, None))) for _ in range(jobs)])
        tries.work([*iter(calls.popleft, None), *chunks(turns[innocent:], size)])
        tries.work_on_the_crowded()
    return len(tries.failures)


def _unfinished(staging: Staging, manifest: Manifest, task: int) -> tuple[list[int], Receipts]:
    """What the platform's earlier tries left. A file that may have crashed one goes last."""
    mine = range(len(manifest.items))
    if manifest.task_per_file:  # Thousands of tasks must not each list every receipt.
        return [index for index in mine[task : task + 1] if not staging.is_finished(index)], Receipts()
    receipts = staging.read_receipts(len(manifest.items), contents=False)
    failed = {index for index, verdict in receipts.results.items() if verdict.fate not in FINAL}
    ranks = (
        dict.fromkeys(failed, 1)
        | dict.fromkeys(receipts.side_by_side, 2)
        | dict.fromkeys(receipts.in_progress, 3)
    )
    unfinished = [index for index in mine if index in failed or index not in receipts.results]
    return sorted(unfinished, key=lambda index: ranks.get(index, 0)), receipts
