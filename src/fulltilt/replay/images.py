"""Observations whose images are swapped for references to compressed frames, and back."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.replay.frames import REFERENCE, Frames, stack_depth
from fulltilt.replay.ring import Rows

PREFIX = "frames"
# Frames are planned to take this share of their raw size. Atari's take less.
_PLANNED_SHARE = 0.1


class Images:
    def __init__(self, spec: ObservationSpec, envs: int) -> None:
        self._parts = spec.parts
        self._frames = {i: Frames(part, envs) for i, part in enumerate(spec.parts) if part.is_image}

    @property
    def nbytes(self) -> int:
        return sum(frames.nbytes for frames in self._frames.values())

    @property
    def planned_step_bytes(self) -> int:
        parts = (self._parts[i] for i in self._frames)
        return math.ceil(sum(_PLANNED_SHARE * part.size / stack_depth(part) for part in parts))

    def referring(self, shapes: Rows) -> Rows:
        """The shapes of rows that hold references."""
        like = jax.ShapeDtypeStruct((*shapes.reward.shape, *REFERENCE.shape), REFERENCE.dtype)
        parts = tuple(like if i in self._frames else x for i, x in enumerate(shapes.observation))
        return shapes._replace(observation=parts, next_observation=parts)

    def store(self, rows: Rows, count: int) -> Rows:
        """The rows with references. Those past `count` are padding."""
        seen, next_seen = list(rows.observation), list(rows.next_observation)
        for i, frames in self._frames.items():
            references = np.zeros((2, *rows.reward.shape, *REFERENCE.shape), REFERENCE.dtype)
            for t in range(count):
                references[:, t] = frames.add(seen[i][t]), frames.add(next_seen[i][t])
            seen[i], next_seen[i] = references
        return rows._replace(observation=tuple(seen), next_observation=tuple(next_seen))

    def decoded(self, rows: Any, room: Callable[[int, tuple[int, ...]], np.ndarray]) -> Any:
        """Rows or transitions with their images, in the arrays that `room(part, shape)` gives."""
        seen, next_seen = list(rows.observation), list(rows.next_observation)
        for i, frames in self._frames.items():
            references = np.stack([seen[i], next_seen[i]])
            both = room(i, (*references.shape[:-1], *self._parts[i].shape))
            frames.read(references, both)
            seen[i], next_seen[i] = both
        return rows._replace(observation=tuple(seen), next_observation=tuple(next_seen))

    def drop_before(self, oldest: Parts) -> None:
        for i, frames in self._frames.items():
            frames.drop_before(oldest[i])

    def to_arrays(self) -> dict[str, np.ndarray]:
        saved = (frames.to_arrays(f"{PREFIX}.{i}") for i, frames in self._frames.items())
        return {name: array for arrays in saved for name, array in arrays.items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for i, frames in self._frames.items():
            frames.restore(arrays, f"{PREFIX}.{i}")
