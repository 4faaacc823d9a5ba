"""The last few steps of an episode: kept while acting, or read from all that is stored."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fulltilt.core.experience import BufferContents


class Window(NamedTuple):
    """It ends with the present state. Only the last `length` steps are of this episode."""

    states: Float[Array, "row step+1 value"]
    actions: Float[Array, "row step action"]
    length: Int[Array, " row"]

    @classmethod
    def empty(cls, rows: int, steps: int, values: int, actions: int) -> Self:
        states = jnp.zeros((rows, steps + 1, values))
        return cls(states, jnp.zeros((rows, steps, actions)), jnp.zeros(rows, int))

    def after(self, action: Array, state: Array, first: Bool[Array, " row"]) -> Self:
        states, actions = (
            jnp.concatenate([old[:, 1:], new[:, None]], axis=1)
            for old, new in ((self.states, state), (self.actions, action))
        )
        length = jnp.minimum(self.length + 1, actions.shape[1])
        return type(self)(states, actions, jnp.where(first, 0, length))

    def history(self) -> tuple[Array, Array]:
        """The changes of state and the actions, flat. The oldest is first, and zeros follow."""
        steps = self.actions.shape[1]
        places = jnp.arange(steps)[None] + steps - self.length[:, None]

        def packed(rows: Array) -> Array:
            rows = jnp.take_along_axis(rows, places[..., None], axis=1, mode="fill", fill_value=0)
            return rows.reshape(len(rows), -1)

        return packed(jnp.diff(self.states, axis=1)), packed(self.actions)


class Steps(NamedTuple):
    """All that is stored, one environment after another, so that an episode's slots adjoin."""

    state: Array
    action: Array
    next_state: Array
    real: Bool[Array, " slot"]
    # The slots of each one's first step and last. The first also names the episode.
    first: Int[Array, " slot"]
    last: Int[Array, " slot"]

    @classmethod
    def of(cls, stored: BufferContents) -> Self:
        row = jnp.arange(len(stored.ended))[:, None]
        real = jnp.broadcast_to(row < stored.rows, stored.ended.shape)
        columns = (*stored[:3], real, stored.ended | (row >= stored.rows - 1))
        *flat, ends = (x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for x in columns)
        slot = jnp.arange(len(ends))
        first = jax.lax.cummax(jnp.where(jnp.roll(ends, 1), slot, 0))
        last = jax.lax.cummin(jnp.where(ends, slot, len(slot)), reverse=True)
        return cls._make([*flat, first, last])

    def window(self, slots: Int[Array, " row"], steps: int) -> Window:
        earlier = jnp.maximum(slots[:, None] + jnp.arange(-steps, 1)[None], 0)
        length = jnp.minimum(slots - self.first[slots], steps)
        return Window(self.state[earlier], self.action[earlier[:, :-1]], length)

    def row_ends(self, future: int) -> Int[Array, " slot"]:
        """A row is an anchor's history, and one of its next `future` steps. This counts them up."""
        ahead = jnp.minimum(self.last - jnp.arange(len(self.last)) + 1, future)
        return jnp.cumsum(ahead * self.real)


def locate(row_ends: Array, rows: Int[Array, " row"]) -> tuple[Array, Array]:
    """The slot of each row's anchor, and that of the step to predict."""
    anchor = jnp.searchsorted(row_ends, rows, side="right")
    return anchor, anchor + rows - jnp.where(anchor > 0, row_ends[anchor - 1], 0)
