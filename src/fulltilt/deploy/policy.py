"""A trained policy that takes and returns NumPy arrays in the environment's own units."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core import frame_stack
from fulltilt.core.algorithm import Algorithm, Task, step_spec
from fulltilt.core.errors import InputError
from fulltilt.core.experience import BufferContents, Predictions, TimeStep
from fulltilt.core.spaces import Parts
from fulltilt.deploy import inputs
from fulltilt.system import forks, trees
from fulltilt.system.files import Arrays

# In a policy's file, the names of the critic's arrays begin with this.
CRITIC = "q_values"
# A larger batch is served in pieces of this size.
_LARGEST_BATCH = 4096


class _Weights(NamedTuple):
    policy: list[Array]
    critic: list[Array]


class Policy:
    """A trained policy. It acts in float32, and on the CPU unless acting is expensive.

    A `window` of observations has leading axes (batch, history).

    It can be copied and pickled. The copy holds only the settings and the NumPy arrays, and starts
    JAX at its first use.
    """

    def __init__(self, algo: Algorithm, task: Task, arrays: Arrays) -> None:
        self.__setstate__((algo, task, arrays))
        # Arrays that do not fit the networks are refused now, and not at the first action.
        _ = self.weights

    def __getstate__(self) -> tuple[Algorithm, Task, Arrays]:
        return self.algo, self.task, self.arrays

    def __setstate__(self, state: tuple[Algorithm, Task, Arrays]) -> None:
        self.algo, self.task, self.arrays = state
        self.spec = step_spec(self.algo, self.task)
        self.history = self.spec.history
        self._programs: dict[str, Callable] = {}

    def with_arrays(self, arrays: Arrays) -> Self:
        """Other weights, without compiling again."""
        other = copy.copy(self)
        other.arrays, other._programs, other._shapes = arrays, self._programs, self._shapes
        _ = other.weights
        return other

    @property
    def weights(self) -> list[Array]:
        forks.require_unforked()
        return self._weights.policy

    @functools.cached_property
    def has_memory(self) -> bool:
        forks.require_unforked()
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
        weights = self.weights
        return self._for_any_batch(self._values, self._weights.critic or weights, window, action)

    def predictions(self, stored: BufferContents) -> Predictions:
        return jax.device_get(self.compiled(self._predictions)(self.weights, stored))

    def actions(self, window: Parts) -> np.ndarray:
        """In the algorithm's units."""
        return self._for_any_batch(self.decide, self.weights, window)

    def chances(self, window: Parts) -> np.ndarray:
        """Of each combination of discrete values."""
        if self.task.actions.kind == "continuous":
            raise InputError("Only discrete actions have probabilities, and these are continuous.")
        logits = self._for_any_batch(self._logits, self.weights, window).astype(np.float64)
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
        features, count = self.spec.decode_stack(window), window[0].shape[0]
        like = self.task.actions.empty(1)
        last_action = jnp.zeros((count, *like.shape[1:]), like.dtype)
        step = self._step(features, last_action, jnp.zeros(count), jnp.ones(count, bool))
        memory = self.algo.init_memory(self.task, count)
        return self.algo.act(self.tree(0, weights), memory, step, jax.random.key(0), False)[0]

    def compiled(self, method: Callable, **options: Any) -> Callable:
        """One of this policy's pure methods under `jax.jit`."""
        if method.__name__ not in self._programs:
            self._programs[method.__name__] = jax.jit(method, **options)
        return self._programs[method.__name__]

    def _for_any_batch(self, method: Callable, weights: list[Array], *batch: Any) -> np.ndarray:
        """JAX compiles for each size of batch, so rows are added up to the next power of two."""
        program, count = self.compiled(method), len(batch[0][0])
        if count == padded_size(count) <= _LARGEST_BATCH:
            return np.asarray(program(weights, *batch)).copy()
        results = []
        for start in range(0, count, _LARGEST_BATCH):
            size = min(_LARGEST_BATCH, count - start)
            piece = padded(batch, start, size)
            results.append(np.asarray(program(weights, *piece))[:size])
        return np.concatenate(results)

    def act(
        self, weights: list[Array], memory: Any, seen: tuple, draw: Array, explore: bool
    ) -> Any:
        """The pure function behind `Actor`: the next actions, and the next memory."""
        step = self._step(self.spec.decode(seen[0]), *seen[1:])
        key: PRNGKeyArray = jax.random.wrap_key_data(draw, impl="threefry2x32")
        return frame_stack.act(self.algo, self.tree(0, weights), memory, step, key, explore)[:2]

    def act_separately(
        self, weights: list[Array], memory: Any, seen: tuple, draw: Array, only: Array
    ) -> Any:
        """`act` for each row of `only` as a batch of its own. The other rows cost nothing.

        Rounding and a planner's random numbers depend on the size of a batch. Without this, an
        episode's return would depend on how many others were played beside it.
        """

        def one(row: Any) -> Any:
            wanted, (memory, seen) = row[0], jax.tree.map(lambda x: x[None], row[1:])
            unchanged = (seen[1], memory)

            def acted() -> Any:
                result = self.act(weights, memory, seen, draw, False)
                return jax.tree.map(lambda x, like: x.astype(like.dtype), result, unchanged)

            return jax.tree.map(lambda x: x[0], jax.lax.cond(wanted, acted, lambda: unchanged))

        return jax.lax.map(one, (only, memory, seen))

    def _logits(self, weights: list[Array], window: Parts) -> Array:
        features = self.spec.decode_stack(window)
        return self.algo.logits(self.tree(0, weights), features)

    def _values(self, weights: list[Array], window: Parts, action: Array) -> Array:
        features = self.spec.decode_stack(window)
        has_critic = bool(jax.tree.leaves(self._shapes[1]))
        return self.algo.q_values(self.tree(int(has_critic), weights), features, action)

    def _predictions(self, weights: list[Array], stored: BufferContents) -> Predictions:
        return self.algo.predictions(self.tree(0, weights), stored)

    def _step(self, features: Array, last_action: Array, reward: Array, first: Array) -> TimeStep:
        count = first.shape[0]
        elapsed = jnp.full(count, self.task.steps, jnp.float32)
        return TimeStep(features, last_action, reward, first, jnp.arange(count), elapsed)

    def _window(self, observation: Any) -> tuple[Parts, bool]:
        self.require_no_memory("Act with run.actor(), which carries it.")
        return inputs.observations(self.task.observations, observation, self.history)

    def tree(self, which: int, weights: list[Array]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._shapes[which]), weights)

    @functools.cached_property
    def _shapes(self) -> tuple[Any, Any]:
        """Of the policy's arrays, and of the critic's."""

        def fresh() -> tuple[Any, Any]:
            state = self.algo.init(jax.random.key(0), self.task)
            return self.algo.policy(state), self.algo.critic(state)

        return jax.eval_shape(fresh)

    @functools.cached_property
    def _weights(self) -> _Weights:
        device = jax.devices(None if self.algo.plan().expensive_acting else "cpu")[0]
        return _Weights._make(
            jax.device_put(jax.tree.leaves(trees.from_arrays(shapes, self.arrays, prefix)), device)
            for shapes, prefix in zip(self._shapes, ("", CRITIC), strict=True)
        )


def padded_size(count: int) -> int:
    return count and 1 << (count - 1).bit_length()


def padded(batch: Any, start: int, count: int) -> Any:
    """`count` rows from `start`, with the last one repeated up to the next power of two."""
    rows = start + np.minimum(np.arange(padded_size(count)), count - 1)
    return jax.tree.map(lambda x: x[rows], batch)
