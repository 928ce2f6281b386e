"""Turning a reader's many small reads into a few requests, in bounded memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from batchmap.clouds import in_background
from batchmap.errors import Unavailable
from batchmap.storage.place import Storage, corrupt

_SMALLEST_PIECE = 256 << 10
_LARGEST_PIECE = 4 << 20
_AHEAD_OF_ONE_READER = 24 << 20
# Well below `_KEPT`, or many readers would push out each other's pieces before reading them.
_AHEAD_OF_ALL = 32 << 20
_KEPT = 56 << 20
# A piece is taken to have no reader left if it lay unused while this many bytes were requested.
_ABANDONED_AFTER = 2 * _KEPT
_REQUESTS_AT_ONCE = 8


@dataclass(eq=False)
class _Piece:
    file: ReadAhead
    start: int
    stop: int
    streak: int  # how many bytes before it were requested without a gap
    data: Future[bytes]  # its failure matters only if a reader comes to this piece
    was_read: bool = False
    was_read_to_its_end: bool = False
    used_at: int = 0  # the total of bytes requested when it was last used

    @property
    def size(self) -> int:
        return self.stop - self.start


class Recent:
    """The pieces that were used last. Files share it, so that a whole batch needs no more memory than one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pieces: list[_Piece] = []  # the least recently used first
        self._requested = 0

    def add(self, piece: _Piece) -> None:
        self._requested += piece.size
        piece.used_at = self._requested
        self.pieces.append(piece)
        while sum(max(each.size, _SMALLEST_PIECE) for each in self.pieces) > _KEPT:
            # Unread pieces are dropped last, or readers that take turns would fetch everything twice.
            self.pieces.remove(next(filter(self._is_spent, self.pieces), self.pieces[0]))

    def use(self, piece: _Piece, until: int) -> None:
        self.pieces.remove(piece)
        self.pieces.append(piece)
        piece.was_read, piece.was_read_to_its_end, piece.used_at = True, until >= piece.stop, self._requested

    def _is_spent(self, piece: _Piece) -> bool:
        return piece.was_read_to_its_end or self._requested - piece.used_at > _ABANDONED_AFTER


class ReadAhead:
    """One file, for all its readers.

    A seek costs one small request. The further a reader has come in order, the larger its pieces, and the
    more of them are fetched at once ahead of it.
    """

    def __init__(self, storage: Storage, key: str, version: str, recent: Recent) -> None:
        """It and `read` raise as `Storage.get` does."""
        with storage.serving("source", key):
            info = storage.stat_version(key, version)
        self._storage, self._key, self._version = storage, key, version
        self.size, self._checksum = info.size, info.checksum
        self._recent = recent
        self._lock = recent.lock
        self._pieces = recent.pieces
        self._checked = 0

    def read(self, position: int, wanted: int) -> memoryview:
        """Up to `wanted` bytes, and none only at the end."""
        if position >= self.size or not wanted:
            return memoryview(b"")
        with self._lock:
            piece = self._piece_at(position)
            if piece and piece.data.done() and piece.data.exception():  # It failed earlier, so ask again.
                self._pieces.remove(piece)
                piece = None
            piece = piece or self._request(position, wanted)
            self._recent.use(piece, position + wanted)
            self._request_after(piece, position, wanted)
        data = piece.data.result()
        self._check(piece.start, data)
        return memoryview(data)[position - piece.start :][:wanted]

    def clear(self) -> None:
        with self._lock:
            self._pieces[:] = [piece for piece in self._pieces if piece.file is not self]

    def _piece_at(self, position: int) -> _Piece | None:
        return next((piece for piece in self._own() if piece.start <= position < piece.stop), None)

    def _own(self) -> Iterator[_Piece]:
        return (piece for piece in reversed(self._pieces) if piece.file is self)

    def _request_after(self, piece: _Piece, position: int, wanted: int) -> None:
        goal = min(position + min(max(piece.streak, wanted), _AHEAD_OF_ONE_READER), self.size)
        while piece.stop < goal:
            if (following := self._piece_at(piece.stop)) is None:
                unread = sum(each.size for each in self._pieces if not each.was_read)
                arriving = sum(not each.data.done() for each in self._pieces)
                if unread >= _AHEAD_OF_ALL or arriving >= _REQUESTS_AT_ONCE:
                    return
                following = self._request(piece.stop, position + wanted - piece.stop)
            piece = following

    def _request(self, position: int, wanted: int) -> _Piece:
        start = position - position % _SMALLEST_PIECE
        before = self._piece_at(start - 1)
        streak = before.streak + before.size if before else 0
        size = min(max(streak, position - start + wanted), _LARGEST_PIECE)
        later = [piece.start for piece in self._own() if piece.start > start]
        stop = min(start + size + -size % _SMALLEST_PIECE, self.size, *later)
        piece = _Piece(self, start, stop, streak, in_background(lambda: self._fetch(start, stop)))
        self._recent.add(piece)
        return piece

    def _fetch(self, start: int, stop: int) -> bytes:
        with self._storage.serving("source", self._key):
            data = self._storage.read_range(self._key, self._version, start, stop)
        if len(data) != stop - start:
            raise Unavailable(
                f"Cannot read {self._key} just now: storage sent {len(data)} bytes of a range of {stop - start}."
            )
        return data

    def _check(self, start: int, data: bytes) -> None:
        """The checksum is of the whole file, so it is compared when all has been read in order."""
        if (checksum := self._checksum) is None:
            return
        with self._lock:
            if start <= self._checked < start + len(data):
                checksum.update(data[self._checked - start :])
                self._checked = start + len(data)
            if self._checked == self.size and checksum.so_far() != checksum.stored:
                raise corrupt(self._key)
