"""State-value baselines that are fitted to each batch's returns, as in Duan et al. (2016)."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.on_policy import trust_region
from fulltilt.extend import MLP, Gaussian

Observations = Float[Array, "rows feature"]
# The steps since each row's episode began.
Times = Float[Array, " rows"]

_RIDGE = 1e-5


class LinearBaseline(eqx.Module):
    """Linear in the observation, its squares, and three powers of the time."""

    weights: Array

    @classmethod
    def of(cls, size: int, key: PRNGKeyArray) -> Self:
        return cls(jnp.zeros(2 * size + 4))

    def __call__(self, observation: Observations, time: Times) -> Array:
        return self._features(observation, time) @ self.weights

    def fitted(self, observation: Observations, time: Times, returns: Array) -> Self:
        """Ridge regression by QR, since the normal equations square the condition number."""
        size = len(self.weights)
        rows = jnp.column_stack([self._features(observation, time), returns])
        ridge = math.sqrt(_RIDGE) * jnp.eye(size, size + 1)
        upper = jnp.linalg.qr(jnp.concatenate([rows, ridge]), mode="r")[:size]
        weights = jax.scipy.linalg.solve_triangular(upper[:, :size], upper[:, size])
        return type(self)(jnp.where(jnp.isfinite(weights).all(), weights, self.weights))

    @staticmethod
    def _features(observation: Observations, time: Times) -> Array:
        clipped, age = jnp.clip(observation, -10, 10), time / 100
        return jnp.column_stack([clipped, clipped**2, age, age**2, age**3, jnp.ones_like(age)])


class NeuralBaseline(eqx.Module):
    """A Gaussian over standardised returns, whose likelihood takes one trust-region step a fit."""

    mlp: MLP
    log_std: Array
    # The mean and standard deviation of the last batch's observations, times and returns.
    mean: Array
    spread: Array

    @classmethod
    def of(cls, size: int, key: PRNGKeyArray) -> Self:
        mlp = MLP(size + 1, (32, 32), 1, key=key, activation="tanh")
        mlp = mlp.reinitialised(jax.nn.initializers.glorot_uniform(), key)
        return cls(mlp, jnp.zeros(()), jnp.zeros(size + 2), jnp.ones(size + 2).at[-1].set(0))

    def __call__(self, observation: Observations, time: Times) -> Array:
        centred = jnp.column_stack([observation, time]) - self.mean[None, :-1]
        return self.mean[-1] + self.spread[-1] * self.mlp(centred / self.spread[None, :-1])[:, 0]

    def fitted(self, observation: Observations, time: Times, returns: Array) -> Self:
        rows = jnp.column_stack([observation, time, returns])
        mean, std = rows.mean(0), rows.std(0)
        # A column that did not vary in this batch may in the next.
        std = jnp.where(std > 1e-6 * (1 + abs(mean)), std, 1)
        rows = (rows - mean[None]) / std[None]
        inputs, target = rows[:, :-1], rows[:, -1:]

        def gaussian(weights: tuple[MLP, Array]) -> Gaussian:
            return Gaussian(weights[0](inputs), jnp.broadcast_to(weights[1], target.shape))

        (mlp, log_std), _ = trust_region.maximise(
            (self.mlp, self.log_std),
            lambda weights: gaussian(weights).log_prob(target).mean(),
            gaussian,
            trust_region.Region(),
        )
        return type(self)(mlp, log_std, mean, std)
