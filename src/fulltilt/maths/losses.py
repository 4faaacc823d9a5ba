"""Pieces of the losses of value functions."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from fulltilt.core.plan import BELLMAN_SCALE

Reduction = Literal["min", "mix", "mean", "max"]


def reduce(values: Float[Array, "member *batch"], how: Reduction) -> Float[Array, "*batch"]:
    """One value from an ensemble's. `mix` is the soft minimum of Fujimoto et al. (2019)."""
    if how == "mix":
        return 0.75 * values.min(0) + 0.25 * values.max(0)
    return getattr(values, how)(0)


def duelling(value: Array, advantage: Float[Array, "batch action *atom"]) -> Array:
    return value + advantage - advantage.mean(1, keepdims=True)


def expectile_loss(error: Array, expectile: ArrayLike) -> Array:
    """The squared error, with weight `expectile` where the target lies above the estimate."""
    return jnp.where(error > 0, expectile, 1 - jnp.asarray(expectile)) * error**2


def advantage_weights(scaled_advantage: Array, limit: float) -> Array:
    """Capped before the exponential, which so cannot overflow."""
    return jax.lax.stop_gradient(jnp.exp(jnp.minimum(scaled_advantage, jnp.log(limit))))


def critic_metrics(loss: Array, q: Float[Array, "member batch"], target: Array) -> dict[str, Array]:
    """The critics' loss, their mean value, and their Bellman error relative to the values' size.

    The size is the mean square of the targets, or of the estimates where that is larger. With rare
    rewards every target in a batch can be 0, and the ratio to the targets alone has no bound.
    """
    scale = jnp.maximum(jnp.mean(target**2), jnp.mean(q**2)) + 1e-8
    error = jnp.mean((q - target[None]) ** 2) / scale
    return {"critic_loss": loss, "bellman_error": error, BELLMAN_SCALE: scale, "q": q.mean()}


def unitless_mean(q: Array) -> Array:
    """The mean over the mean size, so that a weight on it does not depend on the reward's units."""
    return q.mean() / jax.lax.stop_gradient(jnp.maximum(jnp.abs(q).mean(), 1e-12))
