"""Observations whose images are swapped for references to compressed frames, and back."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.core.plan import Plan
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.replay.frames import REFERENCE, ChunkRead, Frames, stack_depth

PREFIX = "frames"
# The frames in a chunk, and the fraction of their raw size that is planned for. Atari frames take
# less. Longer chunks are smaller, and slower to read a single step from.
_FOR_TRANSITIONS, _FOR_SEQUENCES = (8, 0.1), (40, 0.05)


class Images:
    """The compressed store of all the images in replay. Without `compress`, it holds none."""

    def __init__(self, spec: ObservationSpec, plan: Plan, *, compress: bool = True) -> None:
        sequences = any(sampler.reads_sequences for sampler in plan.samplers)
        chunk, self._planned_fraction = _FOR_SEQUENCES if sequences else _FOR_TRANSITIONS
        self._parts = spec.parts
        self._frames = {
            i: Frames(part, plan.num_envs, chunk)
            for i, part in enumerate(spec.parts)
            if compress and part.is_byte_image
        }

    @property
    def nbytes(self) -> int:
        return sum(frames.nbytes for frames in self._frames.values())

    @property
    def planned_step_bytes(self) -> int:
        parts = (self._parts[i] for i in self._frames)
        return math.ceil(
            sum(self._planned_fraction * part.size / stack_depth(part) for part in parts)
        )

    def referring(self, shapes: PyTree) -> Any:
        """The shapes of rows that hold references."""
        like = jax.ShapeDtypeStruct((*shapes.reward.shape, *REFERENCE.shape), REFERENCE.dtype)
        parts = tuple(like if i in self._frames else x for i, x in enumerate(shapes.observation))
        return shapes._replace(observation=parts, next_observation=parts)

    def store(self, rows: PyTree, count: int) -> Any:
        """Stores the images of steps, and returns references in their place.

        Rows past `count` are padding.
        """
        observation, next_observation = list(rows.observation), list(rows.next_observation)
        envs = rows.env[0].tolist() if hasattr(rows, "env") else range(rows.reward.shape[1])
        for i, frames in self._frames.items():
            references = np.zeros((2, *rows.reward.shape, *REFERENCE.shape), REFERENCE.dtype)
            for (column, env), t in itertools.product(enumerate(envs), range(count)):
                for side, images in enumerate((observation[i], next_observation[i])):
                    references[side, t, column] = frames.add(env, images[t, column])
            observation[i], next_observation[i] = references
        return _with_observations(rows, observation, next_observation)

    def decoded(self, rows: PyTree, allocate: Callable[[int, tuple[int, ...]], np.ndarray]) -> Any:
        """Steps or a batch with their images, decoded into what `allocate(part, shape)` gives."""
        observation, next_observation = list(rows.observation), list(rows.next_observation)
        for i, frames in self._frames.items():
            shape, sides = self._parts[i].shape, (observation[i], next_observation[i])
            references = np.concatenate([x.reshape(-1, *REFERENCE.shape) for x in sides])
            both = allocate(i, (len(references), *shape))
            frames.read(references, both)
            halves = zip(
                np.split(both, [observation[i].size // REFERENCE.size]), sides, strict=True
            )
            observation[i], next_observation[i] = (
                half.reshape(*x.shape[:-1], *shape) for half, x in halves
            )
        return _with_observations(rows, observation, next_observation)

    def located(self, batch: PyTree) -> tuple[Any, dict[int, list[ChunkRead]]]:
        """How to read each part's distinct frames, and the batch with rows of those as images."""
        observation, next_observation = list(batch.observation), list(batch.next_observation)
        reads = {}
        for i, frames in self._frames.items():
            sides = (observation[i], next_observation[i])
            references = np.concatenate([x.reshape(-1, *REFERENCE.shape) for x in sides])
            rows, reads[i] = frames.locate(references)
            halves = zip(np.split(rows, [sides[0].size // REFERENCE.size]), sides, strict=True)
            observation[i], next_observation[i] = (
                half.reshape(*x.shape[:-1], -1) for half, x in halves
            )
        return _with_observations(batch, observation, next_observation), reads

    def stacked(self, batch: PyTree, frames: Mapping[int, Any]) -> Any:
        """A batch that `located` gave, with its images, from the frames that were read for it."""

        def images(parts: Parts) -> list[Any]:
            return [
                frames[i][x].reshape(*x.shape[:-1], *self._parts[i].shape) if i in frames else x
                for i, x in enumerate(parts)
            ]

        return _with_observations(batch, images(batch.observation), images(batch.next_observation))

    def single_frame_shapes(
        self, batch: PyTree, items: int, steps: int, spare: float
    ) -> tuple[Any, dict[int, jax.ShapeDtypeStruct]]:
        """The shapes of what `stacked` is given, for a `batch` of these shapes.

        There is room for `spare` times the frames of `items` runs of consecutive `steps`.
        """
        observation, next_observation = list(batch.observation), list(batch.next_observation)
        frames = {}
        for i in self._frames:
            part, depth = self._parts[i], stack_depth(self._parts[i])
            for side in (observation, next_observation):
                side[i] = jax.ShapeDtypeStruct((*side[i].shape[: -len(part.shape)], depth), "int32")
            most = observation[i].size + next_observation[i].size
            count = min(most, math.ceil(spare * items * (steps + depth)))
            frames[i] = jax.ShapeDtypeStruct((count, part.size // depth), part.dtype)
        return _with_observations(batch, observation, next_observation), frames

    def drop_before(self, oldest: Parts) -> None:
        for i, frames in self._frames.items():
            frames.drop_before(oldest[i])

    def to_arrays(self) -> dict[str, np.ndarray]:
        saved = (frames.to_arrays(f"{PREFIX}.{i}") for i, frames in self._frames.items())
        return {name: array for arrays in saved for name, array in arrays.items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for i, frames in self._frames.items():
            frames.restore(arrays, f"{PREFIX}.{i}")


def _with_observations(rows: PyTree, observation: list[Any], next_observation: list[Any]) -> Any:
    return rows._replace(observation=tuple(observation), next_observation=tuple(next_observation))
