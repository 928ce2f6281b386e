"""Local copies of a batch's files, fetched ahead while the handler works."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from batchmap.errors import Unreadable
from batchmap.model import Item
from batchmap.protocol.platforms import PLATFORMS, mount_of
from batchmap.storage import is_local
from batchmap.storage.place import Storage, VersionGone
from batchmap.text import file_size
from batchmap.worker.earlier_outputs import EarlierOutput

# Fetching ahead is limited in files as well as in bytes, so that few small files are fetched in vain.
_FEWEST_FILES_AHEAD = 32
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 4, 64
_TRIES = 3
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# For a transfer's buffers, and what the kernel keeps for the container.
_SPARE = 32 << 20


class Crowded(Unreadable):
    """Other files take up the memory. As after a full disk, the file is tried again alone."""


class Downloads:
    """Nothing is downloaded until the handler first asks for a path."""

    def __init__(
        self, items: Sequence[Item], storages: Callable[[str], Storage], budget: int, jobs: int
    ) -> None:
        self._items = items
        self._storages = storages
        self._budget = budget
        # The largest file and the budget will take this much anyway. Within it, even that file may come ahead.
        self._peak = min(
            max((item.size for item in items if not item.result_of), default=0) + budget, 4 * budget
        )
        # By position and then by key: the bytes that are on the disk, or on their way there.
        self._held: dict[int, dict[str, int]] = {}
        self._held_in_all = 0
        self._is_alone = len(items) == 1
        self._reach = max(_FEWEST_FILES_AHEAD, 4 * jobs)
        self._idle_threads = min(max(_FEWEST_AT_ONCE, 2 * jobs), _MOST_AT_ONCE)
        self._lock = threading.RLock()
        # Only positions between these two are fetched ahead. An earlier file may be in use.
        self._next = self._horizon = 0
        self._ahead: dict[int, Future[Path | None]] = {}
        self._scratch = Path(tempfile.mkdtemp(prefix="batchmap-"))
        self._memory = memory_limit() if is_in_memory(self._scratch) else None

    def close(self) -> None:
        with self._lock:
            self._next = len(self._items)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def fetch(self, position: int) -> Path | None:
        ahead = self._take(position)
        # If fetching ahead failed, this try raises the cause for the item that it belongs to.
        path = ahead.result() if ahead and not ahead.exception() else self._download(position)
        with self._lock:
            self._horizon = min(max(self._horizon, position + 1 + self._reach), len(self._items))
            while self._idle_threads and (later := self._reserve()):
                self._idle_threads -= 1
                # A daemon, so that SIGTERM need not wait for a download.
                threading.Thread(target=self._download_ahead, args=[later], daemon=True).start()
        return path

    def fetch_companions(self, position: int, keys: Sequence[str]) -> list[Path]:
        """Beside the file and as they are now. Never ahead: their size is not known.

        Not the versions that were listed: a marker that is often rewritten would then hold its files for ever.
        """
        return [self._fetch_current(position, key) for key in keys]

    def discard(self, position: int) -> None:
        def remove(_: object = None) -> None:
            shutil.rmtree(self._scratch / str(position), ignore_errors=True)
            with self._lock:
                self._held_in_all -= sum(self._held.pop(position, {}).values())

        if ahead := self._take(position):  # Fetched for nothing, and it may still be arriving.
            ahead.add_done_callback(remove)
        elif self._needs_a_copy(position):
            remove()

    def make_room(self) -> None:
        """Delete what was fetched ahead, and fetch ahead no more. No file may be in use."""
        with self._lock:
            self._next, self._is_alone, ahead = len(self._items), True, dict(self._ahead)
        wait(ahead.values())
        for position in ahead:
            self.discard(position)

    def bytes_of(self, position: int) -> int:
        return bytes_in(self._scratch / str(position))

    def _take(self, position: int) -> Future[Path | None] | None:
        with self._lock:
            self._next = max(self._next, position + 1)
            return self._ahead.pop(position, None)

    def _reserve(self) -> tuple[int, Future[Path | None]] | None:
        """The next file to fetch ahead, if there is room for it. The caller holds the lock."""
        if (position := self._next) >= self._horizon or not self._needs_a_copy(position):
            return None
        # An earlier pipeline's output has a size only once it is looked up.
        if not self._hold_ahead(position, 0 if (item := self._items[position]).result_of else item.size):
            return None
        self._next = position + 1
        return position, self._ahead.setdefault(position, Future())

    def _download_ahead(self, reserved: tuple[int, Future[Path | None]] | None) -> None:
        while reserved:
            position, path = reserved
            try:
                path.set_result(self._download(position, is_ahead=True))
            except BaseException as error:
                path.set_exception(error)
            with self._lock:
                reserved = self._reserve()
                self._idle_threads += reserved is None

    def _download(self, position: int, *, is_ahead: bool = False) -> Path | None:
        item = self._items[position]
        output = EarlierOutput(item, self._storages) if item.result_of else None
        if not is_ahead:
            self._hold_now(position, item.key, output.size if output else item.size)
        elif output and not self._hold_ahead(position, output.size):
            raise Crowded  # It is then fetched in its turn.
        if output:
            return output.fetch(self._folder(position))
        return self._storages(item.key).fetch(item.key, item.version, self._folder(position), item.size)

    def _fetch_current(self, position: int, key: str) -> Path:
        storage = self._storages(key)
        for _ in range(_TRIES):  # It may be replaced between the two requests.
            if (info := storage.current(key)) is None:
                break
            self._hold_now(position, key, info.size)
            if path := storage.fetch(key, info.version, self._folder(position), info.size):
                return path
        raise VersionGone(key)

    def _hold(self, position: int, key: str, size: int) -> None:
        own = self._held.setdefault(position, {})
        self._held_in_all += size - own.get(key, 0)
        own[key] = size

    def _hold_ahead(self, position: int, size: int) -> bool:
        with self._lock:
            ahead = size + sum(sum(self._held[each].values()) for each in self._ahead)
            in_all = size + self._held_in_all
            if ahead >= self._budget and in_all >= self._peak:
                return False
            # Of a disk in memory, half is left to the work in progress and its outputs.
            if self._memory and in_all > (self._memory - memory_in_use()) / 2:
                return False
            self._hold(position, self._items[position].key, size)
        return True

    def _hold_now(self, position: int, key: str, size: int) -> None:
        """A disk in memory does not say that it is full, so say it here, before the container is killed."""
        if not self._needs_a_copy(position):
            return
        with self._lock:
            self._hold(position, key, size)
            if not self._memory:
                return
            room, own = self._memory - memory_in_use(), sum(self._held[position].values())
            # Among other files, an output may still wait for its upload.
            if self._held_in_all <= room - (0 if self._is_alone else min(size, self._memory // 8)):
                return
            self._hold(position, key, 0)
            is_too_large = own > (room if self._is_alone else self._memory)
        raise (Unreadable if is_too_large else Crowded)(
            f"Cannot download {key}: it needs {file_size(own)}, and the job's disk is in its memory, of which "
            f"{file_size(max(room, 0))} is free. Read it with {{url}} or item.open(), which make no copy, "
            "or give the job more memory."
        )

    def _folder(self, position: int) -> Path:
        folder = self._scratch / str(position)
        if self._needs_a_copy(position):
            folder.mkdir(exist_ok=True)
        return folder

    def _needs_a_copy(self, position: int) -> bool:
        address = self._items[position].output or self._items[position].key
        return address.endswith("/") or not is_local(address)


def bytes_in(path: Path) -> int:
    """Of a file, or of all the files in a folder."""
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def default_budget() -> int:
    """Bytes to hold ahead. Memory counts too, because Cloud Run keeps its file system there."""
    return min(shutil.disk_usage(tempfile.gettempdir()).free, memory_limit()) // 8


def memory_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def memory_in_use() -> int:
    """By this process, apart from its files and the pages that the kernel can read again."""
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE") + _SPARE


def is_in_memory(folder: Path) -> bool:
    """Such a disk need never report that it is full: the container is killed instead."""
    # On Cloud Run, only a mounted volume can be anything else.
    on_cloud_run = any(name in os.environ for name in PLATFORMS["Cloud Run"].markers)
    is_on_root = folder.stat().st_dev == Path("/").stat().st_dev
    return (on_cloud_run and is_on_root) or bool(re.search(" - (tmpfs|ramfs) ", mount_of(folder.resolve())))
