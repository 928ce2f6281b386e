"""A local file's key and version, the other paths that lead to it, and the file system's errors."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote_to_bytes

from batchmap.errors import ConfigError, Denied
from batchmap.storage import is_key, is_local

# In bytes, of one file's name on a disk.
LONGEST_NAME = 255
# Deleted, or a link that leads nowhere.
NOT_THERE = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP}


def key_of(path: str) -> str:
    """The path itself or, if it is not valid UTF-8 and so no database would store it, its file:// URI."""
    try:
        path.encode()
    except UnicodeEncodeError:
        return Path(path).as_uri()
    return path


def path_of(key: str) -> Path:
    is_uri = key.startswith("file://")
    return Path(os.fsdecode(unquote_to_bytes(key.removeprefix("file://"))) if is_uri else key)


def address_of(key: str) -> str:
    """Undoes `key_of`. Any other key stays as it is."""
    return str(path_of(key)) if key.startswith("file://") else key


def version_of(stat: os.stat_result) -> str:
    return f"{stat.st_size}-{stat.st_mtime_ns}"


def is_taken(path: str | os.PathLike[str]) -> bool:
    """Whether anything has that name. `os.path.lexists` would take a mount's timeout for a no."""
    with unless_not_there():
        return bool(os.lstat(path))
    return False


def flush_name(path: str | os.PathLike[str]) -> None:
    """Make a new name outlast a power cut, where the file system can."""
    with suppress(OSError):
        folder = os.open(os.path.dirname(path), os.O_RDONLY)  # noqa: PTH120 - pathlib costs more than the call
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = Denied if error.errno == errno.EACCES else ConfigError
        where = f" ({error.filename})" if error.filename else ""
        raise kind(f"Cannot {action}: {error.strerror}{where}. Check the path and its permissions.") from None


@contextmanager
def unless_not_there() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise


def _is_on_disk(key: str) -> bool:
    """A value from `Items` may look like a relative path."""
    return is_key(key) and is_local(key)


def spellings_below(folder: str, keys: Collection[str]) -> dict[str, str]:
    """For each file that lies in the folder: its key as a listing of that folder would give it."""
    found = {key: key for key in keys if key.startswith(folder)}
    if not (_is_on_disk(folder) and (wanted := _identity(Path(folder)))):
        return found
    below: dict[Path, str | None] = {}
    for key in (key for key in keys if _is_on_disk(key) and key not in found):
        if (parent := (path := path_of(key)).parent) not in below:
            real = Path(os.path.realpath(parent))
            same = next(
                (each for each in (real, *real.parents) if _identity(each) == wanted),
                None,
            )
            below[parent] = str(Path(folder, real.relative_to(same))) if same else None
        if spelt := below[parent]:
            found[key] = key_of(str(Path(spelt, path.name)))
    return found


def is_same_file(key: str, other: str) -> bool:
    return (
        _is_on_disk(key)
        and _is_on_disk(other)
        and _identity(path_of(key)) == (_identity(path_of(other)) or False)
    )


def may_be_unmounted(key: str) -> bool:
    """A local file that is missing from a missing or empty folder may yet be back."""
    with suppress(OSError), os.scandir(path_of(key).parent) as entries:
        return _is_on_disk(key) and not any(entries)
    return _is_on_disk(key)


def changed_at(key: str) -> datetime | None:
    """When a local file was last put in its place or changed, whatever time it was given."""
    with suppress(OSError):
        return datetime.fromtimestamp(path_of(key).stat().st_ctime, UTC) if _is_on_disk(key) else None
    return None


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (stat := path.stat()).st_dev, stat.st_ino
    return None
