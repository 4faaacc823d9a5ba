"""Statistics that travel with a policy."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions
from fulltilt.nets.mlp import MLP, Layer


class Scaler(eqx.Module):
    """Scales by a dataset's fixed statistics. With none, it changes nothing."""

    # None for pixels, which need no scaling and are too many to pass over for nothing.
    mean: Array | None
    scale: Array | None
    reward_scale: Array

    @classmethod
    def of(
        cls, task: Task, history: int = 1, *, observations: bool = True, rewards: bool = True
    ) -> Self:
        size, known = task.observations.size, task.statistics
        mean, scale = np.zeros(size), np.ones(size)
        if known and observations:
            # A column that never varied says nothing, so its later values must not reach a network.
            mean, scale = known.mean, (known.std > 0) / np.where(known.std > 0, known.std, 1)
        # Rewards are never shifted, which would change the best policy if episodes can end.
        reward_size = known.reward_size if known and rewards else 1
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
        return batch._replace(
            observation=self(batch.observation),
            next_observation=self(batch.next_observation),
            reward=self.reward_scale * batch.reward,
            return_to_go=jax.tree.map(self.reward_scale.__mul__, batch.return_to_go),
        )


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


class PopArt(eqx.Module):
    """The moving mean and spread of value targets (van Hasselt et al., 2016, arXiv:1602.07714)."""

    mean: Array
    spread: Array

    @classmethod
    def of(cls) -> Self:
        return cls(jnp.zeros(()), jnp.ones(()))

    def restore(self, standardised: Array) -> Array:
        return self.mean + self.spread * standardised

    def follow(self, targets: Array, rate: float, critic: MLP) -> tuple[Self, MLP]:
        """The critic's head changes with the scale, so that its restored values do not."""
        shift = targets.mean() - self.mean
        variance = (1 - rate) * (self.spread**2 + rate * shift**2) + rate * targets.var()
        # Without a floor, the noise in the values of a task that is solved would grow to full size.
        new = type(self)(self.mean + rate * shift, jnp.clip(jnp.sqrt(variance), 1e-2, 1e6))
        weight = critic.head.weight * self.spread / new.spread
        bias = (self.restore(critic.head.bias) - new.mean) / new.spread
        return new, eqx.tree_at(lambda mlp: mlp.head, critic, Layer(weight, bias))
