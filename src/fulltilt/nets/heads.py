"""Policies and value functions built on an MLP."""

import itertools
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.core.actions import ActionSpec
from fulltilt.maths import losses
from fulltilt.maths.distributions import Categorical, Gaussian, Independent
from fulltilt.nets.encoders.builder import Builder
from fulltilt.nets.mlp import MLP


class Critics(eqx.Module):
    """Independent estimates of Q: of a given continuous action, or of every discrete choice."""

    # Separate networks run faster on a CPU than stacked ones, whose narrow heads XLA handles badly.
    members: tuple[MLP, ...]

    @classmethod
    def of(cls, build: Builder, count: int, key: PRNGKeyArray, *, layer_norm: bool = False) -> Self:
        actions = build.task.actions
        outputs, extra = (1, actions.size) if actions.kind == "continuous" else (actions.choices, 0)
        keys = jax.random.split(key, count)
        return cls(tuple(build.mlp(outputs, k, extra=extra, layer_norm=layer_norm) for k in keys))

    def __call__(self, observation: Array, action: Array) -> Float[Array, "member *batch"]:
        return jnp.stack([member(observation, action)[..., 0] for member in self.members])

    def first(self, observation: Array, action: Array) -> Float[Array, " batch"]:
        return self.members[0](observation, action)[..., 0]

    def table(self, observation: Array) -> Float[Array, "member batch choice"]:
        return jnp.stack([member(observation) for member in self.members])


class ActionValues(eqx.Module):
    """Q(observation) for every discrete action, optionally duelling (Wang et al., 2016)."""

    mlp: MLP
    duelling: bool = eqx.field(static=True)

    def __init__(self, build: Builder, *, duelling: bool, key: PRNGKeyArray) -> None:
        self.mlp = build.mlp(build.task.actions.counts[0] + duelling, key)
        self.duelling = duelling

    def __call__(self, observation: Array) -> Float[Array, "batch action"]:
        output = self.mlp(observation)
        if not self.duelling:
            return output
        return losses.duelling(*jnp.split(output, [1], axis=-1))


def wide_gaussian(actor: MLP, observation: Array) -> Gaussian:
    """From a network that gives both the mean and the log spread, before any squashing."""
    mean, log_std = jnp.split(actor(observation), 2, axis=-1)
    return Gaussian(mean, jnp.clip(log_std, -20, 2))


class BoundedGaussian(eqx.Module):
    """A mean within the bounds, and a spread that is the same in every state."""

    mlp: MLP
    log_std: Array

    @classmethod
    def of(cls, build: Builder, key: PRNGKeyArray) -> Self:
        size = build.task.actions.size
        return cls(build.mlp(size, key), jnp.full(size, -1.0))

    def __call__(self, observation: Array) -> Gaussian:
        mean = jnp.tanh(self.mlp(observation))
        return Gaussian(mean, jnp.broadcast_to(jnp.clip(self.log_std, -5, 2), mean.shape))

    def act(self, observation: Array, key: PRNGKeyArray, explore: bool) -> Array:
        gaussian = self(observation)
        return jnp.clip(gaussian.sample(key), -1, 1) if explore else gaussian.mean


class StochasticPolicy(eqx.Module):
    """A distribution for any kind of action. A Gaussian's spread is the same in every state."""

    mlp: MLP
    log_std: Array | None
    actions: ActionSpec = eqx.field(static=True)

    def __init__(self, mlp: MLP, actions: ActionSpec, log_std: float) -> None:
        self.mlp, self.actions = mlp, actions
        continuous = actions.kind == "continuous"
        self.log_std = jnp.full(actions.size, log_std, jnp.float32) if continuous else None

    def __call__(self, observation: Array) -> Gaussian | Categorical | Independent:
        output = self.mlp(observation)
        if self.log_std is not None:
            return Gaussian(output, jnp.broadcast_to(self.log_std, output.shape))
        if self.actions.kind == "discrete":
            return Categorical(output)
        edges = list(itertools.accumulate(self.actions.counts))[:-1]
        return Independent(tuple(map(Categorical, jnp.split(output, edges, axis=-1))))
