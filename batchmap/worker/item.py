"""What a handler is given."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar, cast

from batchmap.errors import BatchmapError, Unreadable
from batchmap.model import UNVERSIONED, Item
from batchmap.sources.spec import SourceSpec
from batchmap.storage.place import VersionGone

Fetched = TypeVar("Fetched")


class Gone(BaseException):
    """The recorded version no longer exists. A handler's `except Exception` must not hide that."""


class Blocked(BatchmapError):
    """Storage refused or did not answer, or a setting is wrong, which says nothing about the file."""


def for_handler(error: Exception) -> BaseException:
    """What an error of storage means for the item that was being read."""
    if isinstance(error, VersionGone):
        return Gone(*error.args)
    if isinstance(error, BatchmapError) and not isinstance(error, Unreadable):
        return Blocked(str(error))
    return error


class _Streams(Protocol):
    def open(self) -> BinaryIO: ...

    def url(self) -> str: ...


class WorkItem:
    """One file to process.

    Attributes:
        key: The file's full URI or absolute path.
        name: The last part of the key.
        version: The generation that was listed.
        size: In bytes.
        idempotency_key: The same on every try at this version.
        interval: The data interval that the item belongs to, or None.
        result: With `Results`, what the earlier pipeline returned for this file. Otherwise None.
        output: With `Results`, the address of its output, which `path`, `open()` and `url` then read.
    """

    def __init__(
        self,
        item: Item,
        pipeline: str,
        fetch: Callable[[], Path | None],
        *,
        source: SourceSpec | None = None,
        fetch_companions: Callable[[], list[Path]] = list,
    ) -> None:
        self.key = item.key
        self.name = item.key.rpartition("/")[2]
        self.version = item.version
        self.size = item.size
        self.idempotency_key = item.idempotency_key(pipeline)
        self.interval = item.interval
        self.result: Any = json.loads(item.result) if item.result else None
        self.output = item.output
        self._fetch = fetch
        self._fetch_companions = fetch_companions
        self._fetched: dict[object, Any] = {}
        # On Python 3.11, cached_property has one lock for all items.
        self._lock = threading.Lock()
        # Why the handler's last request for the file, or its companions, was not met.
        self._unread: BaseException | None = None
        self._source = source
        self._out: Path | None = None
        self._streams: _Streams | None = None

    def __repr__(self) -> str:
        return f"WorkItem({self.key!r})"

    @property
    def relpath(self) -> str:
        """The key below the pattern's last fixed folder, or the last before a date."""
        if self._source is None:
            raise Blocked(
                "relpath and reldir need the source's pattern, which this manifest does not hold. "
                "Upgrade batchmap where the pipeline runs."
            )
        return self._source.relative(self.key)

    @property
    def reldir(self) -> str:
        """The folders of `relpath`. Empty for a file that is directly in the fixed folder."""
        return self.relpath.rpartition("/")[0]

    @property
    def out(self) -> Path:
        """Where to write the output: a fresh scratch path, or an empty folder. It is published after success."""
        if self._out is None:
            raise Blocked("item.out needs an output. Give one, such as output='gs://bucket/{relpath}.json'.")
        return self._out

    @property
    def path(self) -> Path:
        """A local path to exactly this version, with its companions beside it.

        A download is deleted when the handler returns.
        """
        self._require_file("has no path")
        _ = self.companions
        return self._once(self._fetch)

    @property
    def companions(self) -> list[Path]:
        """Local paths to the files that `ready_when=` names, in its order and as they are now."""
        return self._once(self._fetch_companions)

    def open(self) -> BinaryIO:
        """Exactly this version as a binary, seekable file, with no copy. It works until the handler returns."""
        return self._streams_of_file("cannot be opened").open()

    @property
    def url(self) -> str:
        """A loopback HTTP address that serves exactly this version, with no copy, until the handler returns."""
        return self._streams_of_file("has no URL").url()

    def _once(self, fetch: Callable[[], Fetched | None]) -> Fetched:
        with self._lock:
            if fetch not in self._fetched:
                self._unread = Unreadable(f"The handler did not wait for the download of {self.key}.")
                try:
                    if (found := fetch()) is None:
                        raise VersionGone(self.key)
                except Exception as error:
                    self._unread = for_handler(error)
                    raise self._unread from None
                self._fetched[fetch], self._unread = found, None
            return cast(Fetched, self._fetched[fetch])

    def _streams_of_file(self, lack: str) -> _Streams:
        self._require_file(lack)
        if self._streams is None:
            raise BatchmapError(f"{self.key} {lack} outside a worker's handler.")
        return self._streams

    def _require_file(self, lack: str) -> None:
        if self.version == UNVERSIONED:
            raise BatchmapError(f"A value from Items() is not a file, so it {lack}. Use its key.")
