"""The arrays through which the learner and the workers talk. A row is an environment."""

import math
import mmap
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from fulltilt.core.step_spec import StepSpec

NO_SEED = -1
_CACHE_LINE = 64


class _Column(NamedTuple):
    """The shape and the dtype of one environment's value."""

    shape: tuple[int, ...]
    dtype: DTypeLike


def _columns(spec: StepSpec, logged: int) -> dict[str, _Column]:
    step = spec.example()
    return {
        # In the environment's units, unlike a stored action.
        "action": _Column(spec.actions.shape, spec.actions.dtype),
        "seed": _Column((), np.int64),
        "reward": _Column((), step.reward.dtype),
        "terminated": _Column((), step.terminated.dtype),
        "truncated": _Column((), step.truncated.dtype),
        "training_reward": _Column((), step.reward.dtype),
        "training_terminated": _Column((), step.terminated.dtype),
        **{f"step.{n}": _Column(x.shape, x.dtype) for n, x in enumerate(spec.parts)},
        "reset.logged": _Column((logged,), np.float64),
        **{f"reset.{n}": _Column(x.shape, x.dtype) for n, x in enumerate(spec.parts)},
    }


class SharedBuffers:
    """Named arrays, which are laid out from a `StepSpec` and the number of logged keys."""

    def __init__(self, spec: StepSpec, arrays: dict[str, np.ndarray]) -> None:
        self.spec, self.arrays = spec, arrays
        # The learner writes these two. An episode can begin only where there is a seed for it.
        self.action, self.seed = arrays["action"], arrays["seed"]
        # Workers write the rest.
        self.reward = arrays["reward"]
        self.terminated, self.truncated = arrays["terminated"], arrays["truncated"]
        self.training_reward = arrays["training_reward"]
        self.training_terminated = arrays["training_terminated"]
        # The observation and `info` that the last step led to, and those that the last reset gave.
        self.after_step = tuple(arrays[f"step.{n}"] for n in range(len(spec.parts)))
        self.after_reset = tuple(arrays[f"reset.{n}"] for n in range(len(spec.parts)))
        # The logged keys' last values, where the last step ended an episode.
        self.logged = arrays["reset.logged"]

    @staticmethod
    def size(spec: StepSpec, logged: int, count: int) -> int:
        """The bytes that `count` environments need."""
        return sum(_padded_bytes(column, count) for column in _columns(spec, logged).values())

    @classmethod
    def over(cls, memory: mmap.mmap | np.ndarray, spec: StepSpec, logged: int, count: int) -> Self:
        """Views of a block of memory that is at least `size` bytes long."""
        arrays, offset = {}, 0
        for name, column in _columns(spec, logged).items():
            arrays[name] = np.ndarray((count, *column.shape), column.dtype, memory, offset)
            offset += _padded_bytes(column, count)
        return cls(spec, arrays)

    @classmethod
    def private(cls, spec: StepSpec, logged: int, count: int) -> Self:
        """Buffers that no other process sees, for workers whose results travel in messages."""
        return cls.over(np.zeros(cls.size(spec, logged, count), np.uint8), spec, logged, count)

    def rows(self, envs: slice) -> Self:
        """Views of some environments' rows."""
        return type(self)(self.spec, {name: array[envs] for name, array in self.arrays.items()})

    def results(self, *, with_reset: bool) -> dict[str, np.ndarray]:
        """The arrays that workers write, with or without those of the last reset."""
        return {
            name: array
            for name, array in self.arrays.items()
            if name not in ("action", "seed") and (with_reset or not name.startswith("reset."))
        }


def _padded_bytes(column: _Column, count: int) -> int:
    size = count * math.prod(column.shape) * np.dtype(column.dtype).itemsize
    return math.ceil(size / _CACHE_LINE) * _CACHE_LINE
