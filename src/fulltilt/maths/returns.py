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
    carried = jnp.where(terminated | truncated, 0.0, gamma * lam)

    def earlier(advantage: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = row[0] + row[1] * advantage
        return advantage, advantage

    start = jnp.zeros(reward.shape[1:])
    return jax.lax.scan(earlier, start, (surprise, carried), reverse=True)[1]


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
