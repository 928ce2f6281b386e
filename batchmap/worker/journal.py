"""Storing the receipts of jobs that run side by side in as few writes as possible."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from batchmap.protocol.platforms import mount_of
from batchmap.protocol.receipts import STARTED, Log, Receipt
from batchmap.protocol.staging import Staging
from batchmap.storage.local import LocalStorage

# A write waits for other jobs' receipts for this share of the time that the last write took, up to a limit.
_SHARE_TO_WAIT = 0.25
_LONGEST_WAIT = 0.05


@dataclass
class _Group:
    receipts: list[Receipt] = field(default_factory=list)
    writers: int = 0
    stored: Future[None] = field(default_factory=Future)


class GroupJournal:
    """Receipts that arrive at nearly the same time go into one write."""

    def __init__(self, staging: Staging, jobs: int, earlier_tries: int) -> None:
        self._staging, self._jobs = staging, jobs
        self._log = Log(earlier_tries)
        self._joined = threading.Condition()
        self._open = _Group()
        self._disk = _disk_of(staging)
        self._wait = 0 if self._disk else _LONGEST_WAIT

    def write(self, receipts: Sequence[Receipt]) -> None:
        """Returns once they are stored. Whoever opens a group writes it, and groups do not wait for each other."""
        with self._joined:
            group = self._open
            group.receipts += receipts
            group.writers += 1
            is_first = group.writers == 1
            self._joined.notify_all()
        if is_first:
            try:
                self._store(group)
            except BaseException as error:
                group.stored.set_exception(error)
                raise
            group.stored.set_result(None)
        group.stored.result()

    def _store(self, group: _Group) -> None:
        with self._joined:
            try:
                self._joined.wait_for(lambda: group.writers >= self._jobs, self._wait)
            finally:
                self._open = _Group()
            if self._disk:
                name, lines = self._log.ending(group.receipts)
                return self._disk.append(f"{self._staging.folder}/{name}", lines)
            name, page = self._log.add(group.receipts)
        began = time.monotonic()
        self._staging.write_page(name, page)
        self._wait = min((time.monotonic() - began) * _SHARE_TO_WAIT, _LONGEST_WAIT)


def _disk_of(staging: Staging) -> LocalStorage | None:
    """Where appending is cheap. A FUSE mount may be a bucket, which takes one write a second to a name."""
    if isinstance(staging.storage, LocalStorage) and " - fuse" not in mount_of(
        Path(staging.folder).resolve()
    ):
        return staging.storage
    return None


@dataclass
class SingleJournal:
    """A file for each receipt, which a scheduler of any release can read."""

    staging: Staging
    # A crash is blamed on every item that has a start file, so those are written only if items run one at a time.
    notes_starts: bool

    def write(self, receipts: Sequence[Receipt]) -> None:
        for position, news in receipts:
            if not isinstance(news, str):
                self.staging.write_verdict(position, news)
            elif news == STARTED and self.notes_starts:
                self.staging.write_receipt(position, STARTED)
