"""The machine: how busy it is, what it could do, and what is amiss with it."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from fulltilt.core.errors import counted
from fulltilt.engine.program import Program
from fulltilt.kernels import building, instructions
from fulltilt.profiling.gpus import Gpu, Gpus
from fulltilt.runs.config import Config
from fulltilt.system import backend, processor
from fulltilt.system.extras import install_command
from fulltilt.training.autotune import kernel_choice, timings

# In cores. Less is the noise of the readings.
_OTHER_LOAD = 0.3


@dataclass(frozen=True)
class Load:
    # The busy share of each core that the process may use.
    cores: list[float]
    # The cores' worth of that which is not the run's.
    others: float
    gpus: list[Gpu]
    problems: list[str]


class Meter(Gpus):
    """Reads the load from when it is entered, with `process` and its children as the run."""

    def __init__(self, process: psutil.Process | None = None) -> None:
        super().__init__()
        self._process = process or psutil.Process()
        self._started, self._cores, self._own = time.perf_counter(), _busy(), self._used()

    def load(self) -> Load:
        seconds = time.perf_counter() - self._started
        cores = np.clip((_busy() - self._cores) / seconds, 0, 1)
        own = sum(used - self._own.get(pid, 0) for pid, used in self._used().items()) / seconds
        return Load(cores.tolist(), max(0, cores.sum() - own), self.read(), self.problems)

    def _used(self) -> dict[int, float]:
        used = {}
        for process in _family(self._process):
            with contextlib.suppress(psutil.Error):
                used[process.pid] = sum(process.cpu_times()[:2])
        return used


def resident_bytes() -> int:
    """Of this process and its workers. Pages that those share count once."""
    own, *workers = _family(psutil.Process())
    total = own.memory_info().rss
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            info = worker.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total


@functools.cache
def peak(platform: str, precision: str) -> float:
    """Operations a second in a large matrix product, on all cores or on one accelerator."""
    device = backend.find_device(platform, processor.cores())
    size = 1024 if platform == "cpu" else 8192
    matrix = jax.device_put(np.ones((size, size), jnp.dtype(precision)), device)

    def product(left: Any, right: Any) -> Any:
        return jnp.matmul(left, right, preferred_element_type=jnp.float32)

    compiled = backend.compile_for(device, product, matrix, matrix)
    return 2 * size**3 / timings.of_call(lambda: compiled(matrix, matrix), turns=8)


def findings(load: Load) -> list[str]:
    found, cores = list(load.problems), len(processor.allowed())
    if load.gpus and jax.default_backend() == "cpu":
        hiding = [
            f"{name} is {os.environ[name]!r}"
            for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")
            if os.environ.get(name) in ("cpu", "", "-1")
        ]
        remedy = f"Install its CUDA build: {install_command('cuda')}"
        remedy = f"{hiding[0]}. Unset that." if hiding else remedy
        found.append(f"The machine has {load.gpus[0].name}, which JAX cannot see. {remedy}")
    if (quota := processor.quota()) < cores:
        found.append(
            f"A quota limits this process to {quota:.2g} of its {counted(cores, 'core')}. Raise "
            "the container's limit, as with Docker's --cpus."
        )
    if load.others >= _OTHER_LOAD:
        found.append(
            f"Other programs use {load.others:.1f} of the {counted(cores, 'core')}, which slows "
            "the run and blurs these timings."
        )
    return found


def kernel_findings(config: Config, program: Program) -> list[str]:
    options, best = config.options, instructions.runnable()[:1]
    alone = options.device == "cpu" and (options.devices or 1) == 1
    if not (best and alone and kernel_choice.would_pay(program)) or options.kernels == best[0]:
        return []
    try:
        building.compiler()
    except building.BuildError as error:
        return [f"This processor has faster kernels, which cannot be built. {error}"]
    return [f"This processor has faster kernels than {options.kernels}: --kernels {best[0]}"]


def _family(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def _busy() -> np.ndarray:
    times = psutil.cpu_times(percpu=True)
    # A container may number its cores in one way and count their time in another.
    ours = [times[core] for core in processor.allowed() if core < len(times)] or times
    return np.array([core.user + core.nice + core.system for core in ours])
