"""Distributions over actions. The last axis belongs to one action."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from fulltilt.core.actions import allowed_index
from fulltilt.maths.elementwise import tanh_and_log_jacobian

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# It is finite, since an entropy multiplies it by a probability of 0, and several may be added up.
_FORBIDDEN = -1e30


class Gaussian(NamedTuple):
    """A normal distribution with a diagonal covariance.

    Example:
        >>> action = Gaussian(mean, log_std).sample(key)
    """

    mean: Float[Array, "batch action"]
    log_std: Float[Array, "batch action"]

    def mode(self) -> Array:
        return self.mean

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def log_prob(self, action: Array) -> Array:
        return _normal_log_prob((action - self.mean) * jnp.exp(-self.log_std), self.log_std)

    def squashed_sample(self, noise: Array) -> tuple[Array, Array]:
        """tanh of the sample that standard normal `noise` gives, and its log probability."""
        action, log_jacobian = tanh_and_log_jacobian(self.mean + jnp.exp(self.log_std) * noise)
        return action, _normal_log_prob(noise, self.log_std) - log_jacobian.sum(-1)

    def entropy(self) -> Array:
        return jnp.sum(self.log_std + 0.5 + _LOG_ROOT_TWO_PI, axis=-1)

    def kl(self, other: "Gaussian") -> Array:
        gap, log_ratio = (
            (self.mean - other.mean) / jnp.exp(other.log_std),
            self.log_std - other.log_std,
        )
        return jnp.sum(0.5 * (gap**2 + jnp.expm1(2 * log_ratio)) - log_ratio, axis=-1)


class Categorical(NamedTuple):
    """A distribution over one discrete choice.

    Example:
        >>> log_prob = Categorical(logits).log_prob(batch.action)
    """

    logits: Float[Array, "batch choice"]

    def mode(self) -> Array:
        return jnp.argmax(self.logits, axis=-1)

    def sample(self, key: PRNGKeyArray) -> Array:
        return jax.random.categorical(key, self.logits)

    def log_prob(self, action: Array) -> Array:
        return pick(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> Array:
        log_p = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_p) * log_p, axis=-1)

    def kl(self, other: "Categorical") -> Array:
        log_p, log_q = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        return jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)


class MultiCategorical(NamedTuple):
    """One categorical choice for each value of an action."""

    choices: tuple[Categorical, ...]

    @classmethod
    def of(cls, logits: Array, counts: tuple[int, ...]) -> "MultiCategorical":
        """From the logits of all the values, end to end, and each one's number of choices."""
        edges = list(itertools.accumulate(counts))[:-1]
        return cls(tuple(map(Categorical, jnp.split(logits, edges, axis=-1))))

    def mode(self) -> Array:
        return jnp.stack([choice.mode() for choice in self.choices], axis=-1)

    def sample(self, key: PRNGKeyArray) -> Array:
        keys = jax.random.split(key, len(self.choices))
        return jnp.stack([c.sample(k) for c, k in zip(self.choices, keys, strict=True)], axis=-1)

    def log_prob(self, action: Array) -> Array:
        return jnp.stack([c.log_prob(action[..., i]) for i, c in enumerate(self.choices)]).sum(0)

    def entropy(self) -> Array:
        return jnp.stack([choice.entropy() for choice in self.choices]).sum(0)

    def kl(self, other: "MultiCategorical") -> Array:
        return jnp.stack([p.kl(q) for p, q in zip(self.choices, other.choices, strict=True)]).sum(0)

    @property
    def logits(self) -> Array:
        """The logits of every combination, with the last choice varying fastest."""
        joint = self.choices[0].logits
        for choice in self.choices[1:]:
            joint = (joint[:, :, None] + choice.logits[:, None]).reshape(len(joint), -1)
        return joint


class Hybrid(NamedTuple):
    """Independent discrete and continuous values. An action holds the indices first, as floats."""

    discrete: MultiCategorical
    continuous: Gaussian

    def mode(self) -> Array:
        return self._joined(self.discrete.mode(), self.continuous.mode())

    def sample(self, key: PRNGKeyArray) -> Array:
        discrete_key, continuous_key = jax.random.split(key)
        return self._joined(
            self.discrete.sample(discrete_key), self.continuous.sample(continuous_key)
        )

    def log_prob(self, action: Array) -> Array:
        indices, values = jnp.split(action, [len(self.discrete.choices)], axis=-1)
        return self.discrete.log_prob(indices.astype(int)) + self.continuous.log_prob(values)

    def entropy(self) -> Array:
        return self.discrete.entropy() + self.continuous.entropy()

    def kl(self, other: "Hybrid") -> Array:
        return self.discrete.kl(other.discrete) + self.continuous.kl(other.continuous)

    @staticmethod
    def _joined(indices: Array, values: Array) -> Array:
        return jnp.concatenate([indices.astype(values.dtype), values], axis=-1)


Distribution = Gaussian | Categorical | MultiCategorical | Hybrid


def masked(values: Float[Array, "*batch choice"], mask: Array | None) -> Array:
    """Logits or Q-values, in which no forbidden choice can be the largest or have a probability.

    Args:
        values: One for each choice.
        mask: Set for the choices that are allowed. None allows them all.

    Example:
        >>> best = masked(q(batch.next_observation), batch.next_action_mask).argmax(-1)
    """
    return values if mask is None else jnp.where(mask, values, _FORBIDDEN)


def epsilon_greedy(
    q: Float[Array, "batch choice"],
    epsilon: ArrayLike,
    key: PRNGKeyArray,
    mask: Array | None = None,
) -> Array:
    """The best choice in each row or, with probability `epsilon`, a uniformly random one.

    Args:
        q: The value of each choice.
        epsilon: One probability, or one for each row.
        key: For the draws.
        mask: If given, both the best choice and the random one are among those that it allows.

    Example:
        >>> action = epsilon_greedy(q(step.observation), 0.1, key, step.action_mask)
    """
    coin, choice = jax.random.uniform(key, (2, len(q)))
    random = (choice * q.shape[-1]).astype(int) if mask is None else allowed_index(choice, mask)
    return jnp.where(coin < epsilon, random, jnp.argmax(masked(q, mask), axis=-1))


def pick(values: Float[Array, "*batch choice"], index: Array) -> Float[Array, "*batch"]:
    """`values[..., index]` for each row, like PyTorch's `gather` on the last axis.

    Args:
        values: Such as the Q-value of each action.
        index: The choice in each row.

    Example:
        >>> q_taken = pick(q(batch.observation), batch.action)
    """
    # A mask has a cheaper gradient than a gather, whose gradient is a scatter.
    return jnp.sum(jnp.where(jax.nn.one_hot(index, values.shape[-1], dtype=bool), values, 0), -1)


def _normal_log_prob(noise: Array, log_std: Array) -> Array:
    return -jnp.sum(0.5 * noise**2 + log_std + _LOG_ROOT_TWO_PI, axis=-1)
