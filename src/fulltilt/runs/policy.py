"""A trained policy that takes and returns NumPy arrays in the environment's own units."""

import copy
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import TimeStep
from fulltilt.core.spaces import Parts
from fulltilt.runs import trees
from fulltilt.runs.files import Arrays


class Policy:
    """Acts without exploring, on the CPU and in float32."""

    def __init__(self, algo: Algorithm, task: Task, arrays: Arrays) -> None:
        self.algo, self.task = algo, task
        shapes = jax.eval_shape(lambda: algo.policy(algo.init(jax.random.key(0), task)))
        self._shapes, structure = shapes, jax.tree.structure(shapes)
        self._set(arrays)

        def act(weights: list[Array], memory: Any, seen: tuple, tick: Array) -> Any:
            observation, last_action, last_reward, first = seen
            step = TimeStep(
                task.observations.encode(observation),
                last_action,
                last_reward,
                first,
                env_index=jnp.arange(len(first)),
                elapsed=jnp.full(len(first), task.steps, jnp.float32),
            )
            key = jax.random.fold_in(jax.random.key(0), tick)
            return algo.act(jax.tree.unflatten(structure, weights), memory, step, key, False)[:2]

        self.compiled_act = jax.jit(act)

    def with_arrays(self, arrays: Arrays) -> Self:
        """Other weights, without compiling again."""
        other = copy.copy(self)
        other._set(arrays)
        return other

    @functools.cached_property
    def has_memory(self) -> bool:
        return bool(jax.tree.leaves(self.algo.init_memory(self.task, 1)))

    def __call__(self, observation: Any) -> Any:
        """The action for one observation, or the actions for a batch."""
        if self.has_memory:
            raise InputError("This policy has memory. Act with run.actor(), which carries it.")
        return Actor(self).step(observation)

    def _set(self, arrays: Arrays) -> None:
        self.arrays = arrays
        leaves = jax.tree.leaves(trees.from_arrays(self._shapes, arrays))
        self.weights = jax.device_put(leaves, jax.devices("cpu")[0])


class Actor:
    """A policy that follows one episode, or a batch of them, and carries its memory."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._task = policy, policy.task
        self.reset()

    def reset(self) -> None:
        """Call this before each episode."""
        self._tick = 0

    def step(self, observation: Any, reward: Any = 0.0) -> Any:
        """The next action, given the reward that the last one earned."""
        parts, single = self._checked(observation)
        action = self.step_parts(parts, reward)
        return action[0] if single else action

    def step_parts(self, observation: Parts, reward: Any) -> np.ndarray:
        """`step` for a batch that is already split and checked."""
        count, first = len(observation[0]), self._tick == 0
        if first:
            self._memory = self._policy.algo.init_memory(self._task, count)
            self._action = self._task.actions.empty(count)
        elif count != len(self._action):
            raise InputError("The size of the batch changed within an episode. Call reset() first.")
        last_reward = np.full(count, 0 if first else reward, np.float32)
        seen = (observation, self._action, last_reward, np.full(count, first))
        action, self._memory = self._policy.compiled_act(
            self._policy.weights, self._memory, seen, np.int32(self._tick)
        )
        self._action, self._tick = np.asarray(action), self._tick + 1
        return self._task.actions.to_env(self._action)

    def _checked(self, observation: Any) -> tuple[Parts, bool]:
        spec = self._task.observations
        expected = f"The policy takes a {spec}, or a batch of them"
        try:
            given = [np.asarray(value, np.float32) for value in spec.split(observation)]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{expected}, and cannot read this one ({error!r}).") from error
        single = given[0].shape == spec.parts[0].shape
        batch = () if single else given[0].shape[:1]
        for part, array in zip(spec.parts, given, strict=True):
            if array.shape != (*batch, *part.shape):
                raise InputError(f"{expected}, but the {part.name} has shape {array.shape}.")
            if not part.valid(array).all():
                raise InputError(
                    f"{expected}, but the {part.name} is NaN, infinite or out of range."
                )
        parts = zip(spec.parts, given, strict=True)
        return tuple(a.astype(p.dtype).reshape(-1, *p.shape) for p, a in parts), single
