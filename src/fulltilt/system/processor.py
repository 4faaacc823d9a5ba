"""The cores that this process may use."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_share = math.inf


def limit(count: float) -> None:
    """For a process that is one of several."""
    global _share
    _share = count


def allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cores() -> int:
    """Threads beyond a container's quota would only be throttled."""
    return math.ceil(min(len(allowed()), quota(), _share))


def quota() -> float:
    """In cores: the tightest limit of this process's control group and of those above it."""
    limits = [math.inf]
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                limits += [_limit(_CGROUPS / controllers / x) for x in (group, *group.parents)]
    return min(limits)


def description() -> str:
    """Linux's account of the first core, without the lines that change as it runs."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return "\n".join(x for x in first if x.startswith(("model", "cpu family", "flags")))
    return ""


def _limit(folder: Path) -> float:
    # Versions 2 and 1. They write no limit as "max" and as -1.
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            share, period = map(int, " ".join((folder / x).read_text() for x in names).split())
            return share / period if share > 0 else math.inf
    return math.inf
