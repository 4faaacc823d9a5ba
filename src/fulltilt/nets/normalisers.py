"""Statistics that travel with a policy."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions


class Scaler(eqx.Module):
    """Standardises observations and scales rewards by a dataset's fixed statistics.

    In an environment there are none, and it changes nothing.

    Example:
        >>> scaler = Scaler.of(task)
        >>> batch, observation = scaler.batch(batch), scaler(step.observation)
    """

    # None for pixels, which need no scaling and are too many to pass over for nothing.
    mean: Array | None
    scale: Array | None
    reward_scale: Array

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

    def __call__(self, x: Float[Array, "*batch feature"]) -> Array:
        if self.mean is None or self.scale is None:
            return x
        row = (None,) * (x.ndim - 1)
        return (x - self.mean[row]) * self.scale[row]

    def batch(self, batch: Transitions) -> Transitions:
        """The batch with its observations and rewards scaled."""
        return batch._replace(
            observation=self(batch.observation),
            next_observation=self(batch.next_observation),
            reward=self.reward_scale * batch.reward,
            return_to_go=jax.tree.map(self.reward_scale.__mul__, batch.return_to_go),
        )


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
