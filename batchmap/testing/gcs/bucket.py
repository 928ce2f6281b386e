"""How the fake Cloud Storage holds a bucket: sorted columns, which are small and quick to list."""

from __future__ import annotations

import base64
import hashlib
import re
import sys
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import google_crc32c

from batchmap.testing.http import Json

ZONAL_CLASS = "RAPID"
_CACHED_PROJECTIONS = 4


def unordered_generations() -> Iterator[int]:
    """Unique numbers that rise and fall, to expose code that takes the largest for the newest."""
    step = 61_803_398_874_989  # shares no factor with the modulus, so nothing repeats
    start = time.time_ns() // 1000  # so that a ledger which outlives one fake sees the next one's uploads
    return (start + serial * step % 10**14 for serial in count(1))


class Checksums(NamedTuple):
    crc32c: str
    md5: str

    @classmethod
    def of(cls, data: bytes) -> Checksums:
        crc32c = google_crc32c.value(data).to_bytes(4)
        md5 = hashlib.md5(data, usedforsecurity=False).digest()
        return cls(base64.b64encode(crc32c).decode(), base64.b64encode(md5).decode())


@dataclass(frozen=True)
class Details:
    """The parts of an object that bulk loading leaves out."""

    data: bytes | None = None
    checksums: Checksums | None = None
    properties: Json = field(default_factory=dict)  # what clients may set, such as contentType
    metageneration: int = 1
    updated: float | None = None
    storage_class: str = "STANDARD"
    finalized: float | None = None  # in a zonal bucket, where an object is open until then
    key_sha256: str | None = None  # of a customer-supplied encryption key


_NO_DETAILS = Details()


class StoredObject(NamedTuple):
    bucket: str
    name: str
    generation: int
    size: int
    created: float
    details: Details
    # The seconds of its bucket's retention policy.
    retention: float = 0

    @property
    def retained_until(self) -> float | None:
        is_running = self.retention and not self.details.properties.get("eventBasedHold")
        return self.created + self.retention if is_running else None

    @property
    def data(self) -> bytes:
        return bytes(self.size) if self.details.data is None else self.details.data

    @property
    def updated(self) -> float:
        return self.details.updated or self.created

    @property
    def finalized(self) -> float | None:
        return self.details.finalized if self.details.storage_class == ZONAL_CLASS else self.created


@dataclass
class Page:
    """`resume_at` is the lowest name that the next page may hold, or None on the last page."""

    rows: Sequence[int]
    prefixes: list[str]
    resume_at: str | None


