"""How much a job's memory can hold, and whether its disk is there."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from batchmap.protocol.platforms import PLATFORMS

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# For a transfer's buffers, and what the kernel keeps for the container.
_SPARE = 32 << 20


def memory_limit() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def memory_in_use() -> int:
    """By this process, apart from its files and the pages that the kernel can read again."""
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE") + _SPARE


def is_in_memory(folder: Path) -> bool:
    """Such a disk need never report that it is full: the container is killed instead."""
    device = folder.stat().st_dev
    with suppress(OSError):
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
        own = f"{os.major(device)}:{os.minor(device)}".encode()
        kinds = {fields[fields.index(b"-") + 1] for fields in mounts if fields[2] == own}
        # On Cloud Run, only a mounted volume can be anything else.
        on_cloud_run = any(name in os.environ for name in PLATFORMS["Cloud Run"].markers)
        return bool(kinds & {b"tmpfs", b"ramfs"}) or (on_cloud_run and device == Path("/").stat().st_dev)
    return False
