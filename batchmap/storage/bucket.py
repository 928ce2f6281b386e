"""What Cloud Storage and S3 have in common: listing by prefix, the wording of errors, and moving."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

import google_crc32c

from batchmap.errors import ConfigError, Unavailable
from batchmap.model import Listed
from batchmap.storage import parse
from batchmap.storage.place import Chore, Entry, Info, Mover, Purpose, Storage

# A file of this size is sent in slices, over several connections. The few extra requests then do not show.
LARGE = 64 << 20
SLICES_AT_ONCE = 8
NEEDS_CUSTOMER_KEY = (
    "it is encrypted with a customer-supplied key, which batchmap does not have. "
    "Store it without that key, or have the job download it itself."
)
# The label on a moved file. It tells our own copy of a version from anyone else's file.
_MOVED = "batchmap-moved"

# Those that are compared. Without its C extension, CRC32C would be far slower than the network.
CHECKSUMS = ("crc32", "sha1", "sha256", *(["crc32c"] if google_crc32c.implementation == "c" else []))

# One object in a listing, as the client parses it.
RawEntry = dict[str, Any]

# For each purpose: what could not be done, what is said if the bucket is missing, and which bucket needs a grant.
_MISSING = "the bucket {bucket!r} does not exist."
_WORDS: dict[Purpose, tuple[str, str, str]] = {
    "source": ("read {uri}", _MISSING + " Correct the pattern in Files(), or create it.", "the bucket"),
    "staging": (
        "{verb} staging files in {scheme}{bucket}",
        "the bucket does not exist. Correct staging=, or create it.",
        "the staging= bucket",
    ),
    "output": (
        "write the output {uri}",
        _MISSING + " Correct the output, or create it.",
        "the output's bucket",
    ),
    "removal": ("remove {uri}", _MISSING, "the bucket"),
    "archive": ("move a file to {uri}", _MISSING + " Correct move_to=, or create it.", "the move_to= bucket"),
}


def words_for(purpose: Purpose, uri: str, verb: str) -> list[str]:
    at = parse(uri)
    return [each.format(uri=uri, verb=verb, scheme=at.scheme, bucket=at.bucket) for each in _WORDS[purpose]]


def split(uri: str) -> tuple[str, str]:
    """The bucket and the object's name."""
    return (address := parse(uri)).bucket, address.name


class BucketStorage(Storage, Mover):
    # The field of a `RawEntry` that holds the object's name.
    name_field: ClassVar[str]
    # The service's own, which is made on first use.
    client: Any

    def connect(self) -> None:
        _ = self.client

    @abstractmethod
    def raw_pages(
        self, prefix: str, shallow: bool = False, after: str | None = None, until: str | None = None
    ) -> Iterator[list[RawEntry]]:
        """At least the objects with `after < name <= until`. `shallow` leaves out those in subfolders."""

    @abstractmethod
    def versions(self, entries: list[RawEntry]) -> list[str]:
        """It raises if `describe` would for any of them."""

    @abstractmethod
    def describe(self, key: str, entry: RawEntry) -> Listed: ...

    def finished(self, entries: list[RawEntry]) -> list[RawEntry]:
        """Without the objects that are still being written."""
        return entries

    def lists_by_folder(self, uri: str) -> bool:
        """Whether that bucket takes only prefixes that end in a slash, and lists in no order."""
        return False

    @abstractmethod
    def copy(self, chore: Chore, original: Info, target: str, labels: dict[str, str]) -> bool:
        """Of exactly that version, and over nothing. False if the target is taken, or the version has gone."""

    def finish_copy(self, chore: Chore, target: str) -> None:
        """Give the copy what it could not have from the start. An earlier try may have made it."""

    def entries(self, folder: str) -> dict[str, Entry]:
        base = folder.removesuffix(parse(folder).name)
        files = (
            self.describe(base + each[self.name_field], each)
            for page in self.raw_pages(folder)
            for each in page
        )
        return {file.key: Entry(file.modified.timestamp(), file.size) for file in files}

    def original(self, chore: Chore) -> Info | None:
        """The file to tidy, if its name still holds that version."""
        with self.serving("removal", chore.key):
            return info if (info := self.stat(chore.key)) and info.version == chore.version else None

    def mover(self) -> Mover:
        self.connect()
        return self

    def move(self, chore: Chore) -> str | None:
        """A copy that replaces nothing, and then a deletion of only the version that was copied."""
        return self._move(chore, self.original(chore))

    def abandon(self, chore: Chore) -> str | None:
        # A bucket has nothing to put back, and a refusal may be the very reason why tidying was turned off.
        with suppress(ConfigError):
            return self._move(chore, None) if chore.target and not self.original(chore) else None
        return None

    def _move(self, chore: Chore, original: Info | None) -> str | None:
        for target in chore.places():
            with self.serving("archive", target):
                if original and self.copy(chore, original, target, {**original.labels, _MOVED: chore.mark}):
                    break
                found = self.stat(target)
            if found is None:
                if original and self.original(chore):
                    raise Unavailable(f"Cannot move {chore.key} just now: {target} came and went.")
                return None
            if (found.labels.get(_MOVED), found.size) == (chore.mark, chore.size):
                break
        if original:
            self.finish_copy(chore, target)
            self.remove_version(chore)
        return target
