"""The base class of every service, and what is written once on top of it.

A service to read from is one subclass of `Storage` and one line in `SERVICES`. It gives `explained`, `stat`,
`get`, `read_range` and `scan`. The registry says what else it can do, and everything else is refused for it.
A service that lists by prefix and can be written to starts from `BucketStorage` instead.
"""

from __future__ import annotations

import base64
import errno
import hashlib
import itertools
import mimetypes
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from batchmap.errors import BatchmapError, Unavailable, Unreadable
from batchmap.storage import Ability, refusal, service_of
from batchmap.storage.paths import LONGEST_NAME

if TYPE_CHECKING:
    from batchmap.model import Listed

# The hidden folder under an output's root, for drafts and, on a disk, labels.
OUTPUT_NOTES = ".batchmap-outputs"
# Where Python's table has nothing, or something that players refuse.
_CONTENT_TYPES = {
    ".ts": "video/mp2t",
    ".m4s": "video/iso.segment",
    ".mpd": "application/dash+xml",
    ".mkv": "video/x-matroska",
    ".m4a": "audio/mp4",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".webp": "image/webp",
    ".gz": "application/gzip",
    ".jsonl": "application/x-ndjson",
    ".parquet": "application/vnd.apache.parquet",
}
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


# Why a file is used. It decides which setting and which role an error names.
Purpose = Literal["source", "staging", "output", "removal", "archive"]
_NEEDS: dict[Purpose, Ability] = {
    "source": "list",
    "staging": "stage",
    "output": "outputs",
    "removal": "tidy",
    "archive": "tidy",
}


class VersionGone(Exception):
    """That version was deleted or overwritten."""


class Checksum:
    """The stored checksum of a whole object, in base 64, and that of the bytes seen so far."""

    def __init__(self, algorithm: str, stored: str = "") -> None:
        import google_crc32c

        self.stored = stored
        self._hash = hashlib.new(algorithm, usedforsecurity=False) if algorithm.startswith("sha") else None
        self._extend = (
            google_crc32c.extend if algorithm == "crc32c" else lambda crc, data: zlib.crc32(data, crc)
        )
        self._crc = 0

    def of_file(self, path: Path) -> str:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                self.update(chunk)
        return self.so_far()

    def update(self, data: bytes) -> None:
        if self._hash:
            self._hash.update(data)
        else:
            self._crc = self._extend(self._crc, data)

    def so_far(self) -> str:
        digest = self._hash.digest() if self._hash else self._crc.to_bytes(4)
        return base64.b64encode(digest).decode()


class Info(NamedTuple):
    """What `stat` tells of a file."""

    # The same text that a listing gives.
    version: str
    size: int
    labels: Mapping[str, str] = {}
    checksum: Checksum | None = None
    # The client's own description, for the same service's `copy`.
    raw: Any = None


class Link(NamedTuple):
    """A symbolic link that `scan` has found. One that leads nowhere is left out."""

    path: str
    # When it was made, in any unit.
    made: int = 0
    # Where it leads, as `real_folder` spells paths. A folder's ends in a slash.
    real: str = ""
    # Why it cannot be followed, if so.
    refusal: str = ""


class Scan(NamedTuple):
    """What lies directly in one folder, in any order."""

    # The addresses of all but links. A folder's ends in a slash.
    paths: list[str]
    links: Sequence[Link] = ()
    # From a server: each file, and each link's file, by address.
    files: Mapping[str, Listed] = {}


class Entry(NamedTuple):
    # Unix time.
    written: float
    size: int


class StagingStorage(Protocol):
    """A method answers "not there" only on a direct not-found. Any other trouble raises."""

    def read(self, uri: str) -> bytes | None: ...

    def write(self, uri: str, data: bytes, *, create_only: bool = False) -> None:
        """Write all or nothing. With `create_only`, a file that is already there stays as it is."""

    def names(self, folder: str) -> dict[str, Entry]:
        """The files in a folder."""

    def delete(self, folder: str, names: Sequence[str]) -> None: ...

    def remove_folder(self, folder: str) -> None:
        """Where an emptied folder would stay behind. One that holds files is left alone."""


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


