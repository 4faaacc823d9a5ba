"""Gaussian policies for bounded continuous actions."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.extend import MLP, Gaussian, NetworkBuilder


def state_dependent_gaussian(output: Array) -> Gaussian:
    """SAC's Gaussian before its tanh, from a network's means and log standard deviations."""
    mean, log_std = jnp.split(output, 2, axis=-1)
    return Gaussian(mean, jnp.clip(log_std, -20, 2))


def squashed_action(output: Array, key: PRNGKeyArray, explore: bool) -> Array:
    """SAC's action: the tanh of a sample while exploring, and otherwise of the mean."""
    gaussian = state_dependent_gaussian(output)
    return jnp.tanh(gaussian.sample(key) if explore else gaussian.mode())


class BoundedGaussian(eqx.Module):
    """A Gaussian whose mean is a tanh, and whose standard deviation is the same in every state."""

    mlp: MLP
    log_std: Array

    @classmethod
    def of(cls, networks: NetworkBuilder, key: PRNGKeyArray) -> Self:
        size = networks.task.actions.size
        return cls(networks.mlp(size, key), jnp.full(size, -1.0))

    def __call__(self, observation: Array) -> Gaussian:
        mean = jnp.tanh(self.mlp(observation))
        return Gaussian(mean, jnp.broadcast_to(jnp.clip(self.log_std, -5, 2), mean.shape))


def clipped_action(gaussian: Gaussian, key: PRNGKeyArray, explore: bool) -> Array:
    """A sample clipped to the bounds while exploring, and otherwise the mean."""
    return jnp.clip(gaussian.sample(key), -1, 1) if explore else gaussian.mean
