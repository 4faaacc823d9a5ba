"""Whole rows of real transitions, from vector environments that spend a step on each reset."""

from collections.abc import Sequence

import numpy as np

from fulltilt.envs.interfaces import Shaped

DEPTH = 64


class AutoresetAligner:
    """A short queue for each environment, in which its transitions wait for the others'.

    An environment that resets less often gets ahead. Once it is `DEPTH` steps ahead its steps are
    dropped, and the gap is marked as a time limit would be, so that no return reaches across it.
    """

    def __init__(self, columns: Sequence[Shaped], truncated: int) -> None:
        """`columns` have the shapes of a row's leaves, and `truncated` is that flag's index."""
        self._queues = [np.zeros((DEPTH, *x.shape), x.dtype) for x in columns]
        self._truncated = self._queues[truncated]
        self._pushed, self._popped = np.zeros(columns[0].shape[0], np.int64), 0

    def ready(self) -> bool:
        """Whether every environment has a transition waiting."""
        return self._pushed.min() > self._popped

    def push(self, row: Sequence[np.ndarray], resetting: np.ndarray | None) -> None:
        """Queues one step, but for the environments that spent it on a reset."""
        real = np.ones(len(self._pushed), bool) if resetting is None else ~resetting
        full = self._pushed - self._popped == DEPTH
        kept, dropped = np.flatnonzero(real & ~full), np.flatnonzero(real & full)
        self._truncated[(self._pushed[dropped] - 1) % DEPTH, dropped] = True
        slots = self._pushed[kept] % DEPTH
        for queue, value in zip(self._queues, row, strict=True):
            queue[slots, kept] = np.asarray(value)[kept]
        self._pushed[kept] += 1

    def pop(self) -> list[np.ndarray]:
        """Removes and returns each environment's oldest transition."""
        self._popped += 1
        return [queue[(self._popped - 1) % DEPTH].copy() for queue in self._queues]
