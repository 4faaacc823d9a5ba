"""How much memory there is, so that work which cannot fit is refused before it starts."""

import contextlib
import sys
from pathlib import Path

import psutil

from fulltilt.core.errors import InputError

_share = sys.maxsize


def limit(size: int) -> None:
    """For a process that is one of several, which would each count on all that is free."""
    global _share
    _share = size


def available_bytes() -> int:
    """What this process can still take, within its container's limit if it has one."""
    available = min(psutil.virtual_memory().available, _share)
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            left = int(Path(path).read_text()) - psutil.Process().memory_info().rss
            available = min(available, max(left, 0))
    return available


def require(needed: int, available: int, what: str, remedy: str) -> None:
    if needed > available:
        raise InputError(
            f"{what} needs {readable(needed)} of memory, and {readable(available)} is available. "
            f"{remedy}"
        )


def readable(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:,.1f} kB"
