"""Environments written in JAX, which the engine compiles together with learning."""

from abc import ABC, abstractmethod

import gymnasium as gym
from jaxtyping import Array, PRNGKeyArray, PyTree


class JaxEnv(ABC):
    """One copy of an environment, as two pure functions. fulltilt batches, resets and times it.

    The state is any pytree of arrays whose shapes and dtypes never change. Observations and actions
    are in the units of the spaces. An action mask may be `info["action_mask"]`, that key of a Dict
    observation, or the result of a method `action_masks(state)`.

    Attributes:
        observation_space: A Gymnasium space.
        action_space: A Gymnasium space.
        max_episode_steps: The time limit, at which an episode is truncated, or None.

    Example:
        A point that must be steered to the origin::

            class Point(ft.JaxEnv):
                observation_space = spaces.Box(-np.inf, np.inf, (2,))
                action_space = spaces.Box(-1, 1, (2,))
                max_episode_steps = 50

                def reset(self, key):
                    position = jax.random.normal(key, (2,))
                    return position, position

                def step(self, position, action, key):
                    position += 0.1 * action
                    return position, position, -jnp.linalg.norm(position), False
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        """Returns (state, observation), or (state, observation, info) with a dict of arrays."""

    @abstractmethod
    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        """Returns (state, observation, reward, terminated), and optionally `info` after those.

        One that truncates by itself returns (state, observation, reward, terminated, truncated,
        info).
        """


class BatchedJaxEnv(ABC):
    """A compiled simulator that steps a whole batch, and resets each copy by itself.

    fulltilt calls `reset` once, and then only `step`, with no `vmap`. The state is any pytree of
    arrays, and need not have a batch axis. Everything else has a row for each copy.

    Attributes:
        observation_space: The Gymnasium space of one copy.
        action_space: The Gymnasium space of one copy.
        max_episode_steps: The simulator's own time limit, if it has one. It applies that itself.
        num_envs: The number of copies, only if the simulator's size is fixed.

    Example:
        Counters that start again at 10::

            class Counters(ft.BatchedJaxEnv):
                observation_space = spaces.Box(0, 10, (1,))
                action_space = spaces.Discrete(2)

                def reset(self, key, num_envs):
                    count = jnp.zeros((num_envs, 1))
                    return count, count

                def step(self, count, action, key):
                    final = count + 1
                    done = final[:, 0] == 10
                    count = jnp.where(done[:, None], 0, final)
                    return count, count, action, done, done & False, {"final_obs": final}
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None
    num_envs: int | None = None

    @abstractmethod
    def reset(self, key: PRNGKeyArray, num_envs: int) -> tuple[PyTree, ...]:
        """Returns (state, observation), or (state, observation, info), for `num_envs` copies."""

    @abstractmethod
    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        """Returns (state, observation, reward, terminated, truncated, info).

        This is Gymnasium's same-step autoreset. Where an episode ended, the observation and `info`
        are the next episode's first. `info["final_obs"]` holds the observations from before any
        reset, and `info["final_info"]` holds the keys that the algorithm declares, likewise. Both
        are read only where an episode ended.
        """
