"""A critic whose first layer sees only the observation, as in Lillicrap et al. (2016)."""

from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fulltilt.extend import MLP, ActionSpec, Layer, pick, relu


class DDPGCritic(eqx.Module):
    """Q(s, a). A continuous action joins the second layer. Discrete ones each have an output."""

    # None if there is only one hidden layer, which the action then joins.
    first: Layer | None
    rest: MLP
    actions: ActionSpec = eqx.field(static=True)
    encoder: Callable[[Array], Array] | None = None

    @classmethod
    def of(
        cls,
        size: int,
        hidden: Sequence[int],
        actions: ActionSpec,
        key: PRNGKeyArray,
        initialiser: Callable | None = None,
        encoder: Callable[[Array], Array] | None = None,
    ) -> Self:
        """`size` is that of an observation's features, after any encoder."""
        first, (first_key, key) = None, jax.random.split(key)
        if len(hidden) > 1:
            first = Layer.of(first_key, size, hidden[0])
            first = first.reinitialised(initialiser, first_key) if initialiser else first
            size, *hidden = hidden
        extra, outputs = (actions.size, 1) if actions.kind == "continuous" else (0, actions.choices)
        rest = MLP(size + extra, hidden, outputs, key=key)
        rest = rest.reinitialised(initialiser, key) if initialiser else rest
        return cls(first, rest, actions, encoder)

    def __call__(self, observation: Array, action: Array) -> Float[Array, " batch"]:
        if self.actions.kind == "continuous":
            return self.rest(self._features(observation), action)[:, 0]
        return pick(self.table(observation), self.actions.to_choice(action))

    def table(self, observation: Array) -> Float[Array, "batch choice"]:
        """Q of every discrete choice."""
        return self.rest(self._features(observation))

    def expected_q(self, observation: Array, policy: PyTree, noise: Array | None = None) -> Array:
        """Q under a policy: exact for discrete actions, and else at its mean or at one sample."""
        if self.actions.kind != "continuous":
            return jnp.sum(jax.nn.softmax(policy.logits) * self.table(observation), axis=-1)
        offset = 0 if noise is None else jnp.exp(policy.log_std) * noise
        return self(observation, policy.mean + offset)

    def _features(self, observation: Array) -> Array:
        features = observation if self.encoder is None else self.encoder(observation)
        return features if self.first is None else relu(self.first(features))
