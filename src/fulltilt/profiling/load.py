"""How busy the cores and GPUs are, and how much memory a process and its children hold."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np
import psutil

from fulltilt.profiling.gpus import Gpu, Gpus
from fulltilt.system import processor


@dataclass(frozen=True)
class Load:
    """The machine's load over a stretch of time."""

    # The busy fraction of each core that the process may use.
    cores: list[float]
    # How many cores' worth of that belongs to other programs.
    others: float
    gpus: list[Gpu]
    # Why any GPU could not be read.
    problems: list[str]


class LoadMeter(Gpus):
    """Measures the load from when it is made. `process` and its children count as the run."""

    def __init__(self, process: psutil.Process | None = None) -> None:
        super().__init__()
        self._process = process or psutil.Process()
        self._started = time.perf_counter()
        self._core_seconds, self._own_seconds = _core_seconds(), self._cpu_seconds()

    def load(self) -> Load:
        seconds = time.perf_counter() - self._started
        cores = np.clip((_core_seconds() - self._core_seconds) / seconds, 0, 1)
        own = sum(x - self._own_seconds.get(pid, 0) for pid, x in self._cpu_seconds().items())
        return Load(cores.tolist(), max(0, cores.sum() - own / seconds), self.read(), self.problems)

    def _cpu_seconds(self) -> dict[int, float]:
        """The CPU time so far of each of the run's processes, by its id."""
        used = {}
        for process in _with_children(self._process):
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                used[process.pid] = times.user + times.system
        return used


def resident_bytes(process: psutil.Process | None = None) -> int:
    """The memory of a process, by default this one, and its workers. Shared pages count once."""
    total, workers = 0, []
    with contextlib.suppress(psutil.Error, ValueError):
        own, *workers = _with_children(process or psutil.Process())
        total = own.memory_info().rss
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            info = worker.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total


def _with_children(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _core_seconds() -> np.ndarray:
    """The busy time so far of each core that this process may use."""
    times = psutil.cpu_times(percpu=True)
    # A container may number its cores in one way and count their time in another.
    ours = [times[core] for core in processor.allowed() if core < len(times)] or times
    return np.array([core.user + core.nice + core.system for core in ours])
