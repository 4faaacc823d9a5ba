"""NVIDIA's GPUs, as NVML reports them. Any of its answers may be missing."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import pynvml

Answer = TypeVar("Answer")

# These mean a machine without NVIDIA's driver, which is nothing to report.
_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpu:
    """One GPU's load and memory."""

    name: str
    # The fraction of time in which any kernel ran, whichever process it came from.
    busy: float | None
    used_bytes: int | None
    total_bytes: int | None


class Gpus(contextlib.ExitStack):
    """Samples the machine's GPUs while it is entered. `problems` says why any could not be read."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []
        self._busy: list[tuple[object, list[float]]] = []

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
            if handle is not None:
                self._busy.append((handle, []))
        return self

    def sample(self) -> None:
        """Reads each GPU's load, which NVML averages over a sixth of a second to a second."""
        for handle, shares in self._busy:
            if rates := self._ask("A GPU", pynvml.nvmlDeviceGetUtilizationRates, handle):
                shares.append(rates.gpu / 100)

    def read(self) -> list[Gpu]:
        found = []
        for handle, shares in self._busy:
            name = self._ask("A GPU", pynvml.nvmlDeviceGetName, handle) or "an NVIDIA GPU"
            memory = self._ask("A GPU", pynvml.nvmlDeviceGetMemoryInfo, handle)
            busy = statistics.mean(shares) if shares else None
            used, total = (memory.used, memory.total) if memory else (None, None)
            found.append(Gpu(name, busy, used, total))
        return found

    def _ask(self, whom: str, question: Callable[..., Answer], *arguments: object) -> Answer | None:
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
