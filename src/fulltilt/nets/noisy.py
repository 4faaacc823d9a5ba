"""Layers with factorised noise on their weights (Fortunato et al., 2018, arXiv:1706.10295)."""

import itertools
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets.mlp import Layer, dense
from fulltilt.nets.products import head_product, slim_product

# A value for each of a layer's inputs, and one for each of its outputs.
Noise = tuple[Float[Array, "rows in"], Float[Array, "rows out"]]


class Noisy(eqx.Module):
    # Weights are (out, in). With few rows, XLA multiplies twice as fast that way.
    mean: Layer
    # None for a plain layer.
    spread: Layer | None

    @classmethod
    def of(cls, key: PRNGKeyArray, inputs: int, outputs: int, size: float) -> Self:
        mean, weight, bias = dense(key, inputs, outputs), size / inputs**0.5, size / outputs**0.5
        spread = Layer(jnp.full((outputs, inputs), weight), jnp.full(outputs, bias))
        return cls(Layer(mean.weight.T, mean.bias), spread if size else None)

    def __call__(self, x: Float[Array, "rows in"], noise: Noise | None = None) -> Array:
        """Each row has noise of its own, which is applied to the activations."""
        y = slim_product(x, self.mean.weight) + self.mean.bias[None]
        if noise is None or self.spread is None:
            return y
        return (
            y + (head_product(x * noise[0], self.spread.weight) + self.spread.bias[None]) * noise[1]
        )

    def fixed(self, noise: Noise) -> Self:
        """The plain layer that one row of noise makes. It halves every later product."""
        if self.spread is None:
            return self
        before, after = noise
        weight = self.mean.weight + self.spread.weight * (after.T * before)
        return type(self)(Layer(weight, self.mean.bias + self.spread.bias * after[0]), None)


def draw(key: PRNGKeyArray, rows: int, layers: Sequence[Noisy]) -> list[Noise]:
    ends = list(itertools.accumulate(n for layer in layers for n in layer.mean.weight.shape[::-1]))
    normal = jax.random.normal(key, (rows, ends[-1]))
    # The signed root. XLA keeps the result of a division, but would work a product out again, and
    # the normal draw with it, for each value that the noise multiplies.
    parts = jnp.split(normal / jnp.maximum(jnp.sqrt(jnp.abs(normal)), 1e-9), ends[:-1], axis=1)
    return list(zip(parts[::2], parts[1::2], strict=True))
