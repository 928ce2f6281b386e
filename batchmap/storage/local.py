"""Files on this machine.

Not every file system has attributes, so an output's labels are kept in a note, in one hidden folder under the
output's root. Drafts are there too.
"""

# Each file passes through here, and pathlib would cost more than the system calls do.
# ruff: noqa: PTH103, PTH105, PTH108, PTH113, PTH116, PTH120, PTH123
from __future__ import annotations

import fcntl
import hashlib
import json
import os
import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from stat import S_ISDIR
from typing import TypeVar

from batchmap.errors import Unreadable
from batchmap.storage.paths import (
    NOT_THERE,
    address_of,
    explained,
    flush_name,
    is_taken,
    key_of,
    path_of,
    unless_not_there,
    version_of,
)
from batchmap.storage.place import OUTPUT_NOTES, Entry, Info, Link, Mover, Purpose, Scan, Storage, VersionGone

_STAGING_VERBS = {"read": "read from", "write": "write to", "list": "list", "delete": "delete from"}
# Starts the name of a folder that serves as a lock, where a file system has no hard links.
_TURN = ".turn-"
# In seconds. A writer that has held that lock for so long must have been killed.
_LONGEST_TURN = 20
# In a note, beside the labels: the checksum of each version of the file that they apply to.
_FILES = "files"
_COPY_BYTES = 64 << 10
Made = TypeVar("Made")


