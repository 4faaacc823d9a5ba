"""The order in which samples are visited."""

import jax
from jaxtyping import Array, Int, PRNGKeyArray


def minibatch_indices(
    key: PRNGKeyArray, rows: int, size: int, epochs: int
) -> Int[Array, "minibatch size"]:
    """A fresh shuffle for each epoch, cut into minibatches. A remainder sits that epoch out."""
    orders = jax.vmap(lambda k: jax.random.permutation(k, rows))(jax.random.split(key, epochs))
    return orders[:, : rows - rows % size].reshape(-1, size)
