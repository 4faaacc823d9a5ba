"""The metrics of a critic's loss, which validation and the log rely on."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from fulltilt.core.plan import BELLMAN_SCALE, Metrics


def critic_metrics(loss: Array, q: Float[Array, "member batch"], target: Array) -> Metrics:
    """The metrics `critic_loss`, `q`, and `bellman_error`, which is relative to the values' size.

    The size is the mean square of the targets, or of the estimates where that is larger. With rare
    rewards every target in a batch can be 0, and the ratio to the targets alone has no bound.

    Args:
        loss: The critics' loss.
        q: Each critic's estimates.
        target: What they regress on.

    Example:
        >>> return loss, critic_metrics(loss, q[None], target)
    """
    # Means over one shape are one kernel on a GPU.
    target = jnp.broadcast_to(target[None], q.shape)
    scale = jnp.maximum(jnp.mean(target**2), jnp.mean(q**2)) + 1e-8
    error = jnp.mean((q - target) ** 2) / scale
    return {"critic_loss": loss, "bellman_error": error, BELLMAN_SCALE: scale, "q": q.mean()}
