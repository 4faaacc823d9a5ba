"""Values that change over a run."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def linear_schedule(
    start: ArrayLike, end: ArrayLike, elapsed: ArrayLike, length: ArrayLike
) -> Array:
    """A value that moves in a straight line, and then stays at its end.

    Args:
        start: The value when `elapsed` is 0.
        end: The value from `length` on.
        elapsed: Such as `step.elapsed`, or a count of updates.
        length: In the same units.

    Example:
        >>> epsilon = linear_schedule(1.0, 0.05, step.elapsed, 10_000)
    """
    fraction = jnp.where(jnp.less(elapsed, length), elapsed / jnp.maximum(length, 1e-9), 1.0)
    return (1 - fraction) * start + fraction * end
