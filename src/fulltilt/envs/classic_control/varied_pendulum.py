"""The varied pendulum, on its training set."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from fulltilt.envs.classic_control.base import Port
from fulltilt.envs.varied import pendulum, rewards


class VariedPendulum(Port):
    start_low, start_high = pendulum.START_LOW, pendulum.START_HIGH

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        key, sizes_key = jax.random.split(key)
        start, observation = super().reset(key)
        sizes = jax.random.choice(sizes_key, jnp.array(pendulum.SIZES), (2,))
        return jnp.concatenate([start, sizes]), observation

    def advance(self, state: Array, action: Array) -> tuple[Array, ArrayLike, ArrayLike]:
        reward = rewards.pendulum(self.observe(state), jnp.clip(action, -1, 1), None)
        return pendulum.advance(state, action), reward, False

    def observe(self, state: Array) -> Array:
        return pendulum.observe(state)
