"""The image encoder of Mnih et al. (2015).

On a CPU, the gradients of XLA's own convolution are ten times slower inside a compiled loop than
matrix products on patches. Where no gradient is taken, it is twice as fast as cutting patches.
On a GPU, both directions are XLA's own, which it gives to cuDNN.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets import fused, matmul
from fulltilt.nets.activations import relu
from fulltilt.nets.encoders.patches import crop, patches
from fulltilt.nets.fused import LayerSpec
from fulltilt.nets.mlp import Layer
from fulltilt.system.target import compiling_for_gpu

# Channels, kernel and stride. Each kernel is a whole number of strides.
_LAYERS = {
    "canonical": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    # For 42x42 screens. Its receptive fields are those of the first two canonical layers at 84x84.
    "small": ((16, 4, 2), (32, 4, 2)),
    "data-efficient": ((32, 5, 5), (64, 5, 5)),
}
_FEWEST_BFLOAT16_CHANNELS = 32
_MOST_AT_ONCE, _PIECE = 128, 4
_TINY_IMAGE_LAYERS, _SMALLEST_FOR_FULL = ((16, 4, 2), (32, 3, 1)), 36


def kernel_layer(key: PRNGKeyArray, kernel: int, inputs: int, outputs: int) -> Layer:
    """Weights are (out, in), so that their gradients transpose the narrow side."""
    layer = Layer.of(key, kernel**2 * inputs, outputs)
    return Layer(layer.weight.T, layer.bias)


def convolve(layer: Layer, images: Array, kernel: int, stride: int) -> Array:
    if compiling_for_gpu():
        dtype = jnp.bfloat16 if matmul.uses_bfloat16() else images.dtype
        sums = _by_xla(layer.weight.astype(dtype), images.astype(dtype), kernel, stride)
        return sums.astype(images.dtype) + layer.bias[None, None, None]
    if fused.is_native([layer]):
        spec = LayerSpec("none", True, images.shape[1], images.shape[2], kernel, stride)
        sums = fused.run(images.reshape(len(images), -1), [layer], [spec])
        return sums.reshape(len(images), *spec.output_size, -1)
    # With lines as short as a first layer's, XLA rounds patches far slower than it multiplies them.
    if matmul.uses_bfloat16() and images.shape[-1] >= _FEWEST_BFLOAT16_CHANNELS:
        sums = _by_patches(layer.weight, images, kernel, stride, matmul.slim_matmul)
    else:
        sums = (_by_patches if kernel == stride else _whole)(layer.weight, images, kernel, stride)
    return sums + layer.bias[None, None, None]


def _by_patches(
    weight: Array,
    images: Array,
    kernel: int,
    stride: int,
    multiply: Callable = matmul.head_matmul,
) -> Array:
    x = patches(images, kernel, stride)
    return multiply(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], len(weight))


def _by_xla(weight: Array, images: Array, kernel: int, stride: int) -> Array:
    tiles = weight.T.reshape(kernel // stride, kernel // stride, stride, stride, -1)
    square = tiles.swapaxes(1, 2).reshape(kernel, kernel, -1, len(weight))
    return jax.lax.conv_general_dilated(
        images, square, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


_whole = jax.custom_vjp(_by_xla, nondiff_argnums=(2, 3))
_whole.defvjp(
    lambda weight, images, *step: jax.vjp(lambda w, x: _by_patches(w, x, *step), weight, images),
    lambda kernel, stride, pull, cotangent: pull(cotangent),
)


def in_pieces(features: Callable[[Array], Array], images: Array) -> Array:
    """The same values. On a CPU, a large batch goes a few images at a time.

    Their patches then stay in the cache. The gradient cuts them again, and does not keep them.
    """
    count = images.shape[0]
    # In an export the count is a symbol.
    if compiling_for_gpu() or not isinstance(count, int) or count <= _MOST_AT_ONCE:
        return features(images)
    padded = jnp.pad(images, ((0, -count % _PIECE), (0, 0), (0, 0), (0, 0)))
    piece = jax.checkpoint(
        lambda x: features(x), prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable
    )
    rows = jax.lax.map(piece, padded.reshape(-1, _PIECE, *images.shape[1:]))
    return rows.reshape(len(padded), -1)[:count]


class Convolutions(eqx.Module):
    layers: tuple[Layer, ...]
    steps: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def __init__(
        self, height: int, width: int, channels: int, variant: str, key: PRNGKeyArray
    ) -> None:
        plan = _LAYERS[variant] if min(height, width) >= _SMALLEST_FOR_FULL else _TINY_IMAGE_LAYERS
        inputs = [channels, *(outputs for outputs, _, _ in plan)]
        self.layers = tuple(
            kernel_layer(jax.random.fold_in(key, i), kernel, inputs[i], outputs)
            for i, (outputs, kernel, _) in enumerate(plan)
        )
        self.steps = tuple((kernel, stride) for _, kernel, stride in plan)

    def __call__(self, x: Float[Array, "batch height width channel"]) -> Float[Array, "batch out"]:
        if not fused.is_native(self.layers):
            return in_pieces(self._features, x)
        specs, (height, width) = [], x.shape[1:3]
        for kernel, stride in self.steps:
            specs.append(LayerSpec("relu", True, height, width, kernel, stride))
            height, width = specs[-1].output_size
        return fused.run(x.reshape(len(x), -1), self.layers, specs)

    def _features(self, x: Array) -> Array:
        x = crop(x, 0, 0, *map(self._reach, x.shape[1:3]))
        for layer, step in zip(self.layers, self.steps, strict=True):
            x = relu(convolve(layer, x, *step))
        return x.reshape(x.shape[0], -1)

    def _reach(self, size: int) -> int:
        """How much of a side the last layer's outputs depend on."""
        for kernel, stride in self.steps:
            size = (size - kernel) // stride + 1
        for kernel, stride in reversed(self.steps):
            size = (size - 1) * stride + kernel
        return size
