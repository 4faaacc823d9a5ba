"""Values that change over a run."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def linear(start: ArrayLike, end: ArrayLike, elapsed: ArrayLike, length: ArrayLike) -> Array:
    """From `start` to `end` as `elapsed` goes from 0 to `length`, and `end` from then on."""
    share = jnp.where(jnp.less(elapsed, length), elapsed / jnp.maximum(length, 1e-9), 1.0)
    return (1 - share) * start + share * end


def annealed(wanted: bool, elapsed: ArrayLike, length: ArrayLike) -> Array:
    """The share of a learning rate. It stops short of zero, so an extended run still learns."""
    return linear(1.0, 0.02 if wanted else 1.0, elapsed, length)
