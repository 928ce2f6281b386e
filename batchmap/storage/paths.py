"""A local file's key and version, and the file system's errors."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote_to_bytes

from batchmap.errors import ConfigError, Denied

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
    try:
        return bool(os.lstat(path))
    except OSError as error:
        if error.errno not in NOT_THERE:
            raise
    return False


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
