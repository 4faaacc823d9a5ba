"""Workers that all take each step together, and so give what one process would."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from fulltilt.core.spaces import Parts
from fulltilt.envs.batch import EnvBatch, StepResult, TrainingSignal, where_rows
from fulltilt.envs.control import Request
from fulltilt.envs.workers.pool import Pool
from fulltilt.envs.workers.shared_buffers import NO_SEED
from fulltilt.envs.workers.worker import RESET, STEP


class SynchronousWorkers(EnvBatch):
    """A pool of workers as one batch.

    The step that a failed worker lost is reported as a truncation, with a reward of 0 and an
    unchanged observation.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool, self.count, self.spec = pool, pool.config.envs, pool.buffers.spec
        self._latest = self.spec.empty_parts(self.count)
        # Workers that were restarted under episodes which the caller takes to be in progress.
        self._restarted: set[int] = set()

    @property
    def logged_keys(self) -> tuple[str, ...]:
        return self._pool.factory.reading.logged_keys

    @property
    def logged(self) -> np.ndarray:
        return self._pool.buffers.logged

    def info_keys(self) -> Collection[object]:
        try:
            return self._pool.info_keys()
        finally:
            self._note_restarts()

    def apply(self, request: Request) -> list[object]:
        try:
            return self._pool.apply(request)
        finally:
            self._note_restarts()

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        buffers, groups = self._pool.buffers, self._pool.groups
        buffers.seed[:] = NO_SEED
        buffers.seed[list(seeds)] = list(seeds.values())
        asked = buffers.seed != NO_SEED
        workers = [worker for worker, group in enumerate(groups) if asked[group].any()]
        while workers := self._run(RESET, workers):
            self._restarted.update(workers)
        self._restarted = {worker for worker in self._restarted if not asked[groups[worker]].all()}
        pairs = zip(buffers.after_reset, self._latest, strict=True)
        self._latest = tuple(where_rows(asked, new, old) for new, old in pairs)
        return self._latest

    def step(self, actions: np.ndarray) -> StepResult:
        buffers, groups = self._pool.buffers, self._pool.groups
        buffers.action[:], buffers.seed[:] = actions, NO_SEED
        healthy = [worker for worker in range(len(groups)) if worker not in self._restarted]
        self._restarted.update(self._run(STEP, healthy))
        for worker in self._restarted:
            self._truncate(groups[worker])
        self._latest = tuple(part.copy() for part in buffers.after_step)
        terminated, truncated = buffers.terminated.copy(), buffers.truncated.copy()
        training = TrainingSignal(
            buffers.training_reward.copy(), buffers.training_terminated.copy()
        )
        any_ended = (terminated | truncated).any()
        reward = buffers.reward.copy()
        return StepResult(self._latest, reward, terminated, truncated, any_ended, training)

    def _note_restarts(self) -> None:
        """A worker may fail while it is asked something."""
        self._restarted.update(self._pool.receive(0)[1])

    def _truncate(self, envs: slice) -> None:
        lost = self._pool.buffers.rows(envs)
        lost.reward[:] = lost.training_reward[:] = 0
        lost.terminated[:] = lost.training_terminated[:] = False
        lost.truncated[:], lost.logged[:] = True, np.nan
        for stored, part in zip(lost.after_step, self._latest, strict=True):
            stored[:] = part[envs]

    def _run(self, command: bytes, workers: Iterable[int]) -> list[int]:
        """Sends a command, waits for every answer, and returns the workers that failed."""
        waiting, failures = set(workers), []
        for worker in waiting:
            self._pool.send(worker, command)
        while waiting:
            done, failed = self._pool.receive()
            waiting -= {*done, *failed}
            failures += failed
        return failures
