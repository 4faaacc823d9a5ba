"""gymnax's environments, before and after its release 1.0."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.core.errors import InputError
from fulltilt.envs.ecosystems.jax_base import ForeignJaxEnv, copy_with, raw_key

_NO_LIMIT = 2**31 - 1


def recognises(given: object) -> bool:
    """Whether it is an environment, or the pair of one and its parameters that `make` returns."""
    env = given[0] if isinstance(given, tuple) and len(given) == 2 else given
    return all(hasattr(env, name) for name in ("step_env", "reset_env", "default_params"))


class GymnaxEnv(ForeignJaxEnv):
    """gymnax resets within `step`. Here a step gives the last observation of its episode."""

    def __init__(self, given: Any) -> None:
        env, params = given if isinstance(given, tuple) else (given, None)
        self._params = params = env.default_params if params is None else params
        self._reports_truncation = hasattr(env, "is_truncated")
        self._env = env if self._reports_truncation else _without_autoreset(env)
        self.unwrapped = _innermost(env)
        # Parameters that inherit the base class's limit, which is 1, have not set one.
        limit = int(getattr(params, "max_steps_in_episode", 1))
        self.max_episode_steps = limit if limit > 1 else None
        self.action_space = _gymnasium_space(env.action_space(params))
        self.observation_space = _gymnasium_space(env.observation_space(params))

    def start(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree, Mapping[str, Array]]:
        observation, state = self._env.reset(raw_key(key), self._params)
        return state, observation, {}

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        arguments = (raw_key(key), state, action)
        observation, state, reward, *flags, info = self._env.step(*arguments, self._params)
        if self._reports_truncation:
            terminated, truncated = flags
            observation = jax.tree.map(
                lambda final, latest: jnp.where(terminated | truncated, final, latest),
                info["final_observation"],
                observation,
            )
            return state, observation, reward, terminated, truncated, info
        terminated = done = jnp.asarray(flags[0], bool)
        if self.max_episode_steps:
            # `done` includes the time limit. The episode terminated if it would also have ended
            # without one. The compiler merges what the two steps share.
            unlimited = dataclasses.replace(self._params, max_steps_in_episode=_NO_LIMIT)
            terminated = done & jnp.asarray(self._env.step(*arguments, unlimited)[3], bool)
        return state, observation, reward, terminated, done & ~terminated, info


def _innermost(env: Any) -> object:
    return _innermost(env._env) if "_env" in vars(env) else env


def _without_autoreset(env: Any) -> Any:
    """The same wrappers, around an environment whose `step` is its `step_env`."""
    if "_env" in vars(env):
        return copy_with(env, _env=_without_autoreset(env._env))
    return copy_with(env, step=env.step_env)


def _gymnasium_space(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Space):
        return space
    if isinstance(inner := getattr(space, "spaces", None), Mapping):
        return spaces.Dict({key: _gymnasium_space(item) for key, item in inner.items()})
    if inner is not None:
        return spaces.Tuple(map(_gymnasium_space, inner))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "low"):
        raise InputError(
            f"gymnax's space {type(space).__name__} is not supported. Give a Box, Discrete, Dict "
            "or Tuple."
        )
    shape = tuple(np.ravel(space.shape).astype(int).tolist())
    dtype = np.uint8 if np.dtype(space.dtype) == np.uint8 else np.float32
    low, high = (np.broadcast_to(np.asarray(x, dtype), shape) for x in (space.low, space.high))
    return spaces.Box(low, high, dtype=dtype)
