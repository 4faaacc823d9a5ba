"""Terms that lower the variance of a policy gradient, and a measure of that variance."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from fulltilt.maths.distributions import Gaussian

_PIECES = 50


def with_slope(function: Callable[[Array], Array], action: Array) -> tuple[Array, Array]:
    """A function's value for each row, and its gradient in that row's action."""
    value, pull = jax.vjp(function, action)
    return value, pull(jnp.ones_like(value))[0]


def stein_gradients(
    policy: Gaussian,
    action: Float[Array, "batch action"],
    residual: Float[Array, " batch"],
    slope: Float[Array, "batch action"],
) -> tuple[Array, Array]:
    """For each row, in the mean and in the variance (Liu et al., 2018, arXiv:1710.11198).

    `residual` is the advantage less a control variate, and `slope` is that one's in the action.
    """
    precision = jnp.exp(-2 * policy.log_std)
    score, residual = (action - policy.mean) * precision, residual[:, None]
    return score * residual + slope, 0.5 * ((score**2 - precision) * residual + score * slope)


def gradient_variance(objective: Callable[[Any, Any], Array], weights: Any, rows: Any) -> Array:
    """Of the gradient of a mean over `rows`, summed over the weights. It is 0 if not finite.

    Neighbouring steps share much of their noise, so it is taken between runs of consecutive rows.
    """
    count = len(jax.tree.leaves(rows)[0])
    pieces = min(_PIECES, count)
    cut = jax.tree.map(
        lambda x: x[: count - count % pieces].reshape(pieces, -1, *x.shape[1:]), rows
    )
    gradients = jax.lax.map(lambda x: ravel_pytree(jax.grad(objective)(weights, x))[0], cut)
    return jnp.nan_to_num(gradients.var(0, ddof=1).sum() / pieces, posinf=0)
