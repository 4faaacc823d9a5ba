"""The priority of every unroll in every shard, in one place.

An unroll is thousands of bytes and its priority is four, so only the unrolls need sharding. Batches
then have exactly the distribution of one buffer, and so its importance weights.
"""

import math

import numpy as np

from fulltilt.replay.priorities import HIGHEST, LOWEST


class UnrollPriorities:
    """A sum tree of two levels over the newest `capacity` unrolls, which are numbered from 0.

    An unroll that is lost has a priority of 0, and is never drawn again.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.count, width = capacity, 0, math.ceil(math.sqrt(capacity))
        self._rows = np.zeros((math.ceil(capacity / width), width), np.float32)
        self._totals = np.zeros(len(self._rows))
        # By number, modulo the capacity.
        self.values = self._rows.reshape(-1)[:capacity]

    @property
    def oldest(self) -> int:
        return max(0, self.count - self.capacity)

    def append(self, priorities: np.ndarray) -> None:
        numbers = np.arange(self.count, self.count + len(priorities))
        self.count += len(priorities)
        self._write(numbers, np.nan_to_num(priorities, nan=1).clip(LOWEST, HIGHEST))

    def update(self, numbers: np.ndarray, priorities: np.ndarray) -> None:
        """Leaves out any that is not finite, and any unroll that has gone since it was drawn."""
        usable = np.isfinite(priorities) & (self.values[numbers % self.capacity] > 0)
        self._write(numbers[usable], priorities[usable].clip(LOWEST, HIGHEST))

    def remove(self, numbers: np.ndarray) -> None:
        self._write(numbers, np.zeros(len(numbers)))

    def restore(self, count: int, values: np.ndarray) -> None:
        self.count, self.values[:] = count, values
        self._totals = self._rows.sum(1, dtype=float)

    def draw(self, size: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The number and priority of one unroll from each of `size` equal parts of the total."""
        ends = np.cumsum(self._totals)
        # Above 0 and at most the total, so that the search never ends on a priority of 0.
        mass = (np.arange(size) + 1 - random.random(size)) / size * ends[-1]
        row = np.searchsorted(ends, mass.clip(np.finfo(float).tiny, ends[-1]))
        within = np.cumsum(self._rows[row], axis=1, dtype=float)
        left = (mass - ends[row] + self._totals[row]).clip(np.finfo(float).tiny, within[:, -1])
        slots = row * self._rows.shape[1] + (within < left[:, None]).sum(1)
        newest = self.count - 1
        return newest - (newest - slots) % self.capacity, self.values[slots]

    def _write(self, numbers: np.ndarray, priorities: np.ndarray) -> None:
        held = numbers >= self.oldest
        slots = numbers[held] % self.capacity
        self.values[slots] = priorities[held]
        rows = np.unique(slots // self._rows.shape[1])
        self._totals[rows] = self._rows[rows].sum(1, dtype=float)
