"""The arrays through which the learner and the workers talk. A row is an environment."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec, Parts

NO_SEED = -1
_CACHE_LINE = 64


class Board(NamedTuple):
    # The learner writes these two. An episode can begin only where there is a seed for it.
    action: np.ndarray
    seed: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    told_reward: np.ndarray
    told_terminated: np.ndarray
    # What the last step led to, and what the last reset gave.
    observation: Parts
    fresh: Parts

    @classmethod
    def over(
        cls, buffer: Any, observations: ObservationSpec, actions: ActionSpec, count: int
    ) -> Self:
        """Views of a buffer that is at least `size` bytes long."""
        arrays, offset = [], 0
        for shape, dtype in _layout(observations, actions, count):
            arrays.append(np.ndarray(shape, dtype, buffer, offset))
            offset += _padded(shape, dtype)
        return cls._of(arrays)

    @staticmethod
    def size(observations: ObservationSpec, actions: ActionSpec, count: int) -> int:
        return sum(_padded(*array) for array in _layout(observations, actions, count))

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*self[:-2], *self.observation, *self.fresh]

    def rows(self, group: slice) -> Self:
        return self._of([array[group] for array in self.arrays])

    @classmethod
    def _of(cls, arrays: list[Any]) -> Self:
        plain = len(cls._fields) - 2
        middle = (plain + len(arrays)) // 2
        return cls._make([*arrays[:plain], tuple(arrays[plain:middle]), tuple(arrays[middle:])])


def _layout(observations: ObservationSpec, actions: ActionSpec, count: int) -> list[Any]:
    flat = [((count,), dtype) for dtype in ("int64", "float32", bool, bool, "float32", bool)]
    parts = [((count, *part.shape), part.dtype) for part in observations.parts]
    return [((count, *actions.shape), actions.dtype), *flat, *parts, *parts]


def _padded(shape: tuple[int, ...], dtype: Any) -> int:
    return math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / _CACHE_LINE) * _CACHE_LINE
