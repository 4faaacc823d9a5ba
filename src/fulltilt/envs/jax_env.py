"""Environments written in JAX, which the engine compiles together with learning."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.envs import contract
from fulltilt.envs.simulators import Outcome

_RESULTS = {
    "reset": ("state", "observation"),
    "step": ("state", "observation", "reward", "terminated"),
}


class JaxEnv(ABC):
    """One environment as two pure functions. The engine batches, resets and times it.

    The state is any pytree of arrays. Observations and actions are in the units of the spaces.
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any]:
        """The first state and observation."""

    @abstractmethod
    def step(
        self, state: Any, action: Array, key: PRNGKeyArray
    ) -> tuple[Any, Any, ArrayLike, ArrayLike]:
        """The next state, its observation, the reward, and whether the episode terminated."""


class Timed(NamedTuple):
    state: Any
    steps: Array


class Batched:
    """Many copies of a `JaxEnv`, with its time limit. Observations keep the dtypes that it gave."""

    def __init__(self, env: JaxEnv) -> None:
        self.env, self.spec = env, ObservationSpec.of(env.observation_space)

    def reset(self, keys: PRNGKeyArray) -> tuple[Timed, Parts]:
        state, observation = self._checked("reset", jax.vmap(self.env.reset)(keys))
        # A state made of Python numbers is weakly typed, which its successors would not be.
        state = jax.tree.map(lambda x: jax.lax.convert_element_type(x, x.dtype), state)
        return Timed(state, jnp.zeros(len(keys), jnp.int32)), self._parts(observation)

    def step(self, timed: Timed, action: Array, keys: PRNGKeyArray) -> tuple[Timed, Any]:
        result = jax.vmap(self.env.step)(timed.state, action, keys)
        state, observation, reward, terminated = self._checked("step", result)
        before, after = (jax.tree.map(jax.typeof, tree) for tree in (timed.state, state))
        if jax.tree.map(_layout, before) != jax.tree.map(_layout, after):
            raise InputError(
                f"{type(self.env).__name__}.step changes the state from {before} to {after}. "
                "Give it the shapes and dtypes that reset gives."
            )
        steps, limit = timed.steps + 1, self.env.max_episode_steps
        truncated = steps >= limit if limit else jnp.zeros(steps.shape, bool)
        reward = self._scalars("the reward", reward, len(steps)).astype(jnp.float32)
        terminated = self._scalars("`terminated`", terminated, len(steps)).astype(bool)
        return Timed(state, steps), (self._parts(observation), reward, terminated, truncated)

    def stored(self, observation: Parts) -> tuple[Parts, Array]:
        """The observation in the dtypes that it is stored in.

        The second result has axes (copy, part), and says where that cast changed a value.
        """
        cast, changed = [], []
        for part, value in zip(self.spec.parts, observation, strict=True):
            cast.append(value.astype(part.dtype))
            if part.kind == "real" or value.dtype == part.dtype:
                changed.append(jnp.zeros(len(value), bool))
            else:
                changed.append(part.flatten(cast[-1] != value).any(-1))
        return tuple(cast), jnp.stack(changed, axis=1)

    def _checked(self, method: str, result: Any) -> Any:
        names = _RESULTS[method]
        if not isinstance(result, tuple | list) or len(result) != len(names):
            raise InputError(
                f"{type(self.env).__name__}.{method} must return ({', '.join(names)}). A JaxEnv "
                "has no info, and its time limit is its max_episode_steps."
            )
        return result

    def _scalars(self, name: str, value: Any, count: int) -> Array:
        if not isinstance(value, jax.Array) or value.size != count:
            raise InputError(f"{type(self.env).__name__}.step must give one value as {name}.")
        return value.reshape(count)

    def _parts(self, observation: Any) -> Parts:
        name, remedy = type(self.env).__name__, "Correct its observation_space."
        try:
            parts = self.spec.split(observation)
        except (LookupError, TypeError) as error:
            raise InputError(f"{name} does not give a {self.spec}. {remedy}") from error
        for part, value in zip(self.spec.parts, parts, strict=True):
            if not isinstance(value, jax.Array):
                raise InputError(f"{name} must give its {part.name} as one array.")
            if value.shape[1:] != part.shape:
                raise InputError(
                    f"{name} gives an {part.name} of shape {value.shape[1:]}, but its space has "
                    f"shape {part.shape}. {remedy}"
                )
        return parts


def _layout(array: Any) -> str:
    return f"{array.dtype}{array.shape}"


def where_rows(mask: Array, new: Any, old: Any) -> Any:
    """For each environment, its rows of `new` where the mask is set, and of `old` elsewhere."""
    return jax.vmap(lambda m, n, o: jax.tree.map(lambda a, b: jax.lax.select(m, a, b), n, o))(
        mask, new, old
    )


class JaxSimulators:
    """A `JaxEnv` stepped from the host, for evaluation."""

    takes_seeds = True
    resetting: np.ndarray | None = None

    def __init__(self, env: JaxEnv, count: int) -> None:
        self.count, batched = count, Batched(env)
        self._spec = batched.spec
        split = jax.vmap(jax.random.split, out_axes=1)

        def reset(seeds: Array) -> Any:
            now, later = split(jax.vmap(jax.random.key)(seeds))
            timed, observation = batched.reset(now)
            return (timed, later), observation

        def step(carried: Any, action: Array) -> Any:
            now, later = split(carried[1])
            timed, outcome = batched.step(carried[0], action, now)
            return (timed, later), outcome

        self._reset, self._step, self._merge = jax.jit(reset), jax.jit(step), jax.jit(where_rows)
        self._carried: Any = None

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        fresh, observation = self._reset(np.array([seeds.get(i, 0) for i in range(self.count)]))
        mask = np.isin(np.arange(self.count), list(seeds))
        self._carried = fresh if mask.all() else self._merge(mask, fresh, self._carried)
        return self._received(jax.device_get(observation))

    def step(self, actions: np.ndarray) -> Outcome:
        self._carried, outcome = self._step(self._carried, actions)
        observation, reward, terminated, truncated = jax.device_get(outcome)
        any_ended = (terminated | truncated).any()
        return Outcome(self._received(observation), reward, terminated, truncated, any_ended)

    def _received(self, observation: Parts) -> Parts:
        stored = self._spec.empty(self.count)
        contract.receive(self._spec, self._spec.join(observation), stored, slice(None))
        return stored
