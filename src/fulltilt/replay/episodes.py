"""Where each stored episode ends, so that a sampler finds that in one look-up."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class EpisodeIndex(NamedTuple):
    """The episodes of a replay buffer. The field names are part of the checkpoint format.

    Each environment numbers its episodes in order, modulo the buffer's rows. It never has more
    episodes than rows in the buffer, so no two of them share a number.
    """

    # The episode of each stored step, and of each environment's next step.
    number: Int[Array, "row env"]
    next_number: Int[Array, " env"]
    # By an episode's number: its last row, or its newest if it is still in progress.
    last_row: Int[Array, "row env"]

    @classmethod
    def empty(cls, capacity: int, envs: int) -> Self:
        table = (capacity, envs)
        return cls(jnp.zeros(table, "int32"), jnp.zeros(envs, "int32"), jnp.zeros(table, "int32"))

    def add(self, rows: Int[Array, " time"], ended: Bool[Array, "time env"]) -> Self:
        """Records the steps that are written to `rows`."""
        capacity, envs = self.number.shape
        after = self.next_number[None] + jnp.cumsum(ended, axis=0)
        number = (after - ended) % capacity
        # Only the last of an episode's new rows is written. The others fall outside the table.
        entry = jnp.where(ended.at[-1].set(True), number, capacity)
        return type(self)(
            self.number.at[rows].set(number),
            after[-1] % capacity,
            self.last_row.at[entry, jnp.arange(envs)[None]].set(rows[:, None], mode="drop"),
        )

    def cut(self, newest_row: Array) -> Self:
        """Ends the episodes in progress."""
        return self._replace(next_number=(self.number[newest_row] + 1) % len(self.number))

    def bounds(self, row: Array, env: Array, oldest_row: Array) -> tuple[Array, Array]:
        """The first and the last stored row of a step's episode."""
        capacity, number = len(self.number), self.number[row, env]
        after_previous = (self.last_row[(number - 1) % capacity, env] + 1) % capacity
        is_oldest = number == self.number[oldest_row, env]
        return jnp.where(is_oldest, oldest_row, after_previous), self.last_row[number, env]