class Bucket:
    """Live objects in name order. Python orders strings by code point, which is also UTF-8 byte order."""

    def __init__(self, name: str, created: float) -> None:
        self.name = name
        self.created = created
        self.requester_pays = False
        self.zonal = False
        self.retention = 0.0
        # With a hierarchical namespace. Each ends in a slash, and outlives its objects.
        self.folders: set[str] | None = None
        self._names: list[str] = []
        self._generations = array("q")
        self._sizes = array("q")
        self._created = array("d")
        self._details: dict[str, Details] = {}
        # One more column for each projection listed lately; b"" marks a row not rendered yet.
        self._rendered: dict[Hashable, list[bytes]] = {}
        # Called with what a name held and what it holds now.
        self.on_change: Callable[[StoredObject | None, StoredObject | None], None] | None = None

    def get(self, name: str) -> StoredObject | None:
        row, found = self._locate(name)
        return self._object_at(row) if found else None

    def put(self, stored: StoredObject) -> None:
        row, found = self._locate(stored.name)
        if self.on_change:
            self.on_change(self.get(stored.name), stored)
        target = slice(row, row + found)
        self._add_folders([stored.name])
        self._names[target] = [stored.name]
        self._generations[target] = array("q", [stored.generation])
        self._sizes[target] = array("q", [stored.size])
        self._created[target] = array("d", [stored.created])
        self._details[stored.name] = stored.details
        for column in self._rendered.values():
            column[target] = [b""]

    def put_many(self, sizes: dict[str, int], generations: Iterator[int], created: float) -> None:
        names = sorted(sizes)
        self._add_folders(names)
        plan = list(self._merge_plan(names))
        before = {name: self.get(name) for name in names} if self.on_change else {}

        def merged(old: Any, new: Any) -> Any:
            column = old[:0]
            for old_rows, new_rows in plan:
                column += old[old_rows]
                column += new[new_rows]
            return column

        self._sizes = merged(self._sizes, array("q", map(sizes.__getitem__, names)))
        self._names = merged(self._names, names)
        self._generations = merged(self._generations, array("q", islice(generations, len(names))))
        self._created = merged(self._created, array("d", [created]) * len(names))
        self._rendered = {key: merged(old, [b""] * len(names)) for key, old in self._rendered.items()}
        for replaced in self._details.keys() & sizes.keys():
            del self._details[replaced]
        if self.on_change:
            for name, old in before.items():
                self.on_change(old, self.get(name))

    def delete(self, name: str) -> None:
        row, found = self._locate(name)
        if found:
            if self.on_change:
                self.on_change(self._object_at(row), None)
            del self._names[row], self._generations[row], self._sizes[row], self._created[row]
            self._details.pop(name, None)
            for column in self._rendered.values():
                del column[row]

    def retain(self, seconds: float) -> None:
        self.retention = seconds
        self._rendered.clear()

    def names(self, prefix: str) -> list[str]:
        return self._names[bisect_left(self._names, prefix) : self._end_of(prefix)]

    def page(
        self,
        *,
        prefix: str,
        start: str,
        end: str | None,
        limit: int,
        delimiter: str | None,
        include_trailing_delimiter: bool,
        glob: re.Pattern[str] | None,
    ) -> Page:
        """Up to `limit` objects and folder prefixes, from names that are at least `start` and below `end`."""
        names = self._names
        row = bisect_left(names, max(prefix, start))
        stop = self._end_of(prefix)
        if end is not None:
            stop = min(stop, bisect_left(names, end))

        first_row = row
        rows: Sequence[int]
        prefixes: list[str] = []
        if delimiter:
            rows = []
            while row < stop and len(rows) + len(prefixes) < limit:
                cut = names[row].find(delimiter, len(prefix))
                entry = names[row] if cut < 0 else names[row][: cut + len(delimiter)]
                if glob is None or glob.fullmatch(entry):
                    if cut < 0 or (include_trailing_delimiter and entry == names[row]):
                        rows.append(row)
                    if cut >= 0:
                        prefixes.append(entry)
                row = row + 1 if cut < 0 else self._end_of(entry)
        elif glob:
            matches = glob.fullmatch
            rows = list(islice((each for each in range(row, stop) if matches(names[each])), limit))
            if limit:
                row = rows[-1] + 1 if len(rows) == limit else stop
        else:
            rows = range(row, min(stop, row + limit))
            row += len(rows)

        if row >= stop:
            return Page(rows, prefixes, None)
        # Resume just past the last name seen, so that an object written into the gap is still listed.
        return Page(rows, prefixes, names[row - 1] + "\0" if row > first_row else start)

    def rendered(
        self, rows: Sequence[int], projection: Hashable, render: Callable[[StoredObject], bytes]
    ) -> list[bytes]:
        """The JSON of each row, rendered at most once for each projection."""
        column = self._rendered.pop(projection, None) or [b""] * len(self._names)
        self._rendered[projection] = column
        if len(self._rendered) > _CACHED_PROJECTIONS:
            del self._rendered[next(iter(self._rendered))]
        items = column[rows.start : rows.stop] if isinstance(rows, range) else [column[row] for row in rows]
        if not all(items):
            for position, row in enumerate(rows):
                items[position] = column[row] = column[row] or render(self._object_at(row))
        return items

    def _add_folders(self, names: Sequence[str]) -> None:
        if self.folders is not None:
            self.folders.update(name[: slash.end()] for name in names for slash in re.finditer("/", name))

    def _object_at(self, row: int) -> StoredObject:
        name = self._names[row]
        details = self._details.get(name, _NO_DETAILS)
        return StoredObject(
            self.name,
            name,
            self._generations[row],
            self._sizes[row],
            self._created[row],
            details,
            self.retention,
        )

    def _locate(self, name: str) -> tuple[int, bool]:
        row = bisect_left(self._names, name)
        return row, row < len(self._names) and self._names[row] == name

    def _end_of(self, prefix: str) -> int:
        """The row after the last name that starts with `prefix`."""
        stem = prefix.rstrip(chr(sys.maxunicode))
        return bisect_left(self._names, stem[:-1] + chr(ord(stem[-1]) + 1)) if stem else len(self._names)

    def _merge_plan(self, names: list[str]) -> Iterator[tuple[slice, slice]]:
        """Alternating runs of existing rows and of sorted new `names`, leaving out replaced rows."""
        old = new = 0
        while new < len(names):
            row, found = self._locate(names[new])
            if found:
                run_end = new + 1
            else:
                run_end = bisect_left(names, self._names[row]) if row < len(self._names) else len(names)
            yield slice(old, row), slice(new, run_end)
            old, new = row + found, run_end
        yield slice(old, None), slice(0)