class Mover(ABC):
    """What tidying asks of a service, from many threads. Any step may be repeated, or be the last before a crash."""

    @abstractmethod
    def move(self, chore: Chore) -> str | None:
        """Where that version now is. None if it was deleted or replaced before it could be moved."""

    @abstractmethod
    def remove_version(self, chore: Chore) -> bool:
        """False if that version was not there."""

    @abstractmethod
    def abandon(self, chore: Chore) -> str | None:
        """Leave the file in its place, after a try that was cut short. If it had already moved, say where."""

    @abstractmethod
    def check(self, folder: str, purpose: Purpose) -> None:
        """Raises unless files may be removed from there or, for "archive", put there. It changes nothing."""


class Storage(ABC):
    """One service. An instance serves every address of its scheme, and many threads use it at once.

    A service's own methods raise their client's errors, and callers wrap them in `serving`.
    """

    # For how many seconds after a write another may leave a file's version as it was.
    time_step = 0.0

    # What every service gives.

    def __init__(self, **_: object) -> None:  # noqa: B027 - a service may need no credentials
        """It takes what it needs of the arguments of `storage_for`, and sends no request."""

    @cached_property
    def login(self) -> Mapping[str, str]:
        """For a service that uses `Host.login`: its answer, which `Local` passes on to its jobs."""
        return {}

    def connect(self) -> None:
        """Get the credentials before other threads need them. Airflow answers only the task's own thread."""
        _ = self.login

    @abstractmethod
    def explained(self, purpose: Purpose, uri: str, verb: str) -> AbstractContextManager[None]:
        """Turns the client's errors into `NotThere`, `Denied`, `Unavailable` or `ConfigError`.

        None of those uses up a file's attempts. `Unreadable`, which does, and `VersionGone` pass through.
        """

    @abstractmethod
    def stat(self, uri: str) -> Info | None:
        """None only if the service says that no file has that name."""

    def stat_version(self, key: str, version: str) -> Info:
        """Before `read_range`. Raises as `get` does."""
        if (info := self.stat(key)) and info.version == version:
            return info
        raise VersionGone(key)

    @abstractmethod
    def get(self, key: str, version: str, size: int, path: Path) -> Path:
        """Download exactly that version to `path`, and return that. `size` may only affect speed.

        Raises `VersionGone`, or `Unreadable` where the file itself is the cause and not access or the service.
        """

    @abstractmethod
    def read_range(self, key: str, version: str, start: int, stop: int) -> bytes:
        """These bytes of exactly that version, which lie within it. Raises as `get` does."""

    def scan(self, folder: str) -> Scan:
        """For a service that is listed folder by folder. One that does not exist is an error."""
        raise NotImplementedError

    def is_folder(self, uri: str) -> bool:
        """For such a service: whether a name is to be scanned, and not taken as one file."""
        return not self.current(uri)

    def real_folder(self, folder: str) -> str:
        """For a service with links: the same text for every address of that folder. It ends in a slash."""
        return folder

    def fix_command(self, folder: str, *, is_missing: bool, writes: bool) -> str | None:
        """For `doctor`: a command that creates the bucket or folder, or grants access to it."""
        return None

    # What a service gives if it can hold staging or outputs, or be tidied.

    def get_bytes(self, uri: str) -> bytes | None:
        raise NotImplementedError

    def put_bytes(self, uri: str, data: bytes, *, replace: bool) -> None:
        """All or nothing. Without `replace`, what is already there stays."""
        raise NotImplementedError

    def put(self, uri: str, file: Path, labels: Mapping[str, str], root: str, *, replace: bool) -> bool:
        """As `OutputStore.put`. Drafts go to a hidden folder under `root`."""
        raise NotImplementedError

    def labels(self, uri: str, root: str) -> Mapping[str, str] | None:
        return info.labels if (info := self.stat(uri)) else None

    def entries(self, folder: str) -> dict[str, Entry]:
        """By address: the files in a folder, whose address ends in a slash. A bucket gives those at any depth."""
        raise NotImplementedError

    def below(self, folder: str) -> list[str]:
        return [uri for uri in self.entries(folder) if not uri.endswith("/")]

    def remove(self, uri: str, root: str) -> None:
        """An output. It need not be there."""
        raise NotImplementedError

    def remove_all(self, folder: str, names: Sequence[str]) -> None:
        raise NotImplementedError

    def remove_folder(self, folder: str) -> None:  # noqa: B027 - it may go with its last file
        """Where an emptied folder would stay behind. One that holds files is left alone."""

    def mover(self) -> Mover:
        raise NotImplementedError

    # Written once, for every service.

    @contextmanager
    def serving(self, purpose: Purpose, uri: str, verb: str = "read") -> Iterator[None]:
        """Refuses a purpose that the service has not declared, and otherwise explains its errors."""
        if not service_of(uri).can(_NEEDS[purpose]):
            raise refusal(uri, _NEEDS[purpose])
        try:
            with self.explained(purpose, uri, verb):
                yield
        except (BatchmapError, VersionGone):
            raise
        # Clients raise more than their own errors, such as a RuntimeError for expired credentials.
        # Left as it is, that would use up each file's attempts.
        except Exception as error:
            raise Unavailable(f"Cannot reach {uri} just now: {type(error).__name__}: {error}") from error

    def current(self, key: str) -> Info | None:
        """What an input's name holds now."""
        with self.serving("source", key, "look at"):
            return self.stat(key)

    def has(self, key: str, version: str) -> bool:
        return (info := self.current(key)) is not None and info.version == version

    def fetch(self, key: str, version: str, scratch: Path, size: int = 0) -> Path | None:
        """A local path to exactly that version, downloaded into `scratch` if need be. None if it has gone."""
        with self.serving("source", key):
            try:
                return self.get(key, version, size, download_path(key, scratch))
            except VersionGone:
                return None
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                raise Unreadable(
                    f"Cannot download {key}: it does not fit on the job's disk ({error.strerror}). "
                    "Give the job more disk, or on Cloud Run more memory."
                ) from None

    def read(self, uri: str) -> bytes | None:
        with self.serving("staging", uri):
            return self.get_bytes(uri)

    def write(self, uri: str, data: bytes, *, create_only: bool = False) -> None:
        with self.serving("staging", uri, "write"):
            self.put_bytes(uri, data, replace=not create_only)

    def names(self, folder: str) -> dict[str, Entry]:
        with self.serving("staging", folder, "list"):
            return {uri.rpartition("/")[2]: entry for uri, entry in self.entries(f"{folder}/").items()}

    def delete(self, folder: str, names: Sequence[str]) -> None:
        with self.serving("staging", folder, "delete"):
            self.remove_all(folder, names)

    def outputs(self, root: str) -> OutputStore:
        return OutputStore(self, root)


