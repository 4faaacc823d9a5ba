"""Consecutive layers as one fused operation, which joins networks to the native kernels."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from fulltilt.kernels import library
from fulltilt.kernels.gradients import Differentiable, Tangents
from fulltilt.kernels.library import Kernel, Native
from fulltilt.kernels.operation import Operation, Shape
from fulltilt.nets import activations, matmul
from fulltilt.nets.encoders.patches import crop, patches

if TYPE_CHECKING:
    from fulltilt.nets.mlp import Layer

# With fewer, XLA's own code is as quick.
_FEWEST_ROWS = 8


class LayerSpec(NamedTuple):
    """How a layer is applied. A dense layer sees an image of one pixel."""

    activation: str = "none"
    # Whether the weight is (out, in).
    outputs_first: bool = False
    height: int = 1
    width: int = 1
    kernel: int = 1
    stride: int = 1

    @property
    def output_size(self) -> tuple[int, int]:
        """The height and the width of the output."""
        down, across = ((x - self.kernel) // self.stride + 1 for x in (self.height, self.width))
        return down, across

    @property
    def positions(self) -> int:
        return self.output_size[0] * self.output_size[1]

    def product(self, x: Array, weight: Array) -> Array:
        """The matrix product, with a row for each position in each image."""
        if self.height * self.width > 1:
            sides = ((n - 1) * self.stride + self.kernel for n in self.output_size)
            images = x.reshape(x.shape[0], self.height, self.width, -1)
            cut = patches(crop(images, 0, 0, *sides), self.kernel, self.stride)
            x = cut.reshape(-1, cut.shape[-1])
        return (matmul.head_matmul if self.outputs_first else matmul.matmul)(x, weight)


def is_native(layers: Sequence["Layer"]) -> bool:
    return library.for_arrays(_arrays(layers)) is not None


def run(x: Float[Array, "row in"], layers: Sequence["Layer"], specs: Sequence[LayerSpec]) -> Array:
    """Applies the layers in turn. Images are flat, with their channels last."""
    arrays = _arrays(layers)
    native = library.for_arrays(arrays)
    if native is None or x.dtype != jnp.float32 or not x.size:
        return _outputs(specs, x, arrays)[-1]
    bfloat16 = tuple(
        matmul.suits_bfloat16(layer.weight, slim=spec.positions > 1)
        for layer, spec in zip(layers, specs, strict=True)
    )
    return _FusedLayers(native, tuple(specs), bfloat16)(x, *arrays)[0]


def _arrays(layers: Sequence["Layer"]) -> list[Array]:
    return [array for layer in layers for array in (layer.weight, layer.bias)]


def _each_layer(
    specs: Sequence[LayerSpec], arrays: Sequence[Any]
) -> Iterator[tuple[LayerSpec, Any, Any]]:
    return zip(specs, arrays[::2], arrays[1::2], strict=False)


def _outputs(specs: Sequence[LayerSpec], x: Array, arrays: Sequence[Array]) -> list[Array]:
    found = [x]
    for spec, weight, bias in _each_layer(specs, arrays):
        sums = spec.product(found[-1], weight) + bias[None]
        sums = sums.reshape(x.shape[0], spec.positions * len(bias))
        found.append(activations.BY_NAME[spec.activation](sums))
    return found[1:]


@dataclass(frozen=True)
class _FusedLayers(Differentiable):
    kernels: Native
    specs: tuple[LayerSpec, ...]
    bfloat16: tuple[bool, ...]
    # Whether every layer's output is returned.
    saves_residuals: bool = False

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        layers = _each_layer(self.specs, inputs[1:])
        return self._returned(
            [(inputs[0][0], spec.positions * bias[0]) for spec, _, bias in layers]
        )

    def plain(self, *arrays: Array) -> list[Array]:
        with matmul.matmul_precision("float32"):
            return self._returned(_outputs(self.specs, arrays[0], arrays[1:]))

    def native(self, *arrays: Array) -> list[Array]:
        if len(arrays[0]) * self.specs[0].positions < _FEWEST_ROWS:
            return self.plain(*arrays)
        return self._call(Kernel.CHAIN, arrays, self.shapes(*(x.shape for x in arrays)))

    def batched(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
        """More rows for the same weights are one call. Other weights are a call each."""
        batch = {i: jnp.moveaxis(arrays[i], a, 0) for i, a in enumerate(axes) if a is not None}
        if batch.keys() == {0}:
            outputs = self(jax.lax.collapse(batch[0], 0, 2), *arrays[1:])
            return [y.reshape(*batch[0].shape[:2], -1) for y in outputs]
        return jax.lax.map(lambda one: self(*(one.get(i, x) for i, x in enumerate(arrays))), batch)

    def saving_residuals(self, has_tangent: Sequence[bool]) -> Operation | None:
        output_gives_gradient = all(spec.activation != "swish" for spec in self.specs)
        return (
            dataclasses.replace(self, saves_residuals=True)
            if output_gives_gradient and not self.saves_residuals
            else None
        )

    def tangent(self, residuals: Sequence[Array], tangents: Tangents) -> Array:
        x, tangent, outputs = residuals[0], tangents[0], residuals[-len(self.specs) :]
        layers = zip(
            self.specs, residuals[1::2], tangents[1::2], tangents[2::2], outputs, strict=False
        )
        with matmul.matmul_precision("float32"):
            for spec, weight, weight_tangent, bias_tangent, y in layers:
                terms = [] if tangent is None else [spec.product(tangent, weight)]
                terms += [] if weight_tangent is None else [spec.product(x, weight_tangent)]
                if bias_tangent is not None:
                    terms.append(
                        jnp.broadcast_to(bias_tangent, (len(y) * spec.positions, len(bias_tangent)))
                    )
                if terms:
                    sums = functools.reduce(jnp.add, terms).reshape(y.shape)
                    tangent = activations.output_tangent(spec.activation, y, sums)
                x = y
        assert tangent is not None
        return tangent

    def gradients(
        self, residuals: Sequence[Array], has_tangent: Sequence[bool], cotangent: Array
    ) -> Tangents:
        wanted = [has_tangent[0], *[any(has_tangent[1:])] * (len(has_tangent) - 1)]
        shapes = [x.shape for x, asked in zip(residuals, wanted, strict=False) if asked]
        found = iter(self._call(Kernel.CHAIN_GRADIENT, [*residuals, cotangent], shapes))
        return [next(found) if asked else None for asked in wanted]

    def _returned(self, each_layer: list[Any]) -> list[Any]:
        return each_layer if self.saves_residuals else each_layer[-1:]

    def _call(self, kernel: Kernel, arrays: Sequence[Array], shapes: PyTree) -> list[Array]:
        settings, work = [len(self.specs)], 0
        for spec, bfloat16, weight in zip(self.specs, self.bfloat16, arrays[1::2], strict=False):
            settings += [list(activations.BY_NAME).index(spec.activation), bfloat16, *spec[1:]]
            work += 2 * len(arrays[0]) * spec.positions * weight.size
        return self.kernels.call(kernel, work, settings, arrays, shapes)
