"""NVIDIA's GPUs, as NVML reports them. Any of its answers may be missing."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import pynvml

# These mean a machine without NVIDIA's driver, which is nothing to report.
_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpu:
    name: str
    # The share of time in which any kernel ran, whichever process it came from.
    busy: float | None
    used_bytes: int | None
    total_bytes: int | None


class Gpus(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []
        self._busy: list[tuple[Any, list[float]]] = []

    def __enter__(self) -> Self:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value not in _ABSENT:
                self._report("NVIDIA's driver", error)
            return self
        self.callback(self._ask, "NVIDIA's driver", pynvml.nvmlShutdown)
        for index in range(self._ask("NVIDIA's driver", pynvml.nvmlDeviceGetCount) or 0):
            handle = self._ask(f"GPU {index}", pynvml.nvmlDeviceGetHandleByIndex, index)
            self._busy += [(handle, [])] * (handle is not None)
        return self

    def sample(self) -> None:
        """NVML averages over a period of its own, from a sixth of a second to one."""
        for handle, shares in self._busy:
            if rates := self._ask("A GPU", pynvml.nvmlDeviceGetUtilizationRates, handle):
                shares.append(rates.gpu / 100)

    def read(self) -> list[Gpu]:
        found = []
        for handle, shares in self._busy:
            name = self._ask("A GPU", pynvml.nvmlDeviceGetName, handle) or "an NVIDIA GPU"
            memory = self._ask("A GPU", pynvml.nvmlDeviceGetMemoryInfo, handle)
            busy = statistics.mean(shares) if shares else None
            found.append(Gpu(name, busy, memory and memory.used, memory and memory.total))
        return found

    def _ask(self, whom: str, question: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return question(*arguments)
        except pynvml.NVMLError as error:
            # A GPU that is split with MIG, for one, has no utilisation.
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                self._report(whom, error)
            return None

    def _report(self, whom: str, error: Exception) -> None:
        if (text := f"{whom} does not answer ({error}). See `nvidia-smi`.") not in self.problems:
            self.problems.append(text)
