"""A squashing of values that can be undone (Pohlen et al., 2018, arXiv:1805.11593)."""

import jax.numpy as jnp
from jaxtyping import Array

_SLOPE = 1e-3


def squash(x: Array) -> Array:
    return jnp.sign(x) * (jnp.sqrt(jnp.abs(x) + 1) - 1) + _SLOPE * x


def unsquash(y: Array) -> Array:
    # The usual form of this root subtracts two near numbers, and loses two digits in float32.
    u = jnp.abs(y) + 1 + _SLOPE
    root = 2 * u / (jnp.sqrt(1 + 4 * _SLOPE * u) + 1)
    return jnp.sign(y) * (root**2 - 1)
