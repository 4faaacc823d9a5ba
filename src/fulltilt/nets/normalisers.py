"""Statistics that travel with a policy."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from fulltilt.core.algorithm import Task


class Scaler(eqx.Module):
    """Standardises observations by a dataset's fixed statistics. With none, it changes nothing."""

    mean: Array
    scale: Array

    @classmethod
    def of(cls, task: Task) -> Self:
        if task.statistics is None:
            return cls(jnp.zeros(task.observations.size), jnp.ones(task.observations.size))
        mean, std = map(jnp.asarray, task.statistics)
        # A column that never varied says nothing, so its later values must not reach a network.
        return cls(mean, jnp.where(std > 0, 1 / (std + 1e-3), 0.0))

    def __call__(self, x: Float[Array, "batch feature"]) -> Array:
        return (x - self.mean[None]) * self.scale[None]


class RunningMoments(eqx.Module):
    """The mean and variance of all rows seen so far, merged as in Chan et al. (1979)."""

    mean: Array
    variance: Array
    count: Array

    @classmethod
    def of(cls, size: int) -> Self:
        return cls(jnp.zeros(size), jnp.ones(size), jnp.zeros(()))

    def add(self, rows: Float[Array, "rows feature"]) -> Self:
        count = self.count + len(rows)
        new, shift = len(rows) / count, rows.mean(0) - self.mean
        variance = (1 - new) * self.variance + new * rows.var(0) + new * (1 - new) * shift**2
        return type(self)(self.mean + new * shift, variance, count)

    def scale(self, rows: Float[Array, "rows feature"]) -> Array:
        return jnp.clip(rows / jnp.sqrt(self.variance[None] + 1e-8), -10, 10)

    def standardise(self, rows: Float[Array, "rows feature"]) -> Array:
        return self.scale(rows - self.mean[None])
