"""The cores that this process may use, and the control groups that limit it."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_max_cores = math.inf


def limit(count: float) -> None:
    """Caps `cores()`, for a process that shares the machine with other runs."""
    global _max_cores
    _max_cores = count


def allowed() -> list[int]:
    """The numbers of the cores in this process's CPU affinity."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cores() -> int:
    """The number of usable cores. Threads beyond a container's quota would only be throttled."""
    return math.ceil(min(len(allowed()), quota(), _max_cores))


def quota() -> float:
    """The CPU limit of this process's container, in cores. It is infinite if there is none."""
    return min(map(_cpu_limit, control_groups("cpu")), default=math.inf)


def control_groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it, whose limits all apply."""
    folders = []
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            # Version 2 has one hierarchy, with no name, for all controllers.
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders += [_CGROUPS / controllers / x for x in (group, *group.parents)]
    return folders


def description() -> str:
    """Linux's account of the first core, without the lines that change as it runs."""
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return "\n".join(x for x in first if x.startswith(("model", "cpu family", "flags")))
    return ""


def _cpu_limit(folder: Path) -> float:
    # Versions 2 and 1. They write no limit as "max" and as -1.
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            allowance, period = map(int, " ".join((folder / x).read_text() for x in names).split())
            return allowance / period if allowance > 0 else math.inf
    return math.inf


def queued_seconds() -> float:
    """How long this thread has been ready to run and without a core. Only Linux says."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
