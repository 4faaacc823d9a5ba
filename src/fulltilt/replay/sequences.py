"""A ring of unrolls. Each environment has a column, which it fills at its own pace.

An unroll's burn-in is the rows above it in its column, so overlapping unrolls store nothing twice.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from fulltilt.core.algorithm import FromSequences, Plan
from fulltilt.core.experience import Rollout, Sequences, TimeStep
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.replay.priorities import Priorities


class Unrolls(NamedTuple):
    """Leading axes (time, unroll), or (row, environment) in the ring."""

    observation: Parts
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Parts
    last_action: Any
    last_reward: Any
    first: Any
    # The ring keeps none of the rest. New unrolls have these three for each step.
    env: Any = None
    memory: Any = None
    extras: Any = None
    # Sampled ones have a priority, an environment and a memory each. They begin with their burn-in,
    # but for `next_observation`.
    priority: Any = None

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        step = rollout.step
        return cls(step.observation, *rollout[3:], *step[1:5], rollout.memory, rollout.extras)

    def steps(self) -> Self:
        return self._replace(env=None, memory=None, extras=None)

    def sequences(self, spec: ObservationSpec, burn_in: int) -> Sequences:
        def time_step(rows: slice) -> TimeStep:
            known = (self.observation, self.last_action, self.last_reward, self.first)
            seen, action, reward, first = jax.tree.map(lambda x: x[rows], known)
            env = jnp.broadcast_to(self.env[None], first.shape)
            return TimeStep(spec.encode(seen), action, reward, first, env, jnp.zeros(first.shape))

        trained, led_to = slice(burn_in, None), spec.encode(self.next_observation)
        outcome = (x[trained] for x in self[1:5])
        rollout = Rollout._make([time_step(trained), None, None, *outcome, led_to])
        return Sequences(self.memory, time_step(slice(burn_in)), rollout, self.priority)


def column_length(plan: Plan) -> int:
    """Whole unrolls, and the burn-in of the oldest."""
    assert plan.sequences is not None
    length = plan.sequences.length
    return plan.buffer_size // plan.num_envs // length * length + plan.sequences.burn_in


class SequenceRing(NamedTuple):
    rows: Unrolls
    # The memory that enters each unroll's burn-in. The newest are of unrolls still to come.
    memories: Any
    # The unrolls that each environment has given, and the rows in use in the fullest column.
    counts: Int[Array, " env"]
    filled: Array
    priorities: Priorities

    @classmethod
    def empty(cls, shapes: Unrolls, memory: Any, stage: FromSequences) -> Self:
        """`memory` is that of every environment."""
        rows, envs = shapes.reward.shape
        held, ahead = _held(rows, stage), _ahead(stage)
        return cls(
            jax.tree.map(jnp.zeros_like, shapes),
            jax.tree.map(lambda x: jnp.zeros((held + ahead, *x.shape), x.dtype), memory),
            jnp.zeros(envs, jnp.int32),
            jnp.int32(0),
            Priorities.empty(held * envs),
        )

    def add(self, new: Unrolls, stage: FromSequences) -> Self:
        """Unrolls of one environment are in their order."""
        (rows, envs), env, length = self.rows.reward.shape, new.env[0], stage.length
        held, ahead = _held(rows, stage), _ahead(stage)
        number = self.counts[env] + jnp.tril(env[:, None] == env[None], -1).sum(1)
        counts = self.counts.at[env].add(1)

        def write(columns: Any, values: Any, place: Array, end: Array, size: int) -> Any:
            # What this very call would write over is left out.
            place = jnp.where(place >= end - size, place % size, size)
            column = jnp.broadcast_to(env, place.shape)
            return jax.tree.map(
                lambda x, y: x.at[place, column].set(y, mode="drop"), columns, values
            )

        places = number[None] * length + jnp.arange(length)[:, None]
        entering = jax.tree.map(lambda x: x[-stage.burn_in % length], new.memory)
        priority = stage.first_priority(
            Rollout._make([None, new.memory, new.extras, *new[1:5], None])
        )
        priority = jnp.where(number >= counts[env] - held, jnp.nan_to_num(priority, nan=1), jnp.nan)
        return type(self)(
            write(self.rows, new.steps(), places, counts[env][None] * length, rows),
            write(self.memories, entering, number + ahead, counts[env] + ahead, held + ahead),
            counts,
            jnp.minimum(counts.max() * length, rows),
            self.priorities.set(number % held * envs + env, priority),
        )

    def sample(self, stage: FromSequences, key: PRNGKeyArray) -> tuple[Unrolls, Array]:
        """A batch, and the slots that it came from."""
        slots, rows = self.priorities.draw(stage.batch_size, key), len(self.rows.reward)
        number, env = self._place(slots, stage)
        # A run's first row stands in for those before it. It starts an episode, as they then do.
        places = number[None] * stage.length + jnp.arange(-stage.burn_in, stage.length)[:, None]
        places = jnp.maximum(places, 0) % rows
        batch = jax.tree.map(
            lambda x: x[places, env[None]], self.rows._replace(next_observation=())
        )
        led_to = tuple(x[places[stage.burn_in :], env[None]] for x in self.rows.next_observation)
        memory = jax.tree.map(lambda x: x[number % len(x), env], self.memories)
        priority = self.priorities.of(slots)
        return batch._replace(
            next_observation=led_to, env=env, memory=memory, priority=priority
        ), slots

    def expiry(self, slots: Array, ticks: Array, stage: FromSequences) -> Array:
        """With `holds`, this tells later whether the slots have been written again."""
        return jnp.uint32(self._place(slots, stage)[0])

    def holds(self, slots: Array, expiry: Array, ticks: Array, stage: FromSequences) -> Array:
        return self.expiry(slots, ticks, stage) == expiry

    def oldest(self, stage: FromSequences) -> Parts:
        rows, envs = self.rows.reward.shape
        places = jnp.maximum(self.counts * stage.length - rows, 0) % rows
        return tuple(part[places, jnp.arange(envs)] for part in self.rows.observation)

    def cut(self) -> Self:
        """No return reaches past an unroll, and a new episode clears the memory."""
        return self

    def _place(self, slots: Array, stage: FromSequences) -> tuple[Array, Array]:
        """Which unroll of which environment each slot holds."""
        index, env = jnp.divmod(slots, len(self.counts))
        newest = self.counts[env] - 1
        return newest - (newest - index) % _held(len(self.rows.reward), stage), env


def _held(rows: int, stage: FromSequences) -> int:
    return (rows - stage.burn_in) // stage.length


def _ahead(stage: FromSequences) -> int:
    """An unroll's burn-in starts in the one that is so many before it."""
    return -(-stage.burn_in // stage.length)
