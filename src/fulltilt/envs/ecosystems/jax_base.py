"""What the JAX environments of other libraries need to become a `JaxEnv`."""

import functools
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.envs.jax_env import JaxEnv

Wrapper = TypeVar("Wrapper")


class ForeignJaxEnv(JaxEnv):
    """A `JaxEnv` around another library's environment.

    Attributes:
        unwrapped: That environment. Messages and the run's folder name its class.
        num_envs: The number of copies, if the user gave it one.
    """

    unwrapped: object
    num_envs: int | None = None

    @abstractmethod
    def start(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree, Mapping[str, Array]]:
        """Returns (state, observation, info), in whichever dtypes the environment gives."""

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        # These libraries may start a field of the state as 0, and make it a float in a step.
        state, observation, info = self.start(key)
        state = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, self._later_state)
        return state, observation, info

    @functools.cached_property
    def _later_state(self) -> PyTree:
        def first_step(key: PRNGKeyArray) -> PyTree:
            action = jax.tree.map(jnp.asarray, self.action_space.sample())
            return self.step(self.start(key)[0], action, key)[0]

        return jax.eval_shape(first_step, jax.random.key(0))

    def space_of_first_observation(self) -> spaces.Space:
        """For a library that declares no bounds. Nothing is computed but the shapes."""
        return _space_of(jax.eval_shape(lambda key: self.start(key)[1], jax.random.key(0)))


def _space_of(observation: Any) -> spaces.Space:
    if isinstance(observation, Mapping):
        return spaces.Dict({key: _space_of(value) for key, value in observation.items()})
    if observation.dtype == bool:
        return spaces.MultiBinary(observation.shape)
    if observation.dtype == np.uint8:
        return spaces.Box(0, 255, observation.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, observation.shape, np.float32)


def raw_key(key: PRNGKeyArray) -> Array:
    """A key as `jax.random.PRNGKey` gives it.

    Brax reads the batch's shape from such a key, and one that a state holds can be checkpointed.
    """
    return jax.random.PRNGKey(jax.random.bits(key))


def copy_with(wrapper: Wrapper, **changes: object) -> Wrapper:
    """A shallow copy with other attributes, so that the user's own object stays as it is.

    `copy.copy` would recurse forever in a wrapper that forwards attributes to what it wraps.
    """
    copy = object.__new__(type(wrapper))
    vars(copy).update(vars(wrapper), **changes)
    return copy
