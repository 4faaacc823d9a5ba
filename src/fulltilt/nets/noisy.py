"""Layers with factorised noise on their weights (Fortunato et al., 2018, arXiv:1706.10295).

The noise is applied to the activations, so the noisy weights are never built.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets.mlp import Layer, dense
from fulltilt.nets.products import head_product


class Noisy(eqx.Module):
    # Weights are (out, in). With few rows, XLA multiplies twice as fast that way.
    mean: Layer
    # None for a plain layer.
    spread: Layer | None

    def __init__(self, key: PRNGKeyArray, inputs: int, outputs: int, noise: float) -> None:
        mean = dense(key, inputs, outputs)
        self.mean = Layer(mean.weight.T, mean.bias)
        weight, bias = noise / math.sqrt(inputs), noise / math.sqrt(outputs)
        spread = Layer(jnp.full((outputs, inputs), weight), jnp.full(outputs, bias))
        self.spread = spread if noise else None

    def __call__(self, x: Float[Array, "rows in"], noise: Array | None) -> Float[Array, "rows out"]:
        """The noise has one row that all share, or a row for each."""
        if noise is None or self.spread is None:
            return head_product(x, self.mean.weight) + self.mean.bias[None]
        before, after = jnp.split(noise, [x.shape[1]], axis=1)
        multiply = _shared_product if len(noise) == 1 else _product
        noisy = multiply(x, self.mean.weight, self.spread.weight, before, after)
        return noisy + self.mean.bias[None] + self.spread.bias[None] * after


def draw(key: PRNGKeyArray, rows: int, layers: Sequence[Noisy]) -> list[Array]:
    """The noise of each layer: a value for each of its inputs, and then of its outputs."""
    ends = list(itertools.accumulate(sum(layer.mean.weight.shape) for layer in layers))
    normal = jax.random.normal(key, (rows, ends[-1]))
    # The signed root. XLA keeps the result of a division, but would work a product out again, and
    # the normal draw with it, for each value that the noise multiplies.
    noise = normal / jnp.maximum(jnp.sqrt(jnp.abs(normal)), 1e-9)
    return jnp.split(noise, ends[:-1], axis=1)


def _product(x: Array, mean: Array, spread: Array, before: Array, after: Array) -> Array:
    return head_product(x, mean) + head_product(x * before, spread) * after


def _backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[Any, ...]:
    """With one draw, the spread's gradient is the mean's times the noise, and needs no product."""
    x, mean, spread, before, after = saved
    (of_x,) = jax.vjp(lambda x: _product(x, mean, spread, before, after), x)[1](cotangent)
    (of_mean,) = jax.vjp(lambda mean: head_product(x, mean), mean)[1](cotangent)
    return of_x, of_mean, of_mean * before * after.T, None, None


_shared_product = jax.custom_vjp(_product)
_shared_product.defvjp(lambda *operands: (_product(*operands), operands), _backward)
