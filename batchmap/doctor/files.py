"""Listing the source, writing to staging, and moving or deleting finished files."""

from __future__ import annotations

import os
import secrets
import shlex
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from itertools import filterfalse, islice, takewhile
from pathlib import Path

from batchmap.core.binding import BoundPipeline, Settings, check_chain
from batchmap.core.plan import ledger_to_try
from batchmap.doctor.settings import result_of
from batchmap.errors import BatchmapError, Denied, NotThere
from batchmap.host import Host
from batchmap.ledger.work import following
from batchmap.model import Item
from batchmap.records.checks import Check, Result
from batchmap.runners.base import Runner
from batchmap.sources.archive import BadTarget
from batchmap.sources.base import Source
from batchmap.sources.patterns import literal_start
from batchmap.sources.results import Results
from batchmap.storage import is_local, parse, storage_for
from batchmap.storage.place import Purpose, Storage
from batchmap.text import count

_PAGES_SEARCHED = 20


def check_source(source: Source, host: Host) -> Iterator[Check]:
    if not source.pattern and source.keys is None:
        yield Check("source", Result.UNCHECKED, f"{source!r} calls your own function, which only a run does.")
        return
    try:
        yield _first_match(source, host)
    except BatchmapError as error:
        plain, wild = literal_start(source.pattern)
        folder = plain[: plain.rfind("/") + 1] if wild else plain
        yield Check(
            "source",
            result_of(error, host),
            str(error),
            _fix(error, source.storage(host, folder), folder, writes=False),
        )


def check_results(
    pipeline: Settings, source: Results, host: Host, beside: Collection[Settings]
) -> Iterator[Check]:
    with ExitStack() as cleanup:
        try:
            ledger, _ = ledger_to_try(pipeline, host, cleanup)
        except BatchmapError:  # The ledger's own check says why.
            yield Check("source", Result.UNCHECKED, f"{source!r} is in the ledger, which cannot be read now.")
            return
        check_chain(BoundPipeline(pipeline, host, ledger), source, beside)
        results = ledger.read(following.count_results, source.name)
    if results:
        yield Check("source", Result.OK, f"{source!r} has {count(results, 'finished file')}.")
    else:
        yield Check("source", Result.WARNING, f"{source!r} has no finished files yet.")


def _first_match(source: Source, host: Host) -> Check:
    companions, pages = source.spec(host).companions, iter(source.pages(host, {}))
    for page in islice(pages, _PAGES_SEARCHED):
        for key in filterfalse(companions.resembles, page.versions):
            # Listing and reading are separate permissions.
            source.finder(host)(Item(key, page.versions[key], 0))
            return Check("source", Result.OK, f"{source!r} lists, for example, {key}")
    if next(pages, None) is not None:
        return Check(
            "source", Result.WARNING, f"{source!r} can be listed, but its first pages hold no match."
        )
    return Check("source", Result.WARNING, source.explain_no_match(host) or f"{source!r} has no files yet.")


def check_staging(runner: Runner) -> Iterator[Check]:
    if runner.in_task:  # Its staging is the ledger, which has its own check.
        return
    folders = (Path(runner.staging), *Path(runner.staging).parents) if is_local(runner.staging) else ()
    # On Python 3.11, Path.exists raises under a folder that cannot be searched.
    absent = list(takewhile(lambda folder: not os.path.lexists(folder), folders))
    try:
        _probe(runner)
    except BatchmapError as error:
        fix = _fix(error, storage_for(runner.staging, runner.google), runner.staging, writes=True)
        if fix and absent:
            fix = shlex.join(["sudo", "install", "-d", "-o", "USER", runner.staging])
        yield Check("staging", result_of(error, runner.host), str(error), fix)
    else:
        yield Check("staging", Result.OK, f"{runner.staging} can be written, read, listed and cleared.")
    finally:
        for created in absent:
            with suppress(OSError):
                created.rmdir()


def _fix(error: BatchmapError, storage: Storage, folder: str, *, writes: bool) -> str | None:
    if not isinstance(error, NotThere | Denied):
        return error.fix
    return storage.fix_command(folder, is_missing=isinstance(error, NotThere), writes=writes)


def _probe(runner: Runner) -> None:
    storage, folder = runner.storage, f"{runner.staging}/doctor-{secrets.token_hex(8)}"
    storage.delete(folder, ["probe"])  # First, so that nothing is written that could not be removed.
    storage.write(f"{folder}/probe", b"{}", create_only=True)
    try:
        storage.read(f"{folder}/probe")
        storage.names(folder)
    finally:
        storage.delete(folder, ["probe"])
        storage.remove_folder(folder)


def check_tidying(source: Source, host: Host) -> Iterator[Check]:
    try:
        spec = source.spec(host)
    except BadTarget:
        raise
    except BatchmapError:  # It is the source's check to report.
        return
    if not spec.tidies:
        return
    root = spec.fixed_folder
    if parse(root).scheme and not parse(root).rest:
        yield Check("tidying", Result.UNCHECKED, "The bucket changes from run to run.")
        return
    mover = (storage := source.storage(host, root)).mover()
    checks: list[tuple[str, Purpose, str]] = [(root, "removal", f"Finished files may be removed from {root}")]
    if spec.move_to:
        checks.append((spec.move_to, "archive", f"Finished files may be moved to {spec.move_to}"))
    for folder, purpose, fine in checks:
        try:
            mover.check(folder, purpose)
        except BatchmapError as error:
            yield Check("tidying", Result.FAILED, str(error), _fix(error, storage, folder, writes=True))
        else:
            yield Check("tidying", Result.OK, fine)
