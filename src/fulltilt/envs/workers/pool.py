"""A set of workers, and what is done when one of them fails."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from fulltilt.core.errors import InputError, WorkerError
from fulltilt.envs.workers.shared_buffers import SharedBuffers
from fulltilt.envs.workers.worker import WorkerFailure

# The least time that a new worker has for its imports and its environments.
_START_SECONDS = 120.0
_SECONDS_BETWEEN_CHECKS = 0.1


@dataclass(frozen=True)
class WorkerConfig:
    """The size of a pool, and how it treats a worker that fails.

    Attributes:
        envs: Environments in all, which are divided evenly among the workers.
        workers: The number of workers.
        timeout: Seconds without an answer after which a worker counts as hung.
        restarts: Times that each worker may be restarted.
        warn: Is given a message about each restart.
    """

    envs: int
    workers: int
    timeout: float
    restarts: int
    warn: Callable[[str], None]


class Pool(ABC):
    """Workers that are sent commands, and are restarted when they fail.

    A worker has at most one command. Until it answers, its rows of the buffers are its own.
    """

    buffers: SharedBuffers

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        edges = [config.envs * i // config.workers for i in range(config.workers + 1)]
        self.groups = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._restarts, self._new = [0] * config.workers, set(range(config.workers))
        self._deadlines: dict[int, float] = {}
        self._checked = 0.0

    def send(self, worker: int, command: bytes) -> None:
        self._deadlines[worker] = time.monotonic() + self._timeout(worker)
        self._send(worker, command)

    def receive(self, seconds: float = _SECONDS_BETWEEN_CHECKS) -> tuple[list[int], list[int]]:
        """Returns the workers that are done, and those that failed and so need a RESET."""
        # Read before the poll, so that a pause of this process is never taken for a worker's.
        now, replies = time.monotonic(), self._poll(min(seconds, _SECONDS_BETWEEN_CHECKS))
        if now - self._checked > _SECONDS_BETWEEN_CHECKS:
            self._checked = now
            for worker, deadline in self._deadlines.items():
                if now > deadline and worker not in replies:
                    what = f"gave no answer for {self._timeout(worker):g} s (--worker-timeout)"
                    replies[worker] = WorkerFailure(what, self._stack(worker))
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
    def _poll(self, seconds: float) -> dict[int, WorkerFailure | None]:
        """Every reply that there is, after waiting at most so long for the first."""

    @abstractmethod
    def _stack(self, worker: int) -> str:
        """The stack trace of a worker that does not answer, if it can still give one."""

    @abstractmethod
    def _restart(self, worker: int) -> None: ...

    def _timeout(self, worker: int) -> float:
        timeout = self.config.timeout
        return max(timeout, _START_SECONDS) if worker in self._new else timeout

    def _recover(self, worker: int, failure: WorkerFailure) -> None:
        """Restarts a worker, or raises if that cannot help or it has had all its restarts."""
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
