"""Reading an item's file with no copy of it: `item.open()`, `item.url` and `{url}`."""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

from batchmap.errors import BatchmapError, ConfigError, Unavailable, Unreadable
from batchmap.model import Item
from batchmap.storage.place import Storage, VersionGone
from batchmap.storage.read_ahead import ReadAhead, Recent
from batchmap.worker.earlier_outputs import EarlierOutput
from batchmap.worker.item import for_handler

if TYPE_CHECKING:
    from batchmap.worker.stream_server import Server


_BUFFER = 64 << 10


class Streams:
    """All that reads one item, until `close()`. Nothing is fetched or served until it is asked for."""

    def __init__(self, item: Item, storages: Callable[[str], Storage], recent: Recent) -> None:
        self._item = item
        self._key = item.output or item.key
        self._output: EarlierOutput | None = None
        self._storages = storages
        self._recent = recent
        self._lock = threading.Lock()
        self._content: ReadAhead | None = None
        self._server: Server | None = None
        self._failure: Exception | None = None
        self._closed = False

    def open(self) -> BinaryIO:
        return io.BufferedReader(RawFile(self._key, self._opened().size, self._read), _BUFFER)

    def url(self) -> str:
        from batchmap.worker.stream_server import Server

        size = self._opened().size
        with self._lock, self._reading():
            try:
                self._server = self._server or Server(self._key, size, self._read)
            except OSError as error:
                raise Unavailable(f"Cannot serve {self._item.key} on loopback: {error}") from None
            return self._server.url

    @property
    def failure(self) -> BaseException | None:
        """Why a read failed, if one did. The reader may have taken that for the end of the file."""
        return self._failure and for_handler(self._failure)

    def close(self) -> None:
        self._closed = True
        if self._server:
            self._server.close()
            if self._server.admissions == {False}:
                self._failure = self._failure or ConfigError(
                    f"Cannot read {self._item.key}: its URL answers only the worker's own user, and was "
                    "asked by another. Run the program as the user that runs batchmap."
                )
        if self._content:
            self._content.clear()

    def _opened(self) -> ReadAhead:
        with self._lock, self._reading():
            if self._content is None:
                version = self._version()  # First, since it explains an address that no storage has.
                self._content = ReadAhead(self._storages(self._key), self._key, version, self._recent)
            return self._content

    def _version(self) -> str:
        if not self._item.result_of:
            return self._item.version
        self._output = EarlierOutput(self._item, self._storages)
        if self._output.is_folder:
            raise Unreadable(f"The output {self._key} is a folder, so read it by item.path or {{path}}.")
        return self._output.files[self._key].version

    def _read(self, position: int, wanted: int) -> memoryview:
        content = self._opened()
        with self._reading():
            return content.read(position, wanted)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """The first read that fails ends them all."""
        if self._closed:
            raise BatchmapError(f"{self._item.key} can be read only until its handler returns.")
        if failure := self.failure:
            raise failure from None
        try:
            yield
        except Exception as cause:
            error = self._output.missing() if self._output and isinstance(cause, VersionGone) else cause
            if not self._closed:  # After closing, nobody waits for this read.
                self._failure = self._failure or error
            raise for_handler(error) from None


class RawFile(io.RawIOBase):
    mode = "rb"

    def __init__(self, name: str, size: int, read: Callable[[int, int], memoryview]) -> None:
        """`read` gives up to so many bytes from a position, and none only at the end."""
        self.name = name
        self._size = size
        self._read = read
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        if whence not in origins or origins[whence] + offset < 0:
            # As for a real file, which is how zipfile finds out that one is too short.
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._next(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        rest = io.BytesIO()
        while data := self._next(max(0, self._size - self._position)):
            rest.write(data)
        return rest.getvalue()

    def _next(self, wanted: int) -> memoryview:
        data = self._read(self._position, wanted)
        self._position += len(data)
        return data
