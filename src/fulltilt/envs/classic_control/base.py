"""The base of the JAX ports."""

from abc import abstractmethod
from typing import ClassVar

import gymnasium as gym
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from fulltilt.envs.jax_env import JaxEnv


class Port(JaxEnv):
    """Deterministic dynamics on a state vector that is laid out as Gymnasium's `state` is."""

    # The first state is uniform between these.
    start_low: ClassVar[tuple[float, ...]]
    start_high: ClassVar[tuple[float, ...]]

    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, max_episode_steps: int | None
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.max_episode_steps = max_episode_steps

    @abstractmethod
    def advance(self, state: Array, action: Array) -> tuple[Array, ArrayLike, ArrayLike]:
        """The next state, the reward, and whether the episode terminated."""

    def observe(self, state: Array) -> Array:
        return state

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        low, high = jnp.array(self.start_low), jnp.array(self.start_high)
        state = jax.random.uniform(key, low.shape, minval=low, maxval=high)
        return state, self.observe(state)

    def step(
        self, state: Array, action: Array, key: PRNGKeyArray
    ) -> tuple[Array, Array, ArrayLike, ArrayLike]:
        state, reward, terminated = self.advance(state, action)
        return state, self.observe(state), reward, terminated


def wrap(angle: Array) -> Array:
    """The same angle, between -pi and pi."""
    return (angle + jnp.pi) % (2 * jnp.pi) - jnp.pi
