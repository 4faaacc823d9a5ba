"""The critic step that SAC and the TD3 family share."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from fulltilt.core.algorithm import Metrics
from fulltilt.core.experience import Transitions
from fulltilt.nets.heads import Critics
from fulltilt.nets.optimiser import Trained


def fit_critics(
    critics: Trained[Critics],
    batch: Transitions,
    next_value: Float[Array, " batch"],
    learning_rate: ArrayLike,
) -> tuple[Trained[Critics], Metrics]:
    """One step on the squared Bellman error, summed over the critics."""
    target = batch.reward + batch.discount * next_value

    def loss(net: Critics) -> tuple[Array, Metrics]:
        q = net(batch.observation, batch.action)
        error = jnp.mean((q - target[None]) ** 2, axis=1).sum()
        return error, {"critic_loss": error, "q": q.mean()}

    return critics.descend(loss, learning_rate)
