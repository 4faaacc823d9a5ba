"""A set of workers, and what is done when one of them fails."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from fulltilt.core.errors import InputError, WorkerError
from fulltilt.envs.workers.shared_buffers import SharedBuffers
from fulltilt.envs.workers.worker import Failure

# The least time that a new worker has for its imports and its environments.
_START_SECONDS = 120.0
_SECONDS_BETWEEN_CHECKS = 0.1


@dataclass(frozen=True)
class WorkerConfig:
    envs: int
    workers: int
    timeout: float
    restarts: int
    warn: Callable[[str], None]


class Pool(ABC):
    """A worker has at most one command. Until it is done, its rows of the board are its own."""

    buffers: SharedBuffers

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        edges = [config.envs * i // config.workers for i in range(config.workers + 1)]
        self.groups = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._restarts, self._new = [0] * config.workers, set(range(config.workers))
        self._deadlines: dict[int, float] = {}
        self._checked = 0.0

    def send(self, worker: int, command: bytes) -> None:
        self._deadlines[worker] = time.monotonic() + self._patience(worker)
        self._send(worker, command)

    def receive(self, seconds: float = _SECONDS_BETWEEN_CHECKS) -> tuple[list[int], list[int]]:
        """The workers that are done, and those that failed. Each of those now needs a RESET."""
        # Read before the poll, so that a pause of this process is never taken for a worker's.
        now, replies = time.monotonic(), self._poll(min(seconds, _SECONDS_BETWEEN_CHECKS))
        if now - self._checked > _SECONDS_BETWEEN_CHECKS:
            self._checked = now
            for worker, deadline in self._deadlines.items():
                if now > deadline and worker not in replies:
                    what = f"gave no answer for {self._patience(worker):g} s (--worker-timeout)"
                    replies[worker] = Failure(what, self._stack(worker))
        for worker, failure in replies.items():
            self._deadlines.pop(worker, None)
            self._new.discard(worker)
            if failure:
                self._recover(worker, failure)
        failed = [worker for worker, failure in replies.items() if failure]
        return [worker for worker, failure in replies.items() if not failure], failed

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _send(self, worker: int, command: bytes) -> None: ...

    @abstractmethod
    def _poll(self, seconds: float) -> dict[int, Failure | None]:
        """Every reply that there is, after waiting at most so long for the first."""

    @abstractmethod
    def _stack(self, worker: int) -> str:
        """Where a worker that does not answer is, if it can still tell."""

    @abstractmethod
    def _restart(self, worker: int) -> None: ...

    def _patience(self, worker: int) -> float:
        return max(self.config.timeout, _START_SECONDS * (worker in self._new))

    def _recover(self, worker: int, failure: Failure) -> None:
        first, last = self.groups[worker].start, self.groups[worker].stop - 1
        envs = f"environment {first}" if first == last else f"environments {first} to {last}"
        name, used = f"Worker {worker} ({envs})", self._restarts[worker]
        if failure.bad_input:
            raise InputError(f"{name}: {failure.details}")
        details = f"\n{failure.details.rstrip()}" if failure.details else ""
        if used == self.config.restarts:
            raise WorkerError(
                f"{name} {failure.what}, and has had its {used} restarts (--worker-restarts). "
                f"The last checkpoint is unharmed.{details}"
            )
        self._restarts[worker] += 1
        self._new.add(worker)
        self.config.warn(
            f"{name} {failure.what}. Restart {used + 1} of {self.config.restarts}.{details}"
        )
        self._restart(worker)
