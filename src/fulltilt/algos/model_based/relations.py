"""How alike two contexts are, by what they do to predictions (Guo et al., 2022)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fulltilt.algos.common.chunking import largest_divisor, values_at_once
from fulltilt.extend import compiling_for_gpu

Pairs = Float[Array, "row row"]

_TERMS_AT_ONCE = 8


def pair_predictions(
    predict: Callable[[Array], Array],
    mediators: Float[Array, "mediator width"],
    contexts: Float[Array, "row width"],
) -> Float[Array, "mediator*value row"]:
    """The prediction for every pair of a mediator and a context.

    Those are two parts of a layer's sum, and `predict` is all that follows.
    """
    size = largest_divisor(len(mediators), values_at_once() // contexts.size)

    # The gradient makes each piece again, so that no activation is stored for each pair.
    @jax.checkpoint
    def predictions_for(piece: Array) -> Array:
        joined = (piece[:, None] + contexts[None]).reshape(-1, contexts.shape[1])
        return predict(joined).T.reshape(-1, len(contexts))

    pieces = mediators.reshape(-1, size, mediators.shape[1])
    return jax.lax.map(predictions_for, pieces).reshape(-1, len(contexts))


def _summed(term: Callable[..., Array], *rows: Array) -> Array:
    """The sum of `term` over rows. On a CPU, XLA would store all the terms of a plain sum."""
    if compiling_for_gpu():
        return jax.vmap(term)(*rows).sum(0)
    size = largest_divisor(len(rows[0]), _TERMS_AT_ONCE)

    def add(total: Array, piece: list[Array]) -> tuple[Array, None]:
        return sum((term(*row) for row in zip(*piece, strict=True)), total), None

    start = jnp.zeros_like(term(*(x[0] for x in rows)))
    return jax.lax.scan(add, start, [x.reshape(-1, size, x.shape[1]) for x in rows])[0]


@jax.custom_vjp
def mean_gaps(values: Float[Array, "value row"]) -> Pairs:
    """The mean absolute difference between each two columns."""
    return _summed(lambda x: abs(x[:, None] - x[None]), values) / len(values)


def _gaps_backward(values: Array, cotangent: Pairs) -> tuple[Array]:
    def pull(other: Array, weight: Array) -> Array:
        above, below = values > other[:, None], values < other[:, None]
        return jnp.where(above, weight[None], jnp.where(below, -weight[None], 0))

    return (_summed(pull, values.T, (cotangent + cotangent.T) / len(values)),)


mean_gaps.defvjp(lambda values: (mean_gaps(values), values), _gaps_backward)


def similarities(distances: Pairs, temperature: float) -> Pairs:
    """`exp(-distance / temperature)`, in units of the distances' standard deviation."""
    distances = jax.lax.stop_gradient(distances)
    return jnp.exp(-distances / (temperature * (distances.std() + 1e-6)))


def relational_loss(logits: Pairs, same: Pairs, similarity: Pairs) -> Array:
    """Cross-entropy, where rows of different episodes are related as far as they are similar."""
    related, probability = same + (1 - same) * similarity, jax.nn.sigmoid(logits)
    return -jnp.mean(
        related * jnp.log(probability + 1e-6) + (1 - related) * jnp.log(1 - probability + 1e-6)
    )
