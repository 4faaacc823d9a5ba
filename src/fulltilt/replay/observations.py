"""Observations that are swapped for references to a store on the host, and back.

Images are stored as compressed frames. An observation with no image has its vectors stored once.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.core.plan import Plan
from fulltilt.core.spaces import ObservationSpec, Part, Parts
from fulltilt.replay.frames import REFERENCE, ChunkRead, Frames, stack_depth
from fulltilt.replay.segments import Spill
from fulltilt.replay.vectors import Vectors

PREFIX = "frames"
# The frames in a chunk, and the fraction of their raw size that is planned for. Atari frames take
# less. Longer chunks are smaller, and slower to read a single step from.
_FOR_TRANSITIONS, _FOR_SEQUENCES = (8, 0.1), (40, 0.05)


def stored_parts(spec: ObservationSpec) -> dict[int, Part]:
    """By index, the images, or if there are none, the parts that outweigh their two references."""
    images = {i: part for i, part in enumerate(spec.parts) if part.is_byte_image}
    return images or {i: x for i, x in enumerate(spec.parts) if bytes_of(x) > 2 * REFERENCE.nbytes}


def bytes_of(part: Part) -> int:
    return math.prod(part.shape) * np.dtype(part.dtype).itemsize


def planned_step_bytes(spec: ObservationSpec, plan: Plan, *, spilled: bool = False) -> int:
    """The memory that the store is expected to take for each step."""
    _, fraction = _chunking(plan)
    return math.ceil(
        sum(
            bytes_of(part) * (fraction / stack_depth(part) if part.is_byte_image else 1)
            for part in stored_parts(spec).values()
            if not (spilled and part.is_byte_image)
        )
    )


def referring(spec: ObservationSpec, shapes: PyTree) -> Any:
    """The shapes of rows that hold references in the place of the stored parts."""
    like = jax.ShapeDtypeStruct((*shapes.reward.shape, *REFERENCE.shape), REFERENCE.dtype)
    stored = stored_parts(spec)
    parts = tuple(like if i in stored else x for i, x in enumerate(shapes.observation))
    return shapes._replace(observation=parts, next_observation=parts)


def _chunking(plan: Plan) -> tuple[int, float]:
    sequences = any(sampler.reads_sequences for sampler in plan.samplers)
    return _FOR_SEQUENCES if sequences else _FOR_TRANSITIONS


class ObservationStore:
    """The `stored_parts` of all the observations in replay.

    Args:
        spec: The observation.
        plan: Gives the size of replay, and how it is read.
        compress: Without this, it holds nothing.
        steps_at_once: The most steps of one environment that `store` is ever given.
        spill: Where frames are kept once they are sealed.
    """

    def __init__(
        self,
        spec: ObservationSpec,
        plan: Plan,
        *,
        compress: bool = True,
        steps_at_once: int = 0,
        spill: Spill | None = None,
    ) -> None:
        self._spec, self._parts, envs = spec, spec.parts, plan.num_envs
        stored = stored_parts(spec) if compress else {}
        self._frames = {
            i: Frames(part, envs, _chunking(plan)[0], spill)
            for i, part in stored.items()
            if part.is_byte_image
        }
        steps = plan.buffer_size // envs + plan.samplers[0].steps_per_item + steps_at_once
        self._vectors = {
            i: Vectors(x, envs, steps) for i, x in stored.items() if not x.is_byte_image
        }
        self._stores: dict[int, Frames | Vectors] = {**self._frames, **self._vectors}

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._stores.values())

    def referring(self, shapes: PyTree) -> Any:
        """The shapes of rows that hold references to this store."""
        return referring(self._spec, shapes) if self._stores else shapes

    def store(self, rows: PyTree, count: int) -> Any:
        """Stores the observations of steps, and returns references in their place.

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
        # Several unrolls may be of one environment, and must then be stored in turn.
        distinct = len(set(envs)) == len(envs)
        groups = [slice(None)] if distinct else [slice(n, n + 1) for n in range(len(envs))]
        for i, vectors in self._vectors.items():
            references = np.zeros((2, *rows.reward.shape, *REFERENCE.shape), REFERENCE.dtype)
            for group in groups:
                sides = (x[i][:count, group] for x in (observation, next_observation))
                references[:, :count, group] = vectors.add(np.array(envs[group]), *sides)
            observation[i], next_observation[i] = references
        return _with_observations(rows, observation, next_observation)

    def decoded(self, rows: PyTree, allocate: Callable[[int, tuple[int, ...], Any], Any]) -> Any:
        """Rows with their observations, in arrays of `allocate(part, shape, dtype)`."""
        observation, next_observation = list(rows.observation), list(rows.next_observation)
        for i, store in self._stores.items():
            shape, sides = self._parts[i].shape, (observation[i], next_observation[i])
            references = np.concatenate([x.reshape(-1, *REFERENCE.shape) for x in sides])
            both = allocate(i, (len(references), *shape), self._parts[i].dtype)
            store.read(references, both)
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
        for i, store in self._stores.items():
            store.drop_before(oldest[i])

    def to_arrays(self) -> dict[str, np.ndarray]:
        saved = (store.to_arrays(f"{PREFIX}.{i}") for i, store in self._stores.items())
        return {name: array for arrays in saved for name, array in arrays.items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for i, store in self._stores.items():
            store.restore(arrays, f"{PREFIX}.{i}")


def _with_observations(rows: PyTree, observation: list[Any], next_observation: list[Any]) -> Any:
    return rows._replace(observation=tuple(observation), next_observation=tuple(next_observation))
