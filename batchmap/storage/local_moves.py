"""Moving and deleting on this machine.

No call removes a name only if it holds a certain version. So the file is first renamed to a hidden name
beside it, where no new writer finds it, and looked at there. If it is not the finished version, it goes back.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import filecmp
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from batchmap.errors import ConfigError, Unavailable
from batchmap.storage.paths import (
    explained,
    flush_name,
    is_taken,
    key_of,
    path_of,
    unless_not_there,
    version_of,
)
from batchmap.storage.place import Chore, Mover, Purpose

# Listings pass over these names.
_HIDDEN = ".batchmap-moving-"
# The file system has no hard links, or allows none to another user's file.
_NO_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1


class LocalMover(Mover):
    def move(self, chore: Chore) -> str | None:
        assert chore.target
        draft = _draft_of(chore)
        with explained(f"move {chore.key} to {key_of(chore.target)}"), _Original(chore) as original:
            if not original.is_there:
                return _earlier_copy(chore)
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                # The slow part comes first, while the file is still in its place.
                is_copied = (
                    original.path.is_symlink() or os.fstat(original.file).st_dev != draft.parent.stat().st_dev
                )
                if is_copied:
                    _copy(original.path, draft)
                if not original.take():
                    return None
                # If the hidden file shows in the target's folder too, both are one folder, mounted twice.
                if is_taken(draft.with_name(original.path.name)):
                    raise ConfigError(
                        f"Cannot move {chore.key}: {key_of(str(draft.parent))} is the folder that it is in, "
                        "under another path. Mount another folder there, or change move_to=."
                    )
                try:
                    return _publish(draft if is_copied else original.path, chore, original)
                except OSError as error:
                    if error.errno != errno.EXDEV:  # Two mounts of one file system.
                        raise
                    _copy(original.path, draft)
                    return _publish(draft, chore, original) if original.take() else None
            finally:
                draft.unlink(missing_ok=True)

    def remove_version(self, chore: Chore) -> bool:
        with explained(f"delete {chore.key}"), _Original(chore) as original:
            if not original.is_there:
                path = path_of(chore.key)
                return chore.resumed and path.parent.is_dir() and not is_taken(path)
            if is_hidden := original.take():
                original.path.unlink()
            return is_hidden

    def abandon(self, chore: Chore) -> str | None:
        with explained(f"put {chore.key} back"):
            _Original(chore).put_back()
        with suppress(OSError):
            if chore.target:
                _draft_of(chore).unlink(missing_ok=True)
                return None if _version_at(path_of(chore.key)) == chore.version else _earlier_copy(chore)
        return None

    def check(self, folder: str, purpose: Purpose) -> None:
        with explained(f"move files to {folder}" if purpose == "archive" else f"remove files from {folder}"):
            nearest = next(each for each in (Path(folder), *Path(folder).parents) if os.path.lexists(each))
            if not nearest.is_dir():
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(nearest))
            if not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(nearest))


class _Original(ExitStack):
    """The finished version, in its place or under its hidden name. If it is still hidden at the end, it goes back."""

    def __init__(self, chore: Chore) -> None:
        super().__init__()
        self._chore = chore
        self._home = self.path = path_of(chore.key)
        self._hidden = self._home.with_name(f"{_HIDDEN}{chore.mark}")
        self.is_there = False

    def __enter__(self) -> _Original:
        if _version_at(self._hidden) == self._chore.version:
            self.path = self._hidden
        else:
            self.put_back()
        with unless_not_there():
            if _version_at(self.path) == self._chore.version:
                self.file = self.enter_context(_locked(self.path, self._chore.key))
                self.callback(self.put_back)
                self.is_there = True
        return self

    def take(self) -> bool:
        """Hide it, and say whether what was hidden is the finished version."""
        if self.path == self._home:
            try:
                self.path = self._home.rename(self._hidden)
            except FileNotFoundError:
                return False
        # Check for writers before the version: one that has closed the file by then has changed that.
        if is_being_written(self.file, self.path):
            raise Unavailable(f"Cannot remove {self._chore.key} just now: a program has it open for writing.")
        is_same_file = os.path.samestat(os.fstat(self.file), self.path.stat())
        return is_same_file and _version_at(self.path) == self._chore.version

    def put_back(self) -> None:
        """If the name has been used again meanwhile, it goes beside that file."""
        if is_taken(self._hidden):
            for place in map(Path, self._chore._replace(target=str(self._home)).places()):
                if _give_name(self._hidden, place) or os.path.samestat(place.lstat(), self._hidden.lstat()):
                    return self._hidden.unlink(missing_ok=True)
        return None


@contextmanager
def _locked(path: Path, key: str) -> Iterator[int]:
    with path.open("rb") as file:
        with suppress(OSError):  # Not every file system has locks. The ledger keeps runs apart too.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Unavailable(f"Cannot remove {key} just now: a program has locked it.") from None
        yield file.fileno()


def _version_at(path: Path) -> str | None:
    with unless_not_there():
        return version_of(path.stat())
    return None


def _draft_of(chore: Chore) -> Path:
    return Path(str(chore.target)).with_name(f"{_HIDDEN}{chore.mark}.copy")


def _copy(source: Path, draft: Path) -> None:
    draft.unlink(missing_ok=True)  # A crash may have left it as a hard link to the archived file.
    shutil.copyfile(source, draft)
    with draft.open("rb") as file:
        with suppress(OSError):  # Only root may give a file away.
            os.chown(draft, source.stat().st_uid, source.stat().st_gid)
        with suppress(OSError):  # Not every file system keeps modes and times.
            shutil.copystat(source, draft)
        os.fsync(file.fileno())


def _publish(file: Path, chore: Chore, original: _Original) -> str:
    place = next(each for each in map(Path, chore.places()) if _give_name(file, each) or _is_copy(each, file))
    flush_name(place)
    original.path.unlink(missing_ok=True)
    return key_of(str(place))


def _give_name(file: Path, place: Path) -> bool:
    """False if the name is taken. The file may or may not keep its old one."""
    try:
        os.link(file, place, follow_symlinks=False)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return _rename_unless_taken(file, place)
    return True


def _rename_unless_taken(file: Path, place: Path) -> bool:
    """Python has no call for it, and neither has every system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and not rename(_AT_FDCWD, bytes(file), _AT_FDCWD, bytes(place), _RENAME_NOREPLACE):
        return True
    try:  # A plain rename replaces what is there, so make sure that this is an empty file of our own.
        place.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        file.replace(place)
    except OSError:
        place.unlink()
        raise
    return True


def _is_copy(place: Path, file: Path) -> bool:
    if place.is_symlink() or _version_at(place) != _version_at(file):
        return False
    filecmp.clear_cache()  # It goes by size and time, which different files can share.
    return place.samefile(file) or filecmp.cmp(place, file, shallow=False)


def _earlier_copy(chore: Chore) -> str | None:
    if not chore.resumed:
        return None
    taken = takewhile(is_taken, chore.places())
    copies = [place for place in taken if _version_at(Path(place)) == chore.version]
    _draft_of(chore).unlink(missing_ok=True)
    return key_of(copies[-1]) if copies else None


# These refuse a lease even when nobody writes.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb")


def is_being_written(file: int, path: Path) -> bool:
    """Linux refuses a read lease on such a file. It tells only the file's owner and root."""
    if sys.platform != "linux":
        return False
    try:
        # A writer that arrives during the lease sends us a signal, and the usual one would be fatal.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return not _file_system_of(path).startswith(_NETWORK_FILE_SYSTEMS)
    except OSError:
        return False
    return False


def _file_system_of(path: Path) -> str:
    import psutil

    real = Path(os.path.realpath(path))
    mounts = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    return next((mounts[str(folder)] for folder in real.parents if str(folder) in mounts), "")
