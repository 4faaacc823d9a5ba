"""The cross-entropy method, for sequences of actions from -1 to 1 (Chua et al., 2018)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Plans = Float[Array, "env horizon action"]
Candidates = Float[Array, "env candidate horizon action"]

_FIRST_VARIANCE, _SMOOTHING = 0.25, 0.1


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
    same_draws: bool = False,
) -> Plans:
    """The mean of the last iteration's elites, from a search that starts at `plans`.

    With `same_draws`, all environments get the same noise, so that their order does not matter.
    """
    shape = (1 if same_draws else len(plans), search.candidates, *plans.shape[1:])

    def iterate(last: tuple[Plans, Plans], key: PRNGKeyArray) -> tuple[tuple[Plans, Plans], None]:
        (mean, variance), (key, score_key) = last, jax.random.split(key)
        # Two standard deviations fit between the mean and the nearer bound, which no draw passes.
        std = jnp.minimum(jnp.sqrt(variance), (1 - abs(mean)) / 2)
        candidates = mean[:, None] + std[:, None] * jax.random.truncated_normal(key, -2, 2, shape)
        scores = score(candidates, score_key)
        best = jax.lax.top_k(jnp.where(jnp.isfinite(scores), scores, -jnp.inf), search.elites)[1]
        elites = jax.vmap(lambda rows, index: rows[index])(candidates, best)
        new = (elites.mean(1), elites.var(1))
        return jax.tree.map(
            lambda old, new: _SMOOTHING * old + (1 - _SMOOTHING) * new, last, new
        ), None

    start = (plans, jnp.full_like(plans, _FIRST_VARIANCE))
    mean, _ = jax.lax.scan(iterate, start, jax.random.split(key, search.iterations))[0]
    return jnp.clip(mean, -1, 1)
