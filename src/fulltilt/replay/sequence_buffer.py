"""A replay buffer of unrolls. Each environment has a column, which it fills at its own pace.

An unroll's burn-in is the rows above it in its column, so overlapping unrolls store nothing twice.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import Info, Steps
from fulltilt.replay.priorities import Priorities


class Unrolls(NamedTuple):
    """`Steps` with a recurrent policy's other inputs.

    The leading axes are (time, unroll), or (row, environment) in the buffer.
    """

    observation: Parts
    action: Array
    reward: Array
    terminated: Array
    truncated: Array
    next_observation: Parts
    last_action: Array
    last_reward: Array
    first: Array
    info: Info = None
    next_info: Info = None
    # The buffer keeps none of the rest. New unrolls have these three for each step.
    env: Any = None
    memory: PyTree = None
    extras: PyTree = None
    # Sampled unrolls have one priority, environment and memory each.
    priority: Any = None

    @classmethod
    def of(cls, steps: Steps, last_action: Array, last_reward: Array, first: Array) -> Self:
        shared = {name: value for name, value in steps._asdict().items() if name in cls._fields}
        return cls(**shared, last_action=last_action, last_reward=last_reward, first=first)


@jax.tree_util.register_static
@dataclass(frozen=True)
class SequenceLayout:
    length: int
    burn_in: int

    def unrolls_in(self, rows: int) -> int:
        return (rows - self.burn_in) // self.length

    @property
    def lookahead(self) -> int:
        """An unroll's burn-in starts in the one that is so many before it."""
        return math.ceil(self.burn_in / self.length)


class SequenceBuffer(NamedTuple):
    """A slot is one unroll. The field names are part of the checkpoint format."""

    rows: Unrolls
    # The memory that enters each unroll's burn-in. The newest are of unrolls still to come.
    memories: PyTree
    # The unrolls that each environment has given, and the rows in use in the fullest column.
    counts: Int[Array, " env"]
    filled: Array
    priorities: Priorities
    layout: SequenceLayout

    @classmethod
    def empty(cls, shapes: Unrolls, memory: PyTree, layout: SequenceLayout) -> Self:
        """`memory` is that of every environment."""
        rows, envs = shapes.reward.shape
        held = layout.unrolls_in(rows)
        return cls(
            jax.tree.map(jnp.zeros_like, shapes),
            jax.tree.map(lambda x: jnp.zeros((held + layout.lookahead, *x.shape), x.dtype), memory),
            jnp.zeros(envs, jnp.int32),
            jnp.int32(0),
            Priorities.empty(held * envs),
            layout,
        )

    def add(self, new: Unrolls, priority: Float[Array, " unroll"]) -> Self:
        """Appends unrolls. Those of one environment must be in their order."""
        (rows, envs), env, length = self.rows.reward.shape, new.env[0], self.layout.length
        held, ahead = self.layout.unrolls_in(rows), self.layout.lookahead
        number = self.counts[env] + jnp.tril(env[:, None] == env[None], -1).sum(1)
        counts = self.counts.at[env].add(1)

        def write(columns: PyTree, values: Any, place: Array, end: Array, size: int) -> Any:
            # What this very call would write over is left out.
            place = jnp.where(place >= end - size, place % size, size)
            column = jnp.broadcast_to(env, place.shape)
            return jax.tree.map(
                lambda x, y: x.at[place, column].set(y, mode="drop"), columns, values
            )

        places = number[None] * length + jnp.arange(length)[:, None]
        steps = new._replace(env=None, memory=None, extras=None)
        entering = jax.tree.map(lambda x: x[-self.layout.burn_in % length], new.memory)
        priority = jnp.where(number >= counts[env] - held, jnp.nan_to_num(priority, nan=1), jnp.nan)
        return type(self)(
            write(self.rows, steps, places, counts[env][None] * length, rows),
            write(self.memories, entering, number + ahead, counts[env] + ahead, held + ahead),
            counts,
            jnp.minimum(counts.max() * length, rows),
            self.priorities.set(number % held * envs + env, priority),
            self.layout,
        )

    def unroll_in(self, slots: Array) -> tuple[Array, Array]:
        """The number of the unroll that each slot holds, and its environment."""
        index, env = jnp.divmod(slots, len(self.counts))
        newest = self.counts[env] - 1
        return newest - (newest - index) % self.layout.unrolls_in(len(self.rows.reward)), env

    def expiry(self, slots: Array, ticks: Array) -> Array:
        """With `holds`, this tells later whether the slots have been written again."""
        return jnp.uint32(self.unroll_in(slots)[0])

    def holds(self, slots: Array, expiry: Array, ticks: Array) -> Array:
        return self.expiry(slots, ticks) == expiry

    def oldest(self) -> Parts:
        """Each environment's oldest observation."""
        rows, envs = self.rows.reward.shape
        places = jnp.maximum(self.counts * self.layout.length - rows, 0) % rows
        return tuple(part[places, jnp.arange(envs)] for part in self.rows.observation)

    def cut(self) -> Self:
        """Does nothing: no return reaches past an unroll, and a new episode clears the memory."""
        return self
