"""Statistics that travel with a policy."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions


class RunningMoments(eqx.Module):
    """The mean and variance of all rows seen so far, merged as in Chan et al. (1979).

    Example:
        >>> moments = RunningMoments.of(task.observations.size).add(observations)
        >>> features = moments.standardise(observations)
    """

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
        """Divides by the standard deviation, and clips at 10."""
        return jnp.clip(rows / jnp.sqrt(self.variance[None] + 1e-8), -10, 10)

    def standardise(self, rows: Float[Array, "rows feature"]) -> Array:
        return self.scale(rows - self.mean[None])


class Scaler(eqx.Module):
    """Standardises observations and scales rewards by a dataset's fixed statistics.

    In an environment there are none. It then changes nothing, unless it is `running`.

    Example:
        >>> scaler = Scaler.of(task)
        >>> batch, observation = scaler.batch(batch), scaler(step.observation)
    """

    # None for pixels, which need no scaling and are too many to pass over for nothing.
    mean: Array | None
    scale: Array | None
    reward_scale: Array
    # The running statistics that those follow, if they are not fixed.
    observation_moments: RunningMoments | None = None
    reward_moments: RunningMoments | None = None

    @classmethod
    def of(
        cls, task: Task, history: int = 1, *, observations: bool = True, rewards: bool = True
    ) -> Self:
        size, statistics = task.observations.size, task.statistics
        mean, scale = np.zeros(size), np.ones(size)
        if statistics and observations:
            # A column that never varied says nothing, so its later values must not reach a network.
            mean, scale = (
                statistics.mean,
                (statistics.std > 0) / np.where(statistics.std > 0, statistics.std, 1),
            )
        # Rewards are never shifted, which would change the best policy if episodes can end.
        reward_size = statistics.reward_size if statistics and rewards else 1
        reward_scale = jnp.float32(1 / (reward_size or 1))
        if all(part.is_image for part in task.observations.parts):
            return cls(None, None, reward_scale)
        tiled = [jnp.tile(jnp.float32(x), history) for x in (mean, scale)]
        return cls(tiled[0], tiled[1], reward_scale)

    def running(self, *, observations: bool, rewards: bool) -> Self:
        """A copy that scales observations, rewards or both by statistics that `add` updates."""
        size = len(self.mean) if observations and self.mean is not None else None
        return dataclasses.replace(
            self,
            observation_moments=RunningMoments.of(size) if size else None,
            reward_moments=RunningMoments.of(1) if rewards else None,
        )

    def add(self, batch: Transitions) -> Self:
        """A copy whose running statistics, if it has any, include this unscaled batch."""
        scaler = self
        if self.observation_moments is not None:
            # Some rows of each batch are enough, and all of them would slow a small update.
            stride = max(1, len(batch.observation) // 32)
            moments = self.observation_moments.add(batch.observation[::stride])
            scale = jax.lax.rsqrt(moments.variance + 1e-8)
            scaler = dataclasses.replace(
                scaler, mean=moments.mean, scale=scale, observation_moments=moments
            )
        if self.reward_moments is not None:
            moments = self.reward_moments.add(batch.reward[:, None])
            mean_square = (moments.variance + moments.mean**2)[0]
            scale = jnp.where(mean_square > 0, jax.lax.rsqrt(mean_square), 1)
            scaler = dataclasses.replace(scaler, reward_scale=scale, reward_moments=moments)
        return scaler

    def __call__(self, x: Float[Array, "*batch feature"]) -> Array:
        if self.mean is None or self.scale is None:
            return x
        row = (None,) * (x.ndim - 1)
        scaled = (x - self.mean[row]) * self.scale[row]
        # A feature that has been constant so far would otherwise be huge when it first varies.
        return scaled if self.observation_moments is None else jnp.clip(scaled, -10, 10)

    def batch(self, batch: Transitions) -> Transitions:
        """The batch with its observations and rewards scaled."""
        return batch._replace(
            observation=self(batch.observation),
            next_observation=self(batch.next_observation),
            reward=self.reward_scale * batch.reward,
            return_to_go=jax.tree.map(self.reward_scale.__mul__, batch.return_to_go),
        )