class LocalStorage(Storage):
    def explained(self, purpose: Purpose, uri: str, verb: str) -> AbstractContextManager[None]:
        if purpose == "staging":
            return explained(f"{_STAGING_VERBS[verb]} staging=")
        return explained(f"write the output {key_of(uri)}" if purpose == "output" else f"{verb} a file")

    def fix_command(self, folder: str, *, is_missing: bool, writes: bool) -> str:
        mode = "u+rwX" if writes else "u+rX"
        return shlex.join(["mkdir", "-p", folder] if is_missing else ["chmod", "-R", mode, folder])

    def mover(self) -> Mover:
        from batchmap.storage.local_moves import LocalMover

        return LocalMover()

    # Listing.

    def scan(self, folder: str) -> Scan:
        paths, links = [], []
        # The dot makes a folder whose entries cannot be looked at fail once, and not once for each.
        with os.scandir(folder + ".") as entries:
            for entry in entries:
                if entry.is_symlink():
                    links.append(self._followed(folder + entry.name))
                else:
                    paths.append(f"{folder}{entry.name}/" if entry.is_dir() else folder + entry.name)
        return Scan(paths, list(filter(None, links)))

    def _followed(self, link: str) -> Link | None:
        try:
            real = self.real_folder(link) if S_ISDIR(os.stat(link).st_mode) else os.path.realpath(link)
            return Link(link, os.lstat(link).st_mtime_ns, real)
        except OSError as error:
            return None if error.errno in NOT_THERE else Link(link, refusal=error.strerror or str(error))

    def is_folder(self, uri: str) -> bool:
        return Path(uri).is_dir()

    def real_folder(self, folder: str) -> str:
        return os.path.realpath(folder).rstrip("/") + "/"

    # Reading.

    def stat(self, uri: str) -> Info | None:
        with unless_not_there():
            return Info(version_of(stat := os.stat(address_of(uri))), stat.st_size)
        return None

    def stat_version(self, key: str, version: str) -> Info:
        """It also makes sure that the file can be opened."""
        if (info := self.current(key)) and info.version == version:
            with unless_not_there():
                try:
                    os.close(os.open(address_of(key), os.O_RDONLY))
                except PermissionError as error:  # The file could be listed, so only it is closed to us.
                    raise Unreadable(
                        f"Cannot read {key}: {error.strerror}. Let the job's user read it, then requeue it."
                    ) from None
                return info
        raise VersionGone(key)

    def get(self, key: str, version: str, size: int, path: Path) -> Path:
        """The file itself, and no copy."""
        self.stat_version(key, version)
        return path_of(key)

    def read_range(self, key: str, version: str, start: int, stop: int) -> bytes:
        with unless_not_there(), path_of(key).open("rb") as file:
            file.seek(start)
            data = file.read(stop - start)
            # Afterwards, so that a write during the read shows too.
            if version_of(os.fstat(file.fileno())) == version:
                return data
        raise VersionGone(key)

    # Staging.

    def get_bytes(self, uri: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return Path(uri).read_bytes()
        return None

    def put_bytes(self, uri: str, data: bytes, *, replace: bool) -> None:
        draft = f"{os.path.dirname(uri)}/.draft-{secrets.token_hex(8)}"
        with _in_its_folder(draft, lambda path: open(path, "wb")) as file:
            file.write(data)
        if replace:
            return os.replace(draft, uri)
        try:
            os.link(draft, uri)
        except FileExistsError:
            pass
        except OSError:  # Such as gcsfuse, which has no hard links.
            _rename_in_turn(Path(draft), Path(uri))
        Path(draft).unlink(missing_ok=True)

    def append(self, uri: str, data: bytes) -> None:
        with (
            self.serving("staging", uri, "write"),
            _in_its_folder(uri, lambda path: open(path, "ab")) as file,
        ):
            file.write(data)

    def entries(self, folder: str) -> dict[str, Entry]:
        found = {}
        for path in Path(folder).iterdir() if Path(folder).exists() else ():
            with suppress(FileNotFoundError):
                if not path.name.startswith(_TURN):
                    found[str(path)] = Entry((stat := path.stat()).st_mtime, stat.st_size)
        return found

    def remove_all(self, folder: str, names: Sequence[str]) -> None:
        for name in names:
            Path(folder, name).unlink(missing_ok=True)

    def remove_folder(self, folder: str) -> None:
        with suppress(OSError):
            Path(folder).rmdir()

    # Outputs.

    def labels(self, uri: str, root: str) -> Mapping[str, str] | None:
        """As in a bucket, a file that someone has changed or replaced has lost them."""
        if not is_taken(uri):
            return None
        with suppress(FileNotFoundError, ValueError):
            if (file := Path(uri)).is_file():
                version = version_of(file.stat())
                labels = dict(json.loads(Path(_note(uri, root)).read_bytes()))
                # An older worker's note lists no versions. After a copy or a restore, only the checksum fits.
                files = labels.pop(_FILES, None)
                return (
                    labels if files is None or version in files or _checksum(file) in files.values() else {}
                )
        return {}

    def put(self, uri: str, file: Path, labels: Mapping[str, str], root: str, *, replace: bool) -> bool:
        with _draft(root, f"{uri}{json.dumps(dict(labels))}") as draft:
            checksum = _copy(file, draft)
            files, note = {version_of(os.stat(draft)): checksum}, _note(uri, root)
            with _lock(root):
                if (is_there := is_taken(uri)) and not replace:
                    return False
                # The note is written before the file, so it must also fit the old file, which a crash would leave.
                if is_there and os.path.isfile(uri):
                    files.setdefault(version_of(os.stat(uri)), "")
                # Nobody reads the note of a file that is not there, so that one needs no draft.
                with open(
                    written := f"{root}/{OUTPUT_NOTES}/drafts/note" if is_there else note, "wb"
                ) as text:
                    text.write(json.dumps({**labels, _FILES: files}).encode())
                if is_there:
                    os.replace(written, note)
                _in_its_folder(uri, partial(os.replace, draft))
        flush_name(uri)  # Or the receipt could outlast the output.
        return True

    def below(self, folder: str) -> list[str]:
        def refuse(error: OSError) -> None:
            """Or a folder that cannot be read would pass for an empty one."""
            if error.errno not in NOT_THERE:
                raise error

        return [
            str(Path(parent, name)) for parent, _, names in os.walk(folder, onerror=refuse) for name in names
        ]

    def remove(self, uri: str, root: str) -> None:
        with _lock(root):
            Path(uri).unlink(missing_ok=True)
            Path(_note(uri, root)).unlink(missing_ok=True)
            with suppress(OSError):  # A folder goes with its last file. The root still holds the notes.
                os.removedirs(Path(uri).parent)


def _rename_in_turn(draft: Path, path: Path) -> None:
    """A rename would replace what is there, so writers take turns. Only one of them can make a folder."""
    turn, give_up_at = path.with_name(_TURN + path.name), time.monotonic() + _LONGEST_TURN
    while not path.exists():
        try:
            turn.mkdir(exist_ok=time.monotonic() > give_up_at)
        except FileExistsError:
            time.sleep(0.02)
            continue
        try:
            if not path.exists():
                draft.replace(path)
            return
        finally:
            with suppress(FileNotFoundError):
                turn.rmdir()


def _in_its_folder(path: str, make: Callable[[str], Made]) -> Made:
    """Only a folder's first file pays for making it."""
    try:
        return make(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return make(path)


def _note(uri: str, root: str) -> str:
    is_plain = root.endswith("/") and uri.startswith(root) and uri == os.path.normpath(uri)
    return (
        f"{root}/{OUTPUT_NOTES}/{_digest(uri.removeprefix(root) if is_plain else os.path.relpath(uri, root))}"
    )


@contextmanager
def _draft(root: str, writer: str) -> Iterator[str]:
    drafts, prefix = f"{root}/{OUTPUT_NOTES}/drafts/", _digest(writer)
    for name in _in_its_folder(drafts, os.listdir):
        if name.startswith(prefix):  # Left by a try that was killed.
            Path(drafts, name).unlink(missing_ok=True)
    draft = f"{drafts}{prefix}-{secrets.token_hex(4)}"
    try:
        yield draft
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


@contextmanager
def _lock(root: str) -> Iterator[None]:
    with open(f"{root}/{OUTPUT_NOTES}/lock", "ab", buffering=0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _copy(file: Path, draft: str) -> str:
    """Returns the checksum, once the copy is on the disk."""
    checksum = hashlib.sha256()
    with open(file, "rb", buffering=0) as source, open(draft, "wb") as copy:
        while data := source.read(_COPY_BYTES):
            checksum.update(data)
            copy.write(data)
        copy.flush()
        os.fsync(copy.fileno())
    return checksum.hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
