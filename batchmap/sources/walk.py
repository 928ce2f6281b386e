"""Listing a tree folder by folder, on this machine or a server. It may hold links and unreadable folders.

A folder that several paths lead to gives each of its files once. The real path comes first and then the
oldest link, so adding a link never changes the key of a file that was already found. A link to a file counts
only if the pattern does not select that file.
"""

from __future__ import annotations

import heapq
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from batchmap.errors import Denied, NotThere
from batchmap.model import Listed, Page
from batchmap.sources.patterns import Pattern, levels, matcher
from batchmap.storage import is_local, parse
from batchmap.storage.paths import NOT_THERE, explained, key_of, unless_not_there, version_of
from batchmap.storage.place import Link, Scan, Storage
from batchmap.text import printable

_LONGEST_NAME = 300
_SCANS_AT_ONCE = 16
_PAGE_SIZE = 1000
_LINKED_SORTED_AT_ONCE = 100_000
_LINK_BYTES_IN_MEMORY = 1 << 20
_NOT_UTF8 = re.compile("[\\udc80-\\udcff]")
# A year short of what a datetime holds, so that each can be shown in any time zone.
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC).timestamp() for year in (2, 9999))


def unlisted(key: str, cause: str) -> str:
    """What the report says of an entry that a listing had to pass over."""
    if len(key) > _LONGEST_NAME:
        key = f"{key[: _LONGEST_NAME * 2 // 3]}…{key[-_LONGEST_NAME // 3 :]}"
    return printable(f"Cannot list {key}: {cause}. Mend that, or leave it out with exclude=.")


class _Folder(NamedTuple):
    # When the youngest link on the way here was made.
    linked_at: int
    path: str
    real: str
    above: frozenset[str]
    reach: Reach


class Walk(ABC):
    """Trouble with the pattern's own folder raises. Any other is `unlisted`, and the walk goes on."""

    def __init__(self, pattern: Pattern, storage: Storage) -> None:
        self._pattern, self._storage = pattern, storage
        self._unlisted: list[str] = []
        self._linked_folders: list[_Folder] = []
        # A line for each link. A tree may hold nothing but links, so they would fill the memory.
        self._linked_files = SpooledTemporaryFile(_LINK_BYTES_IN_MEMORY, "w+")  # noqa: SIM115 - `pages` closes it
        # By real path. A folder is scanned again only if another path to it lets the pattern select other names.
        self._visits: dict[str, tuple[tuple[Reach, str], ...]] = {}

    @abstractmethod
    def _scan(self, folder: _Folder) -> Scan | None:
        """None if the folder is passed over."""

    @abstractmethod
    def _page(self, paths: list[str]) -> Page: ...

    def pages(self) -> Iterator[Page]:
        """Each holds neighbouring keys, so that the ledger can compare it in one range scan."""
        pattern, real = self._pattern, self._storage.real_folder
        root = _Folder(0, pattern.root, real(pattern.root), frozenset(), Reach.of(pattern))
        with self._linked_files:
            if not (pattern.is_literal and self._storage.is_folder(pattern.prefix)):
                yield from self._pages_of(self._below(root))
            # The folder around a named one is not scanned, since it need not be readable.
            elif named := self._enter(root, pattern.folder):
                yield from self._pages_of(self._below(named._replace(real=real(named.path))))
            linked = self._linked()
            while paths := sorted(islice(linked, _LINKED_SORTED_AT_ONCE)):
                yield from self._pages_of(iter(paths))
        if self._unlisted:
            yield self._page([])._replace(unlisted=self._unlisted)

    def _pages_of(self, paths: Iterator[str]) -> Iterator[Page]:
        while some := list(islice(paths, _PAGE_SIZE)):
            yield self._page(some)

    def _linked(self) -> Iterator[str]:
        while self._linked_folders:
            yield from self._below(heapq.heappop(self._linked_folders))
        # Last, since only now are all the paths to their files known.
        self._linked_files.seek(0)
        links = (Link(*json.loads(line)) for line in self._linked_files)
        yield from (link.path for link in links if not self._repeats_a_match(link))

    def _below(self, top: _Folder) -> Iterator[str]:
        """Paths with no further link in them, in key order."""
        # Not recursion: a tree may be deeper than Python's stack.
        stack = [self._contents(top)]
        while stack:
            for entry in stack[-1]:
                if isinstance(entry, str):
                    yield entry
                else:
                    stack.append(self._contents(entry))
                    break
            else:
                stack.pop()

    def _contents(self, folder: _Folder) -> Iterator[str | _Folder]:
        """Its links are kept for later."""
        visits = self._visits.get(folder.real, ())
        is_known = folder.real in folder.above or any(reach == folder.reach for reach, _ in visits)
        if is_known or (scan := self._scan(folder)) is None:
            return
        self._visits[folder.real] = (*visits, (folder.reach, folder.path))
        links = {link.path: link for link in scan.links if self._leads_to_a_file(folder, link)}
        paths = sorted([*scan.paths, *links])
        select, root_length = self._pattern.select, len(self._pattern.root)
        wanted = select(paths, root_length)
        for _, earlier in visits:
            taken = select([earlier + path[len(folder.path) :] for path in paths], root_length)
            wanted = [now and not before for now, before in zip(wanted, taken, strict=True)]
            wanted = self._pattern.or_companions(paths, wanted)
        for path, is_wanted in zip(paths, wanted, strict=True):
            if is_wanted and path in links:
                self._linked_files.write(json.dumps(links[path]) + "\n")
            elif is_wanted:
                yield path
            elif path[-1] == "/" and (inner := self._enter(folder, path)):
                yield inner

    def _leads_to_a_file(self, parent: _Folder, link: Link) -> bool:
        """Any other link is dealt with here."""
        if link.refusal:
            if self._pattern.takes(link.path) or self._enter(parent, f"{link.path}/"):
                self._pass_over(link.path, link.refusal)
        elif not link.real.endswith("/"):
            return True
        elif folder := self._enter(parent, f"{link.path}/"):
            made = max(link.made, parent.linked_at)
            heapq.heappush(self._linked_folders, folder._replace(linked_at=made, real=link.real))
        return False

    def _repeats_a_match(self, link: Link) -> bool:
        """By the nearest folder that was scanned, since the file's own may only be unreadable for now."""
        around = (link.real[: slash.end()] for slash in re.finditer("/", link.real))
        nearest = max(filter(self._visits.__contains__, around), key=len, default="")
        paths = [path + link.real.removeprefix(nearest) for _, path in self._visits.get(nearest, ())]
        # A companion is looked for under its own name, and is no item.
        is_companion = any(map(self._pattern.companions.resembles, [link.path, *paths]))
        return not is_companion and any(map(self._pattern.takes, paths))

    def _enter(self, parent: _Folder, path: str) -> _Folder | None:
        """None if nothing in that subfolder can match."""
        if (reach := parent.reach.entering(self._pattern, path)) is None:
            return None
        name = path[len(parent.path) : -1]
        return _Folder(parent.linked_at, path, f"{parent.real}{name}/", parent.above | {parent.real}, reach)

    def _is_top(self, folder: _Folder) -> bool:
        return folder.path in (self._pattern.root, self._pattern.folder)

    def _pass_over(self, path: str, cause: str) -> None:
        self._unlisted.append(unlisted(key_of(path) if is_local(path) else path, cause))


