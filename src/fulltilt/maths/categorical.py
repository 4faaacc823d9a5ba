"""Distributions of returns on a fixed, even support (Bellemare et al., 2017, arXiv:1707.06887)."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def project(
    chances: Float[Array, "batch atom"],
    reward: Float[Array, " batch"],
    discount: Float[Array, " batch"],
    low: float,
    high: float,
) -> Float[Array, "batch atom"]:
    """The distribution of `reward + discount * Z`, with each value shared by its two neighbours."""
    atoms = chances.shape[1]
    moved = reward[:, None] + discount[:, None] * jnp.linspace(low, high, atoms)[None]
    place = jnp.clip((moved - low) / (high - low) * (atoms - 1), 0, atoms - 1)
    # Unlike rounding up and down, this keeps the mass of a value that falls on an atom.
    shares = jnp.maximum(0, 1 - jnp.abs(place[:, :, None] - jnp.arange(atoms)[None, None]))
    return jnp.sum(chances[:, :, None] * shares, axis=1)
