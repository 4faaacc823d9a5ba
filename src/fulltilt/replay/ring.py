"""A ring of transitions that lives on the device and is written in place."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fulltilt.core.actions import ActionSpec
from fulltilt.core.experience import Rollout, Stored
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.replay.priorities import Priorities


class Rows(NamedTuple):
    """Leading axes (row, environment): down a column, neighbours are neighbours in time."""

    observation: Parts
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Parts
    # Only a dataset has these, and only if a stage needs them.
    return_to_go: Any = None
    time: Any = None

    @classmethod
    def like(cls, observations: ObservationSpec, actions: ActionSpec, *leading: int) -> Self:
        """Shapes and dtypes alone: nothing is allocated."""
        parts, flag = observations.empty(), np.zeros((), bool)
        one = cls(parts, actions.empty(), np.zeros((), np.float32), flag, flag, parts)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), one)

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        return cls(rollout.step.observation, *(getattr(rollout, name) for name in cls._fields[1:6]))


class Ring(NamedTuple):
    """It has the methods of `SequenceRing`, and no need of the stage that they are given."""

    rows: Rows
    # The next row to be written, and the number of rows that hold data.
    head: Array
    filled: Array
    # Of each slot, numbered along the rows.
    priorities: Priorities | None = None

    @classmethod
    def empty(cls, shapes: Rows, *, prioritised: bool = False) -> Self:
        priorities = Priorities.empty(shapes.reward.size) if prioritised else None
        return cls(jax.tree.map(jnp.zeros_like, shapes), jnp.int32(0), jnp.int32(0), priorities)

    def add(self, new: Rows, stage: object = None) -> Self:
        """Append at most a ring's length of rows, over the oldest ones."""
        capacity, length = len(self.rows.reward), len(new.reward)
        slots = (self.head + jnp.arange(length)) % capacity

        def write(stored: Array, rows: Array) -> Array:
            if length == 1:
                return jax.lax.dynamic_update_slice_in_dim(stored, rows, self.head, 0)
            return stored.at[slots].set(rows, unique_indices=True, mode="promise_in_bounds")

        priorities, envs = self.priorities, self.rows.reward.shape[1]
        if priorities:
            written = jnp.ravel(slots[:, None] * envs + jnp.arange(envs)[None])
            priorities = priorities.set(written, jnp.full(len(written), priorities.largest))
        return type(self)(
            jax.tree.map(write, self.rows, new),
            (self.head + length) % capacity,
            jnp.minimum(self.filled + length, capacity),
            priorities,
        )

    def stored(self) -> Stored:
        rows = jax.tree.map(lambda x: jnp.roll(x, self.filled - self.head, axis=0), self.rows)
        ended = rows.terminated | rows.truncated
        return Stored(rows.observation, rows.action, rows.next_observation, ended, self.filled)

    def expiry(self, slots: Array, ticks: Array, stage: object) -> Array:
        """The last tick at which each slot holds what it does now."""
        capacity, envs = self.rows.reward.shape
        return ticks + jnp.uint32((slots // envs - self.head) % capacity)

    def holds(self, slots: Array, expiry: Array, ticks: Array, stage: object) -> Array:
        return ticks <= expiry

    def oldest(self, stage: object) -> Parts:
        row = (self.head - self.filled) % len(self.rows.reward)
        return tuple(part[row] for part in self.rows.observation)

    def cut(self) -> Self:
        """End the open episodes as a time limit would, for when they cannot be continued."""
        truncated = self.rows.truncated.at[self.head - 1].set(True)
        return self._replace(rows=self.rows._replace(truncated=truncated))