class LocalWalk(Walk):
    """A scan gives only names, and just the files that are selected cost a `stat`."""

    def pages(self) -> Iterator[Page]:
        with explained("list the folder in Files()"):
            _require_folder(self._pattern)
            yield from super().pages()

    def _scan(self, folder: _Folder) -> Scan | None:
        # One file, whose folder need not be readable.
        if self._pattern.is_literal and folder.path == self._pattern.root:
            file = self._pattern.prefix
            return Scan(list({file, *self._pattern.companions.companions_of(file)}))
        try:
            return self._storage.scan(folder.path)
        except OSError as error:
            if self._is_top(folder) and not isinstance(error, FileNotFoundError):
                raise OSError(error.errno, error.strerror, folder.path) from None
            self._pass_over_unless_gone(folder.path, error)
        return None

    def _page(self, paths: list[str]) -> Page:
        stats = {}
        for path in paths:
            try:
                stat = os.stat(path)  # noqa: PTH116 - a Path for each file would double the time
            except OSError as error:
                self._pass_over_unless_gone(path, error)
                continue
            if not S_ISREG(stat.st_mode):
                continue
            if _EARLIEST < stat.st_mtime < _LATEST:
                stats[path if path.isascii() else key_of(path)] = stat
            else:
                self._pass_over(path, "its modification time is not a possible date")
        versions = {key: version_of(stat) for key, stat in stats.items()}

        def describe(key: str) -> Listed:
            stat = stats[key]
            return Listed(key, versions[key], stat.st_size, datetime.fromtimestamp(stat.st_mtime, UTC))

        return Page(versions, describe)

    def _pass_over_unless_gone(self, path: str, error: OSError) -> None:
        if error.errno not in NOT_THERE:
            self._pass_over(path, error.strerror or str(error))


def _require_folder(pattern: Pattern) -> None:
    place = Path(pattern.fixed_root or pattern.folder)
    with unless_not_there(), suppress(ValueError):  # No path holds a NUL.
        place.stat()
        return
    raise NotThere(f"The folder {place} does not exist. Correct the pattern in Files(), or create it.")


