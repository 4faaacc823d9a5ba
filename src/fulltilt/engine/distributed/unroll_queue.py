"""Gathering the steps of asynchronous environments into whole unrolls."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class UnrollQueue:
    """One unroll in progress for each environment, and a first-in, first-out queue of full ones."""

    def __init__(self, columns: Sequence[Any], envs: int, length: int) -> None:
        """A column has the shape and the dtype of one step's value."""
        self._in_progress = [np.zeros((envs, length, *x.shape), x.dtype) for x in columns]
        self._length, self._rows = length, np.zeros(envs, np.int64)
        self._finished: deque[list[np.ndarray]] = deque()

    def __len__(self) -> int:
        return len(self._finished)

    def start_rows(self, envs: np.ndarray, values: Sequence[ArrayLike]) -> None:
        """Writes the first columns: what is known before the step."""
        self._write(self._in_progress[: len(values)], envs, values)

    def finish_rows(self, envs: np.ndarray, values: Sequence[ArrayLike]) -> None:
        """Writes the last columns: what the step gave."""
        self._write(self._in_progress[-len(values) :], envs, values)
        self._rows[envs] += 1
        for env in envs[self._rows[envs] == self._length].tolist():
            self._finished.append([column[env].copy() for column in self._in_progress])
            self._rows[env] = 0

    def discard(self, envs: np.ndarray) -> int:
        """Drops these unrolls in progress, and returns the number of steps that were in them."""
        lost, self._rows[envs] = int(self._rows[envs].sum()), 0
        return lost

    def take(self, count: int) -> list[np.ndarray]:
        """Removes and returns the oldest unrolls, with leading axes (time, unroll)."""
        unrolls = [self._finished.popleft() for _ in range(count)]
        return [np.stack(column, axis=1) for column in zip(*unrolls, strict=True)]

    def _write(
        self, columns: list[np.ndarray], envs: np.ndarray, values: Sequence[ArrayLike]
    ) -> None:
        rows = self._rows[envs]
        for column, value in zip(columns, values, strict=True):
            column[envs, rows] = value
