"""The record of every item, batch and execution. All SQL lives in this package."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from sqlalchemy.engine import Connection

from batchmap.chunks import chunks
from batchmap.ledger.changes import importing, pausing, pruning, requeueing
from batchmap.ledger.changes.requeueing import Request
from batchmap.ledger.db.database import Database, NotFound, Result
from batchmap.ledger.queries import failures, reports, selecting, status, stories
from batchmap.model import Priority, Run, check_name
from batchmap.records.changes import Change, Import
from batchmap.records.rows import FailureGroup, Finished, ItemPage, ItemRecord, Pruned
from batchmap.records.status import Status
from batchmap.records.story import Story
from batchmap.report import Report
from batchmap.selection import Selection

__all__ = ["Ledger", "NotFound"]

_EVERYTHING = Selection()
_LONG_RESULTS_A_READ = 50


class Ledger(Database):
    """A ledger on SQLite or PostgreSQL. On first use it creates or upgrades its tables.

    A method that takes a pipeline's name raises `NotFound` if the ledger has no such pipeline.

    Args:
        url: A SQLAlchemy URL, such as `postgresql://user:password@host/db` or `sqlite:///ledger.db`.
        setting: Where the URL came from, for error messages.
        create: With False, nothing is created or upgraded, and a missing ledger raises `NotFound`. For inspecting.
        upgrade: With False, a missing ledger is created, but one in an older format is refused.
    """

    def counts(self, name: str) -> dict[str, int]:
        """How many of the pipeline's items are in each state. All are 0 for a pipeline that has not run."""
        return self.read(reports.counts, name)

    def status(self, name: str) -> Status:
        """The backlog, the throughput and the findings of the health check."""
        return self.read(status.status, name)

    def report(self, name: str, run: Run) -> Report:
        """What one run achieved."""
        return self.read(reports.report, name, run)

    def results(self, name: str, *, run: str, dag_id: str | None = None) -> list[Finished]:
        """What a run finished, in that order, without the results that a later one has replaced.

        `dag_id` is needed only if two DAGs use the pipeline and the same run id.
        """
        return self.read(reports.results, name, run, dag_id)

    def failures(self, name: str, *, limit: int | None = 50) -> list[FailureGroup]:
        """Failed and retrying items by the kind of their last error, the largest group first."""
        return self.read(failures.failures, name, limit=limit)

    def why(self, name: str, key: str) -> Story:
        """A file's story, or why it has none. `key` may be just the end of one, such as the file's name."""
        return self.read(stories.why, name, key)

    def items(
        self, name: str, selection: Selection = _EVERYTHING, *, limit: int = 50, after: int | None = None
    ) -> ItemPage:
        """One page of items, the last discovered first. `after` is the `next` of the page before."""
        return self.read(selecting.page_of_items, name, selection, limit, after)

    def export(
        self, name: str, selection: Selection = _EVERYTHING, *, after: int | None = None
    ) -> Iterator[ItemRecord]:
        """Every selected item, in constant memory. A slow reader holds no transaction open."""

        def stream(page: dict[int, ItemRecord | None]) -> Iterator[ItemRecord]:
            while ids := list(page):
                for some in chunks(ids, _LONG_RESULTS_A_READ):
                    long = [each for each in some if not page[each]]
                    whole = self.read(selecting.whole_records, long) if long else {}
                    yield from (page[each] or whole[each] for each in some)
                page = self.read(selecting.next_page, name, selection, ids[-1])

        # A bad name or filter raises here, before a header is written.
        selection = self.read(selecting.with_whole_keys, name, selection)
        return stream(self.read(selecting.next_page, name, selection, after))

    def requeue(
        self,
        name: str,
        selection: Selection,
        *,
        actor: str,
        reason: str | None = None,
        dry_run: bool = False,
        request_id: str | None = None,
        priority: str | None = None,
        undo: bool = False,
    ) -> Change:
        """Put the selected items at the back of the queue with all their attempts, except running ones.

        Files that were moved or deleted are left alone too.

        An empty `Selection()` means every item. A second call with the same `request_id` changes nothing
        and returns the first one's result, so a retried task or a resent form cannot run a file twice.

        `priority` is "high", "normal" or "low", and also moves items that are already waiting. High ones go
        before all others, and low ones get only the jobs that are left. It lasts until the item is finished.

        With `undo`, the selected items that still wait because of a requeue go back to how they stood before
        it. Running items are left alone, and so are those that have a new version since.
        """
        request = Request("undo" if undo else "requeue", selection, Priority.parse(priority), actor, reason)
        return requeueing.submit(self, name, request, dry_run, request_id)

    def skip(
        self,
        name: str,
        selection: Selection,
        *,
        actor: str,
        reason: str | None = None,
        dry_run: bool = False,
        request_id: str | None = None,
        undo: bool = False,
    ) -> Change:
        """Mark the selected pending and failed items `skipped`. The arguments are as for `requeue`.

        With `undo`, the selected items that a person skipped go back to how they stood before.
        """
        request = Request("unskip" if undo else "skip", selection, None, actor, reason)
        return requeueing.submit(self, name, request, dry_run, request_id)

    def import_done(
        self,
        name: str,
        keys: Iterable[str],
        *,
        actor: str,
        prefix: str | None = None,
        reason: str | None = None,
        dry_run: bool = False,
    ) -> Import:
        """Mark keys `done`, also before the pipeline's first run. Running items are left alone.

        A key that the ledger has not seen takes the version that the first listing finds, unless that
        version was written after the import. Importing the same list again changes nothing.
        The whole list is checked before any key is marked.
        """
        check_name(name)
        return importing.import_keys(self, name, keys, prefix, actor, reason, dry_run)

    def pause(self, name: str, *, actor: str, reason: str | None = None, new: bool = False) -> bool:
        """Stop runs from claiming. Discovery and claimed batches go on. False if it was already paused.

        It works before the pipeline's first run. Where other pipelines have run, that needs `new=True`, or
        else it raises `NotFound`: a mistyped name must not pass for a hold on one of them.
        """
        return self.write(pausing.pause, name, actor=actor, reason=reason, new=new)

    def resume(self, name: str) -> bool:
        """False if it was not paused. A name that was only ever paused is forgotten."""
        return self.write(pausing.resume, name)

    def prune(self, name: str, before: datetime, *, dry_run: bool = False) -> Pruned:
        """Remove events and ended runs from before a time. Item rows stay, so nothing runs again.

        Runs of the last 7 days stay, and so do those that left an item unfinished or a result to hand on.
        """
        found, runs = self.read(pruning.prunable, name, before)
        while not dry_run and self.write(pruning.prune_events, name, before):
            pass
        for some in () if dry_run else chunks(runs, pruning.RUNS_A_WRITE):
            self.write(pruning.prune_runs, name, before, some)
        return found


class RolledBack(Ledger):
    """For trying steps out on the real ledger without keeping anything."""

    _undone: Connection | None = None

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Everything inside is one transaction that is rolled back. It holds the lock, so keep it short."""
        _ = self.id
        with self._writer.connect() as conn:
            transaction, self._undone = conn.begin(), conn
            try:
                yield
            finally:
                self._undone = None
                transaction.rollback()

    def _transact(self, work: Callable[[Connection], Result], writes: bool) -> Result:
        if self._undone is not None:
            return work(self._undone)
        assert not writes, "A plan writes only inside undone()"
        return super()._transact(work, writes)
