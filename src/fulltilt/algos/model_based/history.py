"""The last few steps of an episode: kept while acting, or read from the replay buffer."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fulltilt.extend import BufferContents, compiling_for_gpu


class Window(NamedTuple):
    """Recent steps, ending with the present state. The last `length` are of this episode."""

    states: Float[Array, "row step+1 value"]
    actions: Float[Array, "row step action"]
    length: Int[Array, " row"]

    @classmethod
    def empty(cls, rows: int, steps: int, values: int, actions: int) -> Self:
        states = jnp.zeros((rows, steps + 1, values))
        return cls(states, jnp.zeros((rows, steps, actions)), jnp.zeros(rows, int))

    def after(self, action: Array, state: Array, first: Bool[Array, " row"]) -> Self:
        """The window one step later."""
        states, actions = (
            jnp.concatenate([old[:, 1:], new[:, None]], axis=1)
            for old, new in ((self.states, state), (self.actions, action))
        )
        length = jnp.minimum(self.length + 1, actions.shape[1])
        return type(self)(states, actions, jnp.where(first, 0, length))

    def history(self) -> tuple[Array, Array]:
        """The changes of state and the actions, flat. The oldest is first, and zeros follow."""
        steps = self.actions.shape[1]
        index = jnp.arange(steps)[None] + steps - self.length[:, None]

        def packed(rows: Array) -> Array:
            rows = jnp.take_along_axis(rows, index[..., None], axis=1, mode="fill", fill_value=0)
            return rows.reshape(len(rows), -1)

        return packed(jnp.diff(self.states, axis=1)), packed(self.actions)


class Trajectories(NamedTuple):
    """All stored steps, one environment after another, so that an episode's slots adjoin."""

    state: Array
    action: Array
    next_state: Array
    # False for padding.
    valid: Bool[Array, " slot"]
    # The slots of each one's episode's first step and last. The first also names the episode.
    first: Int[Array, " slot"]
    last: Int[Array, " slot"]

    @classmethod
    def of(cls, buffer: BufferContents) -> Self:
        def flat(column: Array) -> Array:
            return column.swapaxes(0, 1).reshape(-1, *column.shape[2:])

        row = jnp.arange(len(buffer.ended))[:, None]
        ends = flat(buffer.ended | (row >= buffer.rows - 1))
        slot = jnp.arange(len(ends))
        return cls(
            state=flat(buffer.observation),
            action=flat(buffer.action),
            next_state=flat(buffer.next_observation),
            valid=flat(jnp.broadcast_to(row < buffer.rows, buffer.ended.shape)),
            first=jax.lax.cummax(jnp.where(jnp.roll(ends, 1), slot, 0)),
            last=jax.lax.cummin(jnp.where(ends, slot, len(slot)), reverse=True),
        )

    def window(self, slots: Int[Array, " row"], steps: int) -> Window:
        """The `steps` steps before each slot."""
        earlier = jnp.maximum(slots[:, None] + jnp.arange(-steps, 1)[None], 0)
        length = jnp.minimum(slots - self.first[slots], steps)
        return Window(self.state[earlier], self.action[earlier[:, :-1]], length)

    def example_counts(self, future: int) -> Int[Array, " slot"]:
        """The running count of training examples up to each slot.

        An example is the history before an anchor slot, with one of the next `future` steps.
        """
        ahead = jnp.minimum(self.last - jnp.arange(len(self.last)) + 1, future)
        return jnp.cumsum(ahead * self.valid)


def locate(example_counts: Array, examples: Int[Array, " row"]) -> tuple[Array, Array]:
    """The slot of each numbered example's anchor, and that of the step to predict."""
    method = "scan_unrolled" if compiling_for_gpu() else "scan"
    anchor = jnp.searchsorted(example_counts, examples, side="right", method=method)
    return anchor, anchor + examples - jnp.where(anchor > 0, example_counts[anchor - 1], 0)
