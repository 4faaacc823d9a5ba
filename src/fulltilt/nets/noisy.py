"""Layers with factorised noise on their weights (Fortunato et al., 2018, arXiv:1706.10295)."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.kernels import library
from fulltilt.kernels.gradients import Differentiable, Tangents
from fulltilt.kernels.library import Kernel, Native
from fulltilt.kernels.operation import Operation, Shape
from fulltilt.nets import chain
from fulltilt.nets.chain import Link
from fulltilt.nets.mlp import Layer, dense
from fulltilt.nets.products import head_product, slim_product, suits_reducing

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
        if noise is None and chain.is_native([self.mean]):
            return chain.run(x, [self.mean], [Link(outputs_first=True)])
        y = slim_product(x, self.mean.weight) + self.mean.bias[None]
        if noise is None or self.spread is None:
            return y
        return (
            y + (head_product(x * noise[0], self.spread.weight) + self.spread.bias[None]) * noise[1]
        )

    def fixed(self, noise: Noise) -> Any:
        """The plain layer that one row of noise makes. It halves every later product."""
        if self.spread is None:
            return self
        arrays = (self.mean.weight, self.spread.weight, *noise)
        bias = self.mean.bias + self.spread.bias * noise[1][0]
        if native := library.for_arrays(arrays):
            return Drawn(arrays, bias, native)
        return Noisy(Layer(_drawn(*arrays), bias), None)


class Drawn(eqx.Module):
    """For the native kernels, which add the noise to the weights as they read them."""

    arrays: tuple[Array, ...]
    bias: Array
    kernels: Native = eqx.field(static=True)

    def __call__(self, x: Float[Array, "rows in"], noise: None = None) -> Array:
        product = _Product(self.kernels, suits_reducing(self.arrays[0], slim=True))
        return product(x, *self.arrays)[0] + self.bias[None]


def draw(key: PRNGKeyArray, rows: int, layers: Sequence[Noisy]) -> list[Noise]:
    ends = list(itertools.accumulate(n for layer in layers for n in layer.mean.weight.shape[::-1]))
    normal = jax.random.normal(key, (rows, ends[-1]))
    # The signed root. XLA keeps the result of a division, but would work a product out again, and
    # the normal draw with it, for each value that the noise multiplies.
    parts = jnp.split(normal / jnp.maximum(jnp.sqrt(jnp.abs(normal)), 1e-9), ends[:-1], axis=1)
    return list(zip(parts[::2], parts[1::2], strict=True))


def _drawn(mean: Array, spread: Array, before: Array, after: Array) -> Array:
    return mean + spread * (after.T * before)


@dataclass(frozen=True)
class _Product(Differentiable):
    """Of rows, with the weights that `_drawn` makes."""

    kernels: Native
    reduced: bool

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [(inputs[0][0], inputs[1][0])]

    def plain(self, *arrays: Array) -> list[Array]:
        return [head_product(arrays[0], _drawn(*arrays[1:]))]

    def native(self, *arrays: Array) -> list[Array]:
        return [self._call(Kernel.NOISY, arrays, [(len(arrays[1]), len(arrays[0]))])[0].T]

    def keeping(self, moving: Sequence[bool]) -> Operation | None:
        return None if any(moving[3:]) else self

    def tangent(self, known: Sequence[Array], tangents: Tangents) -> Array:
        x, mean, spread, before, after, _ = known
        of_x, of_mean, of_spread = tangents[:3]
        terms = [] if of_x is None else [head_product(of_x, _drawn(mean, spread, before, after))]
        terms += [] if of_mean is None else [head_product(x, of_mean)]
        terms += [] if of_spread is None else [head_product(x * before, of_spread) * after]
        return functools.reduce(jnp.add, terms)

    def gradients(
        self, known: Sequence[Array], moving: Sequence[bool], of_output: Array
    ) -> Tangents:
        shapes = [known[0].shape] * moving[0] + [known[1].shape] * 2 * any(moving[1:])
        found = self._call(Kernel.NOISY_GRADIENT, [*known[:-1], of_output], shapes)
        return found if moving[0] else [None, *found]

    def _call(self, kernel: Kernel, arrays: Sequence[Array], shapes: list[Shape]) -> list[Array]:
        work = 2 * len(arrays[0]) * arrays[1].size
        return self.kernels.call(kernel, work, [self.reduced], arrays, shapes)