class RemoteWalk(Walk):
    """A scan costs round trips, so several at once run ahead of the walk. Each describes its files too."""

    def __init__(self, pattern: Pattern, storage: Storage) -> None:
        super().__init__(pattern, storage)
        self._pool = ThreadPoolExecutor(_SCANS_AT_ONCE)
        # By folder: its scan, and the `time.monotonic()` at which that ended.
        self._ahead: dict[str, Future[tuple[Scan, float]]] = {}
        self._files: dict[str, Listed] = {}
        self._seen_at = 0.0

    def pages(self) -> Iterator[Page]:
        fixed_root = self._pattern.fixed_root
        try:
            with self._storage.serving("source", self._pattern.folder, "list"):
                yield from super().pages()
        except NotThere:
            if fixed_root is None:
                raise
            # A day without files has no folder, which is no error if the folder before the date exists.
            # There is none to check if the host changes from run to run too.
            if parse(fixed_root).bucket:
                with self._storage.serving("source", fixed_root, "list"):
                    self._storage.scan(fixed_root)
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _scan(self, folder: _Folder) -> Scan | None:
        try:
            ahead = self._ahead.pop(folder.path, None)
            scan, seen_at = ahead.result() if ahead else self._scan_ahead(folder)
        except (NotThere, Denied) as error:
            if self._is_top(folder):
                raise
            if isinstance(error, Denied):
                self._pass_over(folder.path, "Permission denied")
            return None
        self._files.update(scan.files)
        self._seen_at = max(self._seen_at, seen_at)
        return scan

    def _scan_ahead(self, folder: _Folder) -> tuple[Scan, float]:
        with self._storage.serving("source", folder.path, "list"):
            scan = self._storage.scan(folder.path)
        for path in sorted(scan.paths):
            if path[-1] == "/" and (inner := self._enter(folder, path)):
                self._ahead[path] = self._pool.submit(self._scan_ahead, inner)
        return scan, time.monotonic()

    def _page(self, paths: list[str]) -> Page:
        files = {path: self._files[path] for path in paths}
        for path in list(filter(_NOT_UTF8.search, files)):
            self._pass_over(files.pop(path).key, "its name is not valid UTF-8")
        settled_at = self._seen_at + self._storage.time_step

        def describe(key: str) -> Listed:
            """Only for new versions. It waits out the clock's step, so that a later write changes the version."""
            time.sleep(max(0, settled_at - time.monotonic()))
            return files[key]

        return Page({key: file.version for key, file in files.items()}, describe)


# The unmatched rest of each of a glob's alternatives, level by level.
Rests = frozenset[tuple[str, ...]]


class Reach(NamedTuple):
    """What a pattern can still match below a folder. Where two folders' are equal, it selects the same names."""

    included: Rests
    excluded: Rests

    @classmethod
    def of(cls, pattern: Pattern) -> Reach:
        pattern.matches("")  # Raises a clear error for a glob that cannot be used.
        excluded = (each for glob in pattern.exclusions for each in levels(glob))
        return cls(_with_globstars_skipped(levels(pattern.glob)), _with_globstars_skipped(excluded))

    def entering(self, pattern: Pattern, folder: str) -> Reach | None:
        """The reach in a subfolder, whose address ends in a slash. None if nothing in it can match."""
        name = folder[:-1].rpartition("/")[2]
        reach = _shared(Reach(_inside(self.included, name), _inside(self.excluded, name)))
        # An exclusion covers what is inside each name that it matches.
        excludes_all = ("*",) in reach.excluded or ("**",) in reach.excluded
        if not reach.included or (excludes_all and pattern.excludes(folder[len(pattern.root) :] + "any")):
            return None
        return reach


def _inside(rests: Rests, name: str) -> Rests:
    return _with_globstars_skipped(
        rest if rest[0] == "**" else rest[1:] for rest in rests if _level_matcher(rest[0])(name)
    )


def _with_globstars_skipped(rests: Iterable[tuple[str, ...]]) -> Rests:
    """`**` also stands for no folder at all."""
    found = set()
    for rest in filter(None, rests):
        found.add(rest)
        while len(rest) > 1 and rest[0] == "**":
            found.add(rest := rest[1:])
    return frozenset(found)


@lru_cache(maxsize=4096)
def _level_matcher(glob: str) -> Callable[[str], object]:
    return bool if glob == "**" else matcher([glob])


@lru_cache(maxsize=256)
def _shared(reach: Reach) -> Reach:
    """A walk remembers the reach of every folder, and nearly all are equal."""
    return reach
