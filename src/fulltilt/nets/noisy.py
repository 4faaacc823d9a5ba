"""Layers with factorised noise on their weights (Fortunato et al., 2018, arXiv:1706.10295).

The noise is applied to the activations, so the noisy weights are never built.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets.mlp import Layer, dense
from fulltilt.nets.products import product


class Noisy(eqx.Module):
    mean: Layer
    # None for a plain layer.
    spread: Layer | None

    def __init__(self, key: PRNGKeyArray, inputs: int, outputs: int, noise: float) -> None:
        self.mean = dense(key, inputs, outputs)
        weight, bias = noise / math.sqrt(inputs), noise / math.sqrt(outputs)
        spread = Layer(jnp.full((inputs, outputs), weight), jnp.full(outputs, bias))
        self.spread = spread if noise else None

    def __call__(
        self, x: Float[Array, "rows in"], key: PRNGKeyArray | None, *, shared: bool = True
    ) -> Float[Array, "rows out"]:
        """With no key there is no noise. One draw is `shared` by the rows, or each has its own."""
        if key is None or self.spread is None:
            return product(x, self.mean.weight) + self.mean.bias[None]
        before, after = draw(key, 1 if shared else x.shape[0], *self.mean.weight.shape)
        noisy = (_shared_product if shared else _product)(
            x, self.mean.weight, self.spread.weight, before, after
        )
        return noisy + self.mean.bias[None] + self.spread.bias[None] * after


def draw(key: PRNGKeyArray, rows: int, inputs: int, outputs: int) -> list[Array]:
    normal = jax.random.normal(key, (rows, inputs + outputs))
    return jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [inputs], axis=1)


def _product(x: Array, mean: Array, spread: Array, before: Array, after: Array) -> Array:
    return product(x, mean) + product(x * before, spread) * after


def _backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[Any, ...]:
    """With one draw, the spread's gradient is the mean's times the noise, and needs no product."""
    x, mean, spread, before, after = saved
    (of_x,) = jax.vjp(lambda x: _product(x, mean, spread, before, after), x)[1](cotangent)
    (of_mean,) = jax.vjp(lambda mean: product(x, mean), mean)[1](cotangent)
    return of_x, of_mean, of_mean * before.T * after, None, None


_shared_product = jax.custom_vjp(_product)
_shared_product.defvjp(lambda *operands: (_product(*operands), operands), _backward)
