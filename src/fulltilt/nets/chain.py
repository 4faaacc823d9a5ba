"""Layers that feed one another: the seam between networks and the native kernels."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fulltilt.kernels import library
from fulltilt.kernels.gradients import Differentiable, Tangents
from fulltilt.kernels.library import Kernel, Native
from fulltilt.kernels.operation import Operation, Shape
from fulltilt.nets import activations, products
from fulltilt.nets.encoders.patches import crop, patches

# With fewer, XLA's own code is as quick.
_FEWEST_ROWS = 8


class Link(NamedTuple):
    """How a layer is applied. A dense layer sees an image of one pixel."""

    activation: str = "none"
    # Whether the weight is (out, in).
    outputs_first: bool = False
    height: int = 1
    width: int = 1
    kernel: int = 1
    stride: int = 1

    @property
    def result(self) -> tuple[int, int]:
        """The height and the width."""
        down, across = ((x - self.kernel) // self.stride + 1 for x in (self.height, self.width))
        return down, across

    @property
    def places(self) -> int:
        return self.result[0] * self.result[1]

    def product(self, x: Array, weight: Array) -> Array:
        """It has a row for each place in each image."""
        if self.height * self.width > 1:
            sides = ((n - 1) * self.stride + self.kernel for n in self.result)
            images = x.reshape(x.shape[0], self.height, self.width, -1)
            cut = patches(crop(images, 0, 0, *sides), self.kernel, self.stride)
            x = cut.reshape(-1, cut.shape[-1])
        return (products.head_product if self.outputs_first else products.product)(x, weight)


def is_native(layers: Sequence[Any]) -> bool:
    return library.for_arrays(_arrays(layers)) is not None


def run(x: Float[Array, "row in"], layers: Sequence[Any], links: Sequence[Link]) -> Array:
    """Each layer has a `weight` and a `bias`. Images are flat, with their channels last."""
    arrays = _arrays(layers)
    native = library.for_arrays(arrays)
    if native is None or x.dtype != jnp.float32 or not x.size:
        return _outputs(links, x, arrays)[-1]
    reduced = tuple(
        products.suits_reducing(layer.weight, slim=link.places > 1)
        for layer, link in zip(layers, links, strict=True)
    )
    return _Chain(native, tuple(links), reduced)(x, *arrays)[0]


def _arrays(layers: Sequence[Any]) -> list[Array]:
    return [array for layer in layers for array in (layer.weight, layer.bias)]


def _each_layer(links: Sequence[Link], arrays: Sequence[Any]) -> Iterator[tuple[Link, Any, Any]]:
    return zip(links, arrays[::2], arrays[1::2], strict=False)


def _outputs(links: Sequence[Link], x: Array, arrays: Sequence[Array]) -> list[Array]:
    found = [x]
    for link, weight, bias in _each_layer(links, arrays):
        sums = link.product(found[-1], weight) + bias[None]
        sums = sums.reshape(x.shape[0], link.places * len(bias))
        found.append(activations.BY_NAME[link.activation](sums))
    return found[1:]


@dataclass(frozen=True)
class _Chain(Differentiable):
    kernels: Native
    links: tuple[Link, ...]
    reduced: tuple[bool, ...]
    # Whether every layer's output is returned.
    keeps: bool = False

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        layers = _each_layer(self.links, inputs[1:])
        return self._returned([(inputs[0][0], link.places * bias[0]) for link, _, bias in layers])

    def plain(self, *arrays: Array) -> list[Array]:
        with products.precision("float32"):
            return self._returned(_outputs(self.links, arrays[0], arrays[1:]))

    def native(self, *arrays: Array) -> list[Array]:
        if len(arrays[0]) * self.links[0].places < _FEWEST_ROWS:
            return self.plain(*arrays)
        return self._call(Kernel.CHAIN, arrays, self.shapes(*(x.shape for x in arrays)))

    def batched(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
        """More rows for the same weights are one call. Other weights are a call each."""
        batch = {i: jnp.moveaxis(arrays[i], a, 0) for i, a in enumerate(axes) if a is not None}
        if batch.keys() == {0}:
            outputs = self(jax.lax.collapse(batch[0], 0, 2), *arrays[1:])
            return [y.reshape(*batch[0].shape[:2], -1) for y in outputs]
        return jax.lax.map(lambda one: self(*(one.get(i, x) for i, x in enumerate(arrays))), batch)

    def keeping(self, moving: Sequence[bool]) -> Operation | None:
        known_slopes = all(link.activation != "swish" for link in self.links)
        return dataclasses.replace(self, keeps=True) if known_slopes and not self.keeps else None

    def tangent(self, known: Sequence[Array], tangents: Tangents) -> Array:
        x, tangent, outputs = known[0], tangents[0], known[-len(self.links) :]
        layers = zip(self.links, known[1::2], tangents[1::2], tangents[2::2], outputs, strict=False)
        with products.precision("float32"):
            for link, weight, of_weight, of_bias, y in layers:
                terms = [] if tangent is None else [link.product(tangent, weight)]
                terms += [] if of_weight is None else [link.product(x, of_weight)]
                if of_bias is not None:
                    terms.append(jnp.broadcast_to(of_bias, (len(y) * link.places, len(of_bias))))
                if terms:
                    sums = functools.reduce(jnp.add, terms).reshape(y.shape)
                    tangent = activations.through(link.activation, y, sums)
                x = y
        assert tangent is not None
        return tangent

    def gradients(
        self, known: Sequence[Array], moving: Sequence[bool], of_output: Array
    ) -> Tangents:
        wanted = [moving[0], *[any(moving[1:])] * (len(moving) - 1)]
        shapes = [x.shape for x, asked in zip(known, wanted, strict=False) if asked]
        found = iter(self._call(Kernel.CHAIN_GRADIENT, [*known, of_output], shapes))
        return [next(found) if asked else None for asked in wanted]

    def _returned(self, each_layer: list[Any]) -> list[Any]:
        return each_layer if self.keeps else each_layer[-1:]

    def _call(self, kernel: Kernel, arrays: Sequence[Array], shapes: Any) -> list[Array]:
        settings, work = [len(self.links)], 0
        for link, reduced, weight in zip(self.links, self.reduced, arrays[1::2], strict=False):
            settings += [list(activations.BY_NAME).index(link.activation), reduced, *link[1:]]
            work += 2 * len(arrays[0]) * link.places * weight.size
        return self.kernels.call(kernel, work, settings, arrays, shapes)
