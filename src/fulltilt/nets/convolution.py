"""The image encoder of Mnih et al. (2015), with each convolution as one matrix product.

XLA's own convolution is several times slower on a CPU once it is inside a compiled loop.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets.mlp import Layer, dense, relu
from fulltilt.nets.products import head_product

# Channels, kernel and stride. Each kernel is a whole number of strides.
_LAYERS = {
    "canonical": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "data-efficient": ((32, 5, 5), (64, 5, 5)),
}
_SMALL_LAYERS, _SMALLEST_FOR_FULL = ((16, 4, 2), (32, 3, 1)), 36


def patches(
    images: Float[Array, "batch height width channel"], kernel: int, stride: int
) -> Float[Array, "batch rows columns kernel*kernel*channel"]:
    """Cuts the image into tiles of one stride, and joins each patch's. There is no padding."""
    batch, height, width, channels = images.shape
    tiles = images.reshape(batch, height // stride, stride, width // stride, stride * channels)
    tiles = tiles.swapaxes(2, 3).reshape(batch, height // stride, width // stride, -1)
    across = kernel // stride
    rows, columns = (size - across + 1 for size in tiles.shape[1:3])
    corners = [(i, j) for i in range(across) for j in range(across)]
    return jnp.concatenate([_crop(tiles, i, j, rows, columns) for i, j in corners], axis=-1)


def _crop(images: Array, top: int, left: int, height: int, width: int) -> Array:
    rows = jax.lax.slice_in_dim(images, top, top + height, axis=1)
    return jax.lax.slice_in_dim(rows, left, left + width, axis=2)


def kernel_layer(key: PRNGKeyArray, kernel: int, inputs: int, outputs: int) -> Layer:
    """Weights are (out, in), so that their gradients transpose the narrow side."""
    layer = dense(key, kernel**2 * inputs, outputs)
    return Layer(layer.weight.T, layer.bias)


def convolve(layer: Layer, images: Array, kernel: int, stride: int) -> Array:
    x = patches(images, kernel, stride)
    return _applied(layer, x).reshape(*x.shape[:-1], len(layer.bias))


def _applied(layer: Layer, patches: Array) -> Float[Array, "patch out"]:
    return head_product(patches.reshape(-1, layer.weight.shape[1]), layer.weight) + layer.bias[None]


def _nested(images: Array, kernels: list[int]) -> Array:
    """Pixels in the order in which each patch, of every layer, is one run of values."""
    outer_first, depth = kernels[::-1], len(kernels) + 1
    rows, columns = ((size // math.prod(kernels), *outer_first) for size in images.shape[1:3])
    tiles = images.reshape(images.shape[0], *rows, *columns, images.shape[3])
    paired = (axis for level in range(1, depth + 1) for axis in (level, level + depth))
    return tiles.transpose(0, *paired, 2 * depth + 1)


class Convolutions(eqx.Module):
    layers: tuple[Layer, ...]
    steps: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def __init__(
        self, height: int, width: int, channels: int, torso: str, key: PRNGKeyArray
    ) -> None:
        plan = _LAYERS[torso] if min(height, width) >= _SMALLEST_FOR_FULL else _SMALL_LAYERS
        inputs = [channels, *(outputs for outputs, _, _ in plan)]
        self.layers = tuple(
            kernel_layer(jax.random.fold_in(key, i), kernel, inputs[i], outputs)
            for i, (outputs, kernel, _) in enumerate(plan)
        )
        self.steps = tuple((kernel, stride) for _, kernel, stride in plan)

    def __call__(self, x: Float[Array, "batch height width channel"]) -> Float[Array, "batch out"]:
        x = _crop(x, 0, 0, *map(self._reach, x.shape[1:3]))
        count = x.shape[0]
        if all(kernel == stride for kernel, stride in self.steps):
            # No patches overlap, so one move of the pixels serves every layer.
            x = _nested(x, [kernel for kernel, _ in self.steps])
            for layer in self.layers:
                x = relu(_applied(layer, x))
        else:
            for layer, step in zip(self.layers, self.steps, strict=True):
                x = relu(convolve(layer, x, *step))
        return x.reshape(count, -1)

    def _reach(self, size: int) -> int:
        """How much of a side the last layer's outputs depend on."""
        for kernel, stride in self.steps:
            size = (size - kernel) // stride + 1
        for kernel, stride in reversed(self.steps):
            size = (size - 1) * stride + kernel
        return size