class OutputStore(NamedTuple):
    """The outputs under one folder. Each carries labels, in ASCII, that appear together with it."""

    storage: Storage
    root: str

    def labels(self, uri: str) -> Mapping[str, str] | None:
        """None if nothing is there. Anyone else's file has none of ours."""
        with self.storage.serving("output", uri):
            return self.storage.labels(uri, self.root)

    def put(self, uri: str, file: Path, labels: Mapping[str, str], *, replace: bool) -> bool:
        """Publish all or nothing. Without `replace`, what is already there stays, and the answer is False."""
        with self.storage.serving("output", uri):
            return self.storage.put(uri, file, labels, self.root, replace=replace)

    def below(self, folder: str) -> list[str]:
        """The files at any depth in a folder, whose address ends in a slash."""
        with self.storage.serving("output", folder):
            return self.storage.below(folder)

    def remove(self, uri: str) -> None:
        with self.storage.serving("output", uri):
            self.storage.remove(uri, self.root)


def content_type(uri: str) -> str:
    """By the last extension alone: `a.csv.gz` is not text."""
    suffix = PurePosixPath(uri).suffix.lower()
    return (
        _CONTENT_TYPES.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0] or "application/octet-stream"
    )


def download_path(key: str, scratch: Path) -> Path:
    """Keep the file's name, whose extension tools go by, unless no file system would take it."""
    name = key.rpartition("/")[2]
    if name in ("", ".", "..") or "\x00" in name:
        name = "file"
    return scratch / name.encode()[-LONGEST_NAME:].decode(errors="ignore")


def corrupt(key: str) -> Unreadable:
    return Unreadable(f"Cannot read {key}: the download does not match its checksum. Upload it again.")
