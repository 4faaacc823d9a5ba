"""A critic whose first layer sees only the observation, as in Lillicrap et al. (2016)."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.core.actions import ActionSpec
from fulltilt.maths.distributions import pick
from fulltilt.nets.activations import relu
from fulltilt.nets.mlp import MLP, Draw, Layer, dense, redrawn


class LateCritic(eqx.Module):
    """With one hidden layer, the action joins that. Discrete actions each have an output."""

    first: Layer | None
    rest: MLP
    actions: ActionSpec = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        size: int,
        hidden: Sequence[int],
        actions: ActionSpec,
        key: PRNGKeyArray,
        draw: Draw | None = None,
    ) -> Self:
        first, (first_key, key) = None, jax.random.split(key)
        if len(hidden) > 1:
            first = dense(first_key, size, hidden[0])
            first = first.redrawn(draw, first_key) if draw else first
            size, *hidden = hidden
        extra, outputs = (actions.size, 1) if actions.kind == "continuous" else (0, actions.choices)
        rest = MLP(size + extra, hidden, outputs, key=key)
        return cls(first, redrawn(rest, draw, key) if draw else rest, actions)

    def __call__(self, observation: Array, action: Array) -> Float[Array, " batch"]:
        if self.actions.kind == "continuous":
            return self.rest(self._features(observation), action)[:, 0]
        return pick(self.table(observation), self.actions.to_choice(action))

    def table(self, observation: Array) -> Float[Array, "batch choice"]:
        return self.rest(self._features(observation))

    def under(self, observation: Array, policy: Any, noise: Array | None = None) -> Array:
        """The mean over discrete actions. Else at the policy's mean, or the sample of `noise`."""
        if self.actions.kind != "continuous":
            return jnp.sum(jax.nn.softmax(policy.logits) * self.table(observation), axis=-1)
        offset = 0 if noise is None else jnp.exp(policy.log_std) * noise
        return self(observation, policy.mean + offset)

    def _features(self, observation: Array) -> Array:
        if self.first is None:
            return observation
        return relu(self.first(observation))
