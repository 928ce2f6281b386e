"""Seeing each item through one try, from its start to its receipt. `handlers.py` judges what a handler returns."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from batchmap.errors import BatchmapError
from batchmap.model import Fate, Verdict
from batchmap.protocol.receipts import NEWER_FATES, PUBLISHING, STARTED, WAITING, Receipt, verdict_on
from batchmap.protocol.staging import Manifest
from batchmap.storage import is_local
from batchmap.storage.place import Storage
from batchmap.storage.read_ahead import Recent
from batchmap.text import printable
from batchmap.worker.addresses import Output
from batchmap.worker.crew import Crew, Terminated
from batchmap.worker.downloads import Crowded, Downloads, bytes_in
from batchmap.worker.handlers import EXITED, answers_in, came_from_sigterm, failure_in, verdict_in
from batchmap.worker.item import Blocked, Gone, WorkItem
from batchmap.worker.journal import GroupJournal, SingleJournal
from batchmap.worker.outputs import Publication, size_of
from batchmap.worker.streams import Streams

_FAILURES = (Fate.FAILED, Fate.REJECTED, Fate.BLOCKED, Fate.SUSPECT)
# The disk was full. That is not held against a file until it has had the disk to itself, so no receipt says it.
_NO_ROOM = Fate.UNTOUCHED
# With fewer bytes free, a program's failure is put down to the disk.
_FULL = 64 << 10
# A disk takes a smaller output in less time than a thread and a second receipt would cost.
_WORTH_A_THREAD = 1 << 20
# An item's position in the order of work, and its index in the manifest.
Turn = tuple[int, int]
Each = TypeVar("Each")


@dataclass(eq=False)
class _Try:
    """One try at one item."""

    position: int
    index: int
    work: WorkItem
    # Whether no other item takes up room on the disk.
    is_alone: bool
    publication: Publication | None = None
    verdict: Verdict | None = None
    began: float = field(default_factory=time.monotonic)


@dataclass
class _Job:
    """What one thread carries from an item to the next."""

    # Written together with the next item's start, before its work begins. So a crash repeats one finished
    # item at most.
    unwritten: list[Receipt] = field(default_factory=list)
    upload: threading.Thread | None = None


@dataclass(frozen=True)
class Tries:
    """Works on items and writes their receipts. Several threads may call `work`: each has its own `_Job`."""

    journal: GroupJournal | SingleJournal
    manifest: Manifest
    handler: Callable[[object], object]
    batch: bool
    output: Output | None
    largest_upload_behind: int
    storages: Callable[[str], Storage]
    downloads: Downloads
    crew: Crew
    mask: Callable[[str], str]
    say: Callable[[str], object]
    recent: Recent = field(default_factory=Recent)
    failures: list[int] = field(default_factory=list)
    # Calls to make last, for the items that met a full disk while others were using it.
    crowded: list[list[Turn]] = field(default_factory=list)

    def work(self, calls: Iterable[Sequence[Turn]], *, alone: bool = False) -> None:
        """One job: each of `calls` has the items for one call of the handler."""
        job = _Job()
        try:
            for turns in calls:
                self._do(job, turns, alone)
        finally:
            self._write(job)
        self.crew.wait_for(job.upload)

    def work_on_the_crowded(self) -> None:
        """Try again the items that met a full disk. Call it last, so that each has the disk to itself."""
        if self.crowded:
            self.downloads.make_room()
        for turns in self.crowded:  # It grows while a call for several still finds the disk full.
            self.work([turns], alone=len(turns) == 1)

    def _do(self, job: _Job, turns: Sequence[Turn], alone: bool) -> None:
        with self.crew.guard():
            tries = [self._new_try(position, index, alone) for position, index in turns]
        job.unwritten += [Receipt(each.index, STARTED) for each in tries]
        self._write(job)
        tries[0].began = time.monotonic()
        with ExitStack() as scratches:
            calls = [tries]
            while calls:
                if ready := [each for each in calls.pop(0) if self._prepare(job, each, scratches)]:
                    calls[:0] = self._handle(job, ready, scratches)
                if calls:
                    self._write(job)
        for position, _ in turns:
            self.downloads.discard(position)
        # Only a full disk leaves some of several without a verdict.
        if len(tries) > 1 and (rest := [(each.position, each.index) for each in tries if not each.verdict]):
            job.unwritten += [Receipt(index, WAITING) for _, index in rest]
            self.crowded.extend(_halves(rest))

    def _write(self, job: _Job) -> None:
        receipts, job.unwritten = job.unwritten, []
        if receipts:
            self.journal.write(receipts)
        for index, news in receipts:
            if isinstance(news, Verdict):
                why = f": {news.error}" if news.error and news.fate in (Fate.DONE, *NEWER_FATES) else ""
                line = printable(f"batchmap: {news.fate} {self.manifest.items[index].key}{why}")
                self.say(self.mask(line) if why or self._keys_hold_secrets else line)

    @cached_property
    def _keys_hold_secrets(self) -> bool:
        """Asked once, since masking reads the whole environment."""
        keys = "\n".join(printable(item.key) for item in self.manifest.items)
        return self.mask(keys) != keys

    def _new_try(self, position: int, index: int, alone: bool) -> _Try:
        manifest, item = self.manifest, self.manifest.items[index]
        work = WorkItem(
            item,
            manifest.pipeline,
            partial(self.downloads.fetch, position),
            source=manifest.source,
            fetch_companions=partial(self.downloads.fetch_companions, position, manifest.companions_of(item)),
        )
        return _Try(position, index, work, alone or len(manifest.items) == 1 or manifest.task_per_file)

    def _prepare(self, job: _Job, each: _Try, scratches: ExitStack) -> bool:
        """Give the item a fresh `out`. If it can have no output, end its try with the reason and return False."""
        if (output := self.output) is None:
            return True

        def prepare() -> None:
            store = self.storages(output.root).outputs(output.root)
            each.publication = Publication(
                output, store, self.manifest, self.manifest.items[each.index], each.work
            )
            each.work._out = each.publication.prepare(scratches.enter_context(_scratch()))

        if failure := self._attempt(prepare)[1]:
            self._end(job, each, failure)
        return failure is None

    def _handle(self, job: _Job, tries: list[_Try], scratches: ExitStack) -> list[list[_Try]]:
        """Call the handler once. Returns the further calls that its items need."""
        works = [each.work for each in tries]
        streams = [Streams(self.manifest.items[each.index], self.storages, self.recent) for each in tries]
        given = list(works)  # The handler may sort or empty it.
        with ExitStack() as reading:
            for work, stream in zip(works, streams, strict=True):
                work._streams = reading.enter_context(closing(stream))
            value, failure = self._attempt(partial(self.handler, given if self.batch else works[0]))
        is_blamed = failure and failure.fate in (Fate.FAILED, Fate.REJECTED)
        if failure and is_blamed and shutil.disk_usage(tempfile.gettempdir()).free < _FULL:
            failure = failure._replace(fate=_NO_ROOM)
        # If storage let the handler down, that is the cause to report, and not the handler's own error.
        was_let_down = streams[0].failure or isinstance(works[0]._unread, Blocked | Gone)
        if failure and len(tries) == 1 and failure.fate not in NEWER_FATES and not was_let_down:
            self._end(job, tries[0], failure)
            return []
        if failure and failure.fate is _NO_ROOM and len(tries) > 1:
            return []
        # A file that could not be read is neither done nor judged, even if the handler caught the error.
        rest = []
        for each, stream in zip(tries, streams, strict=True):
            unread = self._verdict_after(error) if (error := stream.failure or each.work._unread) else None
            if unread is None:
                rest.append(each)
            elif stream.failure or unread.fate is not _NO_ROOM or len(tries) == 1:
                self._end(job, each, unread)
        if failure is None:
            is_in_order = len(works) == 1 or list(map(id, given)) == list(map(id, works))
            answers = (
                answers_in(value, works, is_in_order, self._answer) if self.batch else [self._answer(value)]
            )
            verdicts = dict(zip(tries, answers, strict=True))
            for each in rest:
                self._finish(job, each, verdicts[each], scratches)
        elif len(rest) < len(tries) and failure.fate is not Fate.LATER:
            return [rest]
        elif len(tries) > 1 and failure.fate in (Fate.SKIPPED, Fate.REJECTED):
            return _halves(tries)  # It does not say which file it is about.
        else:
            is_true_of_each = len(tries) == 1 or failure.fate in (Fate.LATER, Fate.BLOCKED)
            for each in rest:
                self._end(job, each, failure if is_true_of_each else failure._replace(fate=Fate.SUSPECT))
        return []

    def _answer(self, value: object) -> Verdict:
        if (failure := failure_in(value)) is not None:
            return self._verdict_after(failure)
        return verdict_on(None if value is EXITED else value)

    def _finish(self, job: _Job, each: _Try, done: Verdict, scratches: ExitStack) -> None:
        if (publication := each.publication) is None or done.fate is not Fate.DONE:
            return self._end(job, each, done)
        if job.upload and job.upload.is_alive():  # A crash during that wait is not this item's fault.
            job.unwritten.append(Receipt(each.index, PUBLISHING))
            self._write(job)
        self.crew.wait_for(job.upload)
        smallest = _WORTH_A_THREAD if is_local(publication.address) else 0
        if not _can_wait(each.work.out, smallest, self.largest_upload_behind):
            self._publish(job, each, publication, done)
            # A single item's receipt goes with the next start. Of several, none may wait for the rest.
            return self._write(job) if self.batch else None
        job.unwritten.append(Receipt(each.index, PUBLISHING))
        kept = scratches.pop_all()

        def upload() -> None:
            with kept:
                self._publish(own := _Job(), each, publication, done)
                self._write(own)

        job.upload = self.crew.start(upload)

    def _publish(self, job: _Job, each: _Try, publication: Publication, done: Verdict) -> None:
        size, failure = self._attempt(partial(publication.publish, each.work.out))
        self._end(job, each, failure or done._replace(output=publication.shown, empty=not size))

    def _end(self, job: _Job, each: _Try, verdict: Verdict) -> None:
        if verdict.fate is _NO_ROOM and not each.is_alone:
            each.verdict = verdict
            job.unwritten.append(Receipt(each.index, WAITING))
            self.crowded.append([(each.position, each.index)])
            return
        if verdict.fate is _NO_ROOM:
            verdict = self._blame_for_full_disk(each, str(verdict.error))
        if verdict.fate is Fate.DONE and not self.batch:
            verdict = verdict._replace(seconds=round(time.monotonic() - each.began, 4))
        each.verdict = verdict._replace(error=verdict.error and self.mask(verdict.error))
        job.unwritten.append(Receipt(each.index, each.verdict))
        if verdict.fate in _FAILURES:
            self.failures.append(each.index)

    def _blame_for_full_disk(self, each: _Try, error: str) -> Verdict:
        """For an item that met a full disk while it ran alone.

        It fails if its download is larger than the disk or, for other work, if it had over half of the disk.
        """
        disk = shutil.disk_usage(tempfile.gettempdir())
        if each.work._unread:
            is_too_large = each.work.size > disk.total
        else:
            own = self.downloads.bytes_of(each.position) + (bytes_in(each.work._out) if each.work._out else 0)
            is_too_large = disk.free + own > disk.total / 2
        if is_too_large:
            return Verdict(Fate.FAILED, error)
        return Verdict(Fate.BLOCKED, f"Something else has filled the job's disk, so free some of it. {error}")

    def _attempt(self, action: Callable[[], object]) -> tuple[object, Verdict | None]:
        """What the action returned, or else the verdict that its failure means."""
        try:
            with self.crew.guard():
                return action(), None
        except SystemExit as stop:
            if came_from_sigterm(stop):
                raise Terminated from None
            if stop.code in (None, 0):
                return EXITED, None
            return None, Verdict(Fate.FAILED, f"The handler exited with {stop.code}")
        except (Exception, Gone) as error:
            return None, self._verdict_after(error)

    def _verdict_after(self, error: BaseException) -> Verdict:
        if isinstance(error, Gone):
            return Verdict(Fate.GONE)
        if isinstance(error, BatchmapError):
            return Verdict(Fate.BLOCKED if isinstance(error, Blocked) else _fate_after(error), str(error))
        if verdict := verdict_in(error):
            is_crowded = verdict.fate is Fate.REJECTED and _fate_after(error) is _NO_ROOM
            return verdict._replace(fate=_NO_ROOM) if is_crowded else verdict
        self.say(self.mask("".join(traceback.format_exception(error)).rstrip()))
        return Verdict(_fate_after(error), f"{type(error).__name__}: {error}")


def _fate_after(error: BaseException | None) -> Fate:
    while error is not None:
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        if is_full or isinstance(error, Crowded):
            return _NO_ROOM
        error = error.__context__
    return Fate.FAILED


def _halves(whole: list[Each]) -> list[list[Each]]:
    return [half for half in (whole[: len(whole) // 2], whole[len(whole) // 2 :]) if half]


def _can_wait(out: Path, smallest: int, room: int) -> bool:
    """Whether an output may be uploaded during the next item. Not a link, whose target may be deleted by then."""
    try:
        return smallest <= size_of(out) < room and not any(map(Path.is_symlink, (out, *out.rglob("*"))))
    except OSError:
        return False


@contextmanager
def _scratch() -> Iterator[str]:
    """A temporary folder that is quick to remove if it holds only files."""
    folder = tempfile.mkdtemp(prefix="batchmap-")
    try:
        yield folder
    finally:
        try:
            for name in os.listdir(folder):  # noqa: PTH208
                os.unlink(f"{folder}/{name}")  # noqa: PTH108
            os.rmdir(folder)  # noqa: PTH106
        except OSError:
            with suppress(OSError), tempfile.TemporaryDirectory(prefix="batchmap-") as thorough:
                Path(folder).replace(thorough)
