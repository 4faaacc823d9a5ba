"""Returns and advantages. Time is the first axis, and any other axes are kept apart."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float


def gae(
    reward: Float[Array, "time ..."],
    value: Float[Array, "time ..."],
    next_value: Float[Array, "time ..."],
    terminated: Bool[Array, "time ..."],
    truncated: Bool[Array, "time ..."],
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
) -> Float[Array, "time ..."]:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    # Either ending stops the trace, but only a termination drops the value of what follows.
    surprise = reward + gamma * jnp.where(terminated, 0.0, next_value) - value
    return _summed_back(surprise, jnp.where(terminated | truncated, 0.0, gamma * lam))


def vtrace(
    reward: Float[Array, "time ..."],
    value: Float[Array, "time ..."],
    next_value: Float[Array, "time ..."],
    terminated: Bool[Array, "time ..."],
    truncated: Bool[Array, "time ..."],
    ratio: Float[Array, "time ..."],
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
    limit: ArrayLike = 1.0,
) -> tuple[Array, Array]:
    """Value targets, and advantages that are weighted for the policy (Espeholt et al., 2018)."""
    surprise = reward + gamma * jnp.where(terminated, 0.0, next_value) - value
    discount, weight = jnp.where(terminated | truncated, 0.0, gamma), jnp.minimum(ratio, limit)
    correction = _summed_back(weight * surprise, discount * lam * jnp.minimum(ratio, 1))
    later = jnp.concatenate([correction[1:], jnp.zeros_like(correction[:1])])
    return value + correction, weight * (surprise + discount * later)


def n_step_targets(
    reward: Float[Array, "time ..."],
    next_value: Float[Array, "time ..."],
    terminated: Bool[Array, "time ..."],
    truncated: Bool[Array, "time ..."],
    *,
    gamma: ArrayLike,
    n: int,
) -> Float[Array, "time ..."]:
    """For each row. Returns get shorter towards the end of an episode, and of the rows."""
    stops = (terminated | truncated).at[-1].set(True)
    targets = single = reward + gamma * jnp.where(terminated, 0.0, next_value)
    for _ in range(min(n, len(reward)) - 1):
        targets = jnp.where(stops, single, reward + gamma * jnp.roll(targets, -1, 0))
    return targets


def _summed_back(terms: Array, carried: Array) -> Array:
    def earlier(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * total
        return total, total

    return jax.lax.scan(earlier, jnp.zeros(terms.shape[1:]), (terms, carried), reverse=True)[1]


def returns_to_go(reward: Array, ended: Array, *, gamma: ArrayLike) -> Float[Array, "time ..."]:
    """The discounted sum from each step to the last one of its episode."""
    zero = jnp.zeros_like(reward)
    return gae(reward, zero, zero, ended, ended, gamma=gamma, lam=1)


def n_step_return(
    reward: Float[Array, "n ..."],
    terminated: Bool[Array, "n ..."],
    cut: Bool[Array, "n ..."],
    *,
    gamma: ArrayLike,
) -> tuple[Array, Array, Array]:
    """The discounted sum up to the first ending or cut, its discount, and its last step's index."""
    total, discount = jnp.zeros(reward.shape[1:]), jnp.ones(reward.shape[1:])
    last, going = jnp.zeros(reward.shape[1:], int), jnp.ones(reward.shape[1:], bool)
    for k in range(len(reward)):
        total = jnp.where(going, total + discount * reward[k], total)
        discount = jnp.where(going, jnp.where(terminated[k], 0.0, discount * gamma), discount)
        last = jnp.where(going, k, last)
        going &= ~(terminated[k] | cut[k])
    return total, discount, last


def returns_so_far(
    before: Float[Array, "..."],
    reward: Float[Array, "time ..."],
    ended: Bool[Array, "time ..."],
    *,
    gamma: ArrayLike,
) -> tuple[Array, Array]:
    """The running sum `gamma * sum + reward` in each episode: what is carried on, and each row."""

    def later(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = gamma * total + row[0]
        return jnp.where(row[1], 0.0, total), total

    return jax.lax.scan(later, before, (reward, ended))


def episode_times(
    before: Float[Array, "..."], first: Bool[Array, "time ..."]
) -> tuple[Array, Array]:
    """The steps since each episode began: what is carried on, and each row."""

    def later(time: Array, starts: Array) -> tuple[Array, Array]:
        time = jnp.where(starts, 0.0, time)
        return time + 1, time

    return jax.lax.scan(later, before, first)
