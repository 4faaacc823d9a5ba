"""A trained policy that takes and returns NumPy arrays in the environment's own units."""

import copy
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core import history
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import Predictions, Stored, TimeStep
from fulltilt.core.spaces import Parts
from fulltilt.runs import inputs, trees
from fulltilt.runs.files import Arrays

# In a policy's file, the names of the critic's arrays begin with this.
CRITIC = "q_values"


class Policy:
    """Acts in float32, and on the CPU unless it plans. A `window` has axes (batch, step)."""

    def __init__(self, algo: Algorithm, task: Task, arrays: Arrays) -> None:
        self.algo, self.task, self.history = algo, task, algo.plan().history
        self._shapes = jax.eval_shape(self._fresh)
        self._structures = [jax.tree.structure(shapes) for shapes in self._shapes]
        self._set(arrays)
        self.compiled_act = jax.jit(self._act, static_argnames="explore")
        pure = (self.decide, self._logits, self._values, self._predictions)
        self._compiled = {f.__name__: jax.jit(f) for f in pure}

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
        window, single = self._window(observation)
        action = self.task.actions.labelled(self.actions(window))
        return action[0] if single else action

    def probabilities(self, observation: Any) -> np.ndarray:
        window, single = self._window(observation)
        chances = self.chances(window).reshape(-1, *self.task.actions.counts)
        return chances[0] if single else chances

    def q_values(self, observation: Any, action: Any) -> np.ndarray:
        (window, single), spec = self._window(observation), self.task.actions
        taken = (
            self.actions(window) if action is None else inputs.actions(spec, action, len(window[0]))
        )
        q = self.values(window, taken)
        if spec.kind != "continuous":
            picked = q[np.arange(len(q)), spec.to_choice(taken)]
            q = q.reshape(-1, *spec.counts) if action is None else picked
        return q[0] if single else q

    def values(self, window: Parts, action: np.ndarray) -> np.ndarray:
        """Of a continuous action, or of every discrete choice."""
        return np.asarray(self._compiled["_values"](self._critic or self.weights, window, action))

    def predictions(self, stored: Stored) -> Predictions:
        return jax.device_get(self._compiled["_predictions"](self.weights, stored))

    def actions(self, window: Parts) -> np.ndarray:
        """In the algorithm's units."""
        return np.asarray(self._compiled["decide"](self.weights, window))

    def chances(self, window: Parts) -> np.ndarray:
        """Of each combination of discrete values."""
        if self.task.actions.kind == "continuous":
            raise InputError("Only discrete actions have probabilities, and these are continuous.")
        logits = np.asarray(self._compiled["_logits"](self.weights, window), np.float64)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def acting_chances(self, window: Parts, *, sample: bool, epsilon: float) -> np.ndarray:
        """Of a discrete action that is drawn or is the best, or else at random by `epsilon`."""
        spec = self.task.actions
        best = None if sample else spec.to_choice(self.actions(window))
        chances = self.chances(window) if best is None else best[:, None] == np.arange(spec.choices)
        return (1 - epsilon) * chances + epsilon / spec.choices

    def require_no_memory(self, remedy: str) -> None:
        if self.has_memory:
            raise InputError(f"This {type(self.algo).__name__} policy has memory. {remedy}")

    def decide(self, weights: list[Array], window: Parts) -> Array:
        """The pure function behind `actions`."""
        features, count = self.task.observations.encode_history(window), window[0].shape[0]
        like = self.task.actions.empty(1)
        last_action = jnp.zeros((count, *like.shape[1:]), like.dtype)
        step = self._step(features, last_action, jnp.zeros(count), jnp.ones(count, bool))
        memory = self.algo.init_memory(self.task, count)
        return self.algo.act(self.tree(0, weights), memory, step, jax.random.key(0), False)[0]

    def _act(
        self, weights: list[Array], memory: Any, seen: tuple, draw: Array, explore: bool
    ) -> Any:
        step = self._step(self.task.observations.encode(seen[0]), *seen[1:])
        key: PRNGKeyArray = jax.random.wrap_key_data(draw, impl="threefry2x32")
        return history.act(self.algo, self.tree(0, weights), memory, step, key, explore)[:2]

    def _logits(self, weights: list[Array], window: Parts) -> Array:
        features = self.task.observations.encode_history(window)
        return self.algo.logits(self.tree(0, weights), features)

    def _values(self, weights: list[Array], window: Parts, action: Array) -> Array:
        features = self.task.observations.encode_history(window)
        return self.algo.q_values(self.tree(1 if self._critic else 0, weights), features, action)

    def _predictions(self, weights: list[Array], stored: Stored) -> Predictions:
        return self.algo.predictions(self.tree(0, weights), stored)

    def _step(self, features: Array, last_action: Array, reward: Array, first: Array) -> TimeStep:
        count = first.shape[0]
        elapsed = jnp.full(count, self.task.steps, jnp.float32)
        return TimeStep(features, last_action, reward, first, jnp.arange(count), elapsed)

    def _window(self, observation: Any) -> tuple[Parts, bool]:
        self.require_no_memory("Act with run.actor(), which carries it.")
        return inputs.observations(self.task.observations, observation, self.history)

    def _fresh(self) -> tuple[Any, Any]:
        state = self.algo.init(jax.random.key(0), self.task)
        return self.algo.policy(state), self.algo.critic(state)

    def tree(self, which: int, weights: list[Array]) -> Any:
        return jax.tree.unflatten(self._structures[which], weights)

    def _set(self, arrays: Arrays) -> None:
        self.arrays, device = arrays, jax.devices(None if self.task.planning else "cpu")[0]
        self.weights, self._critic = (
            jax.device_put(jax.tree.leaves(trees.from_arrays(shapes, arrays, prefix)), device)
            for shapes, prefix in zip(self._shapes, ("", CRITIC), strict=True)
        )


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
        window, single = inputs.observations(self._task.observations, observation)
        action = self._task.actions.labelled(self._next(tuple(x[:, 0] for x in window), reward))
        return action[0] if single else action

    def _next(self, observation: Parts, reward: Any, seed: int | None = None) -> np.ndarray:
        """For a batch that is split and checked, in the algorithm's units. A seed explores."""
        count, first = len(observation[0]), self._tick == 0
        if first:
            self._memory = history.init_memory(self._policy.algo, self._task, count)
            self._action = self._task.actions.empty(count)
        elif count != len(self._action):
            raise InputError("The size of the batch changed within an episode. Call reset() first.")
        last_reward = np.full(count, 0 if first else reward, np.float32)
        seen = (observation, self._action, last_reward, np.full(count, first))
        draw = np.array([seed or 0, self._tick], np.uint32)
        action, self._memory = self._policy.compiled_act(
            self._policy.weights, self._memory, seen, draw, explore=seed is not None
        )
        self._action, self._tick = np.asarray(action), self._tick + 1
        return self._action
