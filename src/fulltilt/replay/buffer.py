"""The replay buffer. It is circular, lives on the device and is written in place."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.replay.episodes import EpisodeIndex
from fulltilt.replay.priorities import Priorities


def read(columns: PyTree, rows: PyTree, env: Any) -> Any:
    """`column[rows, env]` for each array of a pytree, in NumPy or in JAX. Indices must be valid."""

    def read_one(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return column[rows, env]
        return column.at[rows, env].get(mode="promise_in_bounds")

    return jax.tree.map(read_one, columns)


class ReplayBuffer(NamedTuple):
    """Stored steps, as a sampler sees them. A dataset is a full buffer with one environment.

    A slot is one step of one environment, numbered `row * num_envs + env`. The field names are part
    of the checkpoint format.
    """

    # Each array has leading axes (row, environment).
    rows: Steps
    # The next row to be written, and the number of rows that hold data.
    head: Array
    filled: Array
    priorities: Priorities | None = None
    # Only hindsight replay keeps these two. The second is whether a step that reached its goal has
    # ever ended its episode, and whether one has ever not.
    episodes: EpisodeIndex | None = None
    after_success: Bool[Array, " 2"] | None = None

    @staticmethod
    def shapes(spec: StepSpec, *leading: int) -> Steps:
        """The shapes and dtypes of steps with these leading axes. Nothing is allocated."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), spec.example()
        )

    @classmethod
    def empty(cls, shapes: Steps, *, prioritised: bool = False) -> Self:
        priorities = Priorities.empty(shapes.reward.size) if prioritised else None
        return cls(jax.tree.map(jnp.zeros_like, shapes), jnp.int32(0), jnp.int32(0), priorities)

    def add(self, new: Steps) -> Self:
        """Appends rows over the oldest ones. There may be at most as many as the buffer holds."""
        capacity, length = len(self.rows.reward), len(new.reward)
        rows = (self.head + jnp.arange(length)) % capacity

        def write(stored: Array, values: Array) -> Array:
            if length == 1:
                return jax.lax.dynamic_update_slice_in_dim(stored, values, self.head, 0)
            return stored.at[rows].set(values, unique_indices=True, mode="promise_in_bounds")

        priorities, envs = self.priorities, self.rows.reward.shape[1]
        if priorities:
            slots = jnp.ravel(rows[:, None] * envs + jnp.arange(envs)[None])
            priorities = priorities.set(slots, jnp.full(len(slots), priorities.largest))
        return self._replace(
            rows=jax.tree.map(write, self.rows, new),
            head=(self.head + length) % capacity,
            filled=jnp.minimum(self.filled + length, capacity),
            priorities=priorities,
            episodes=self.episodes and self.episodes.add(rows, new.terminated | new.truncated),
        )

    def uniform_slots(self, size: int, key: PRNGKeyArray) -> Int[Array, " size"]:
        """Slots that hold data, drawn with replacement."""
        return jax.random.randint(key, (size,), 0, self.filled * self.rows.reward.shape[1])

    def is_cut(self, rows: Array, env: Array) -> Array:
        """Whether a step was truncated or is the newest, so that its successor is not stored."""
        newest = (self.head - 1) % len(self.rows.reward)
        return read(self.rows.truncated, rows, env) | (rows == newest)

    def ends_episode(self, rows: Array, env: Array) -> Array:
        """Whether the next row is not the next step of the same episode."""
        return self.is_cut(rows, env) | read(self.rows.terminated, rows, env)

    def rows_up_to(
        self, row: Int[Array, "batch 1"], env: Int[Array, "batch 1"], count: int
    ) -> Int[Array, "batch count"]:
        """The `count` rows that end with `row`. An episode's first pads them at the front."""
        if count == 1:
            return row
        capacity = len(self.rows.reward)
        before = (row - jnp.arange(1, count)[None]) % capacity
        steps_back = _count_until(self.ends_episode(before, env) | (before >= self.filled))
        return (row - steps_back[:, ::-1]) % capacity

    def rows_from(
        self, row: Int[Array, "batch 1"], env: Int[Array, "batch 1"], count: int
    ) -> tuple[Int[Array, "batch count"], Bool[Array, "batch count"]]:
        """The `count` rows that begin with `row`, and which of them are in its episode.

        The episode's last row stands in for those after it.
        """
        capacity, steps = len(self.rows.reward), jnp.arange(count)[None]
        steps_on = _count_until(self.ends_episode((row + steps[:, :-1]) % capacity, env))
        return (row + steps_on) % capacity, steps_on == steps

    def expiry(self, slots: Array, ticks: Array) -> Array:
        """With `holds`, this tells later whether the slots have been written again.

        `ticks` is the number of rows that have been added so far.
        """
        capacity, envs = self.rows.reward.shape
        return ticks + jnp.uint32((slots // envs - self.head) % capacity)

    def holds(self, slots: Array, expiry: Array, ticks: Array) -> Array:
        return ticks <= expiry

    def oldest(self) -> Parts:
        """Each environment's oldest observation."""
        row = (self.head - self.filled) % len(self.rows.reward)
        return tuple(part[row] for part in self.rows.observation)

    def cut(self) -> Self:
        """Truncates the episodes in progress, for when they cannot be continued."""
        truncated = self.rows.truncated.at[self.head - 1].set(True)
        episodes = self.episodes and self.episodes.cut(self.head - 1)
        return self._replace(rows=self.rows._replace(truncated=truncated), episodes=episodes)


def _count_until(stops: Bool[Array, "batch step"]) -> Int[Array, "batch step+1"]:
    """0, 1, 2 and so on, until the count meets a stop and stays there."""
    going = jnp.cumsum(stops, axis=1) == 0
    return jnp.pad(jnp.cumsum(going, axis=1), ((0, 0), (1, 0)))
