"""What algorithms with action-dependent control variates share, and a measure of their effect."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from fulltilt.extend import trainable_part

_CHUNKS = 50


def value_and_action_gradient(
    function: Callable[[Array], Array], action: Array
) -> tuple[Array, Array]:
    """A function's value for each row, and its gradient in that row's action."""
    value, vjp = jax.vjp(function, action)
    return value, vjp(jnp.ones_like(value))[0]


def gradient_variance(objective: Callable[[Any, Any], Array], net: PyTree, rows: PyTree) -> Array:
    """The variance of the gradient of a mean over `rows`, summed over the weights.

    Neighbouring steps share much of their noise, so it is taken between chunks of consecutive rows.
    It is 0 if it is not finite.
    """
    count = len(jax.tree.leaves(rows)[0])
    chunks, (weights, whole) = min(_CHUNKS, count), trainable_part(net)

    def gradient_on(chunk: PyTree) -> Array:
        return ravel_pytree(jax.grad(lambda w: objective(whole(w), chunk))(weights))[0]

    chunked = jax.tree.map(
        lambda x: x[: count - count % chunks].reshape(chunks, -1, *x.shape[1:]), rows
    )
    gradients = jax.lax.map(gradient_on, chunked)
    return jnp.nan_to_num(gradients.var(0, ddof=1).sum() / chunks, posinf=0)
