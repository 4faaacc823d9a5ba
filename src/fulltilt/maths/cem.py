"""The cross-entropy method, for sequences of actions from -1 to 1 (Chua et al., 2018)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Plans = Float[Array, "env horizon action"]
Candidates = Float[Array, "env candidate horizon action"]

_FIRST_VARIANCE, _KEPT = 0.25, 0.1


class Search(NamedTuple):
    candidates: int
    elites: int
    iterations: int


def improve(
    score: Callable[[Candidates, PRNGKeyArray], Float[Array, "env candidate"]],
    plans: Plans,
    search: Search,
    key: PRNGKeyArray,
    *,
    alike: bool = False,
) -> Plans:
    """With `alike`, all environments get the same draws, so that their order does not matter."""
    shape = (1 if alike else len(plans), search.candidates, *plans.shape[1:])

    def iterate(last: tuple[Plans, Plans], key: PRNGKeyArray) -> tuple[tuple[Plans, Plans], None]:
        (mean, variance), (key, score_key) = last, jax.random.split(key)
        # Two of these fit between the mean and the nearer bound, and no draw goes further.
        spread = jnp.minimum(jnp.sqrt(variance), (1 - abs(mean)) / 2)
        tried = mean[:, None] + spread[:, None] * jax.random.truncated_normal(key, -2, 2, shape)
        scores = score(tried, score_key)
        best = jax.lax.top_k(jnp.where(jnp.isfinite(scores), scores, -jnp.inf), search.elites)[1]
        elites = jax.vmap(lambda rows, index: rows[index])(tried, best)
        new = (elites.mean(1), elites.var(1))
        return jax.tree.map(lambda old, new: _KEPT * old + (1 - _KEPT) * new, last, new), None

    start = (plans, jnp.full_like(plans, _FIRST_VARIANCE))
    mean, _ = jax.lax.scan(iterate, start, jax.random.split(key, search.iterations))[0]
    return jnp.clip(mean, -1, 1)
