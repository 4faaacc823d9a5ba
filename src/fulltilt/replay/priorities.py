"""Drawing slots in proportion to their priority (Schaul et al., 2016), in bounded time.

A sum tree with wide nodes. A parent is always summed anew from its children, so rounding cannot
build up, and a descent never enters a child with no mass, so no draw is ever tried again.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

_WIDTH = 16
# No slot may drop out for good, and no sum may overflow.
LOWEST, HIGHEST = 1e-6, 1e20


class Priorities(NamedTuple):
    """The sum tree of a buffer's priorities."""

    # From the slots up to the root's children, each with axes (parent, child).
    levels: tuple[Array, ...]
    # What a new slot is given: the most that any has had.
    largest: Array

    @classmethod
    def empty(cls, slots: int) -> Self:
        parents = [math.ceil(slots / _WIDTH)]
        while parents[-1] > 1:
            parents.append(math.ceil(parents[-1] / _WIDTH))
        return cls(tuple(jnp.zeros((count, _WIDTH)) for count in parents), jnp.ones(()))

    def of(self, slots: Array) -> Array:
        return self.levels[0][slots // _WIDTH, slots % _WIDTH]

    def set(self, slots: Int[Array, " n"], values: Float[Array, " n"]) -> Self:
        """Sets the slots' priorities. Where a value is not finite, its slot stays as it is."""
        usable = jnp.isfinite(values)
        values = jnp.where(usable, jnp.clip(values, LOWEST, HIGHEST), 0)
        largest, levels = jnp.maximum(self.largest, values.max()), []
        for level in self.levels:
            slots, child = jnp.divmod(slots, _WIDTH)
            level = level.at[jnp.where(usable, slots, len(level)), child].set(values, mode="drop")
            values = level[slots].sum(1)
            levels.append(level)
        return type(self)(tuple(levels), largest)

    def draw(self, size: int, key: PRNGKeyArray) -> Int[Array, " size"]:
        """Stratified sampling: one slot from each of `size` equal parts of the total."""
        return self.find((jnp.arange(size) + jax.random.uniform(key, (size,))) / size)

    def find(self, fractions: Float[Array, " n"]) -> Int[Array, " n"]:
        """The slots at these fractions, from 0 to 1, of the way through the total."""
        mass, node = fractions * self.levels[-1].sum(), jnp.zeros(len(fractions), jnp.int32)
        positions = jnp.arange(_WIDTH)[None]
        for level in reversed(self.levels):
            children = level[node]
            before = jnp.cumsum(children, axis=1) - children
            held = children > 0
            reached = jnp.where(held & (before <= mass[:, None]), positions, 0).max(1)
            child = jnp.maximum(reached, jnp.argmax(held, axis=1))
            mass -= before[jnp.arange(len(node)), child]
            node = node * _WIDTH + child
        return node
