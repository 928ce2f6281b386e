"""One file to move or delete, and the names that its copy may get."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from batchmap.errors import BatchmapError
from batchmap.storage.paths import LONGEST_NAME


class Retained(BatchmapError):
    """A retention policy or a hold keeps one file from being replaced, moved or deleted. No permission would help."""


class Chore(NamedTuple):
    """One finished version to move or delete."""

    id: int
    key: str
    version: str
    size: int
    # None to delete it.
    target: str | None
    # An earlier try may have got some of the way, or all of it.
    resumed: bool = False

    @property
    def mark(self) -> str:
        return hashlib.sha256(f"{self.key}\n{self.version}".encode()).hexdigest()[:32]

    def places(self) -> Iterator[str]:
        """The target, and then other names for when a different file has it. Each try gets the same ones."""
        assert self.target
        yield self.target
        folder, _, name = self.target.rpartition("/")
        stem, suffix = os.path.splitext(name)  # noqa: PTH122 - an object's name is no path
        for number in itertools.count(1):
            ending = f".{self.mark[:8]}{f'-{number}' if number > 1 else ''}{suffix}"
            room = max(LONGEST_NAME - len(os.fsencode(ending)), 0)
            yield f"{folder}/{os.fsencode(stem)[:room].decode(errors='ignore')}{ending}"
