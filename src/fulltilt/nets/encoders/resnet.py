"""The residual image encoder of IMPALA (Espeholt et al., 2018, arXiv:1802.01561)."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets.activations import relu
from fulltilt.nets.encoders.convolution import convolve, in_pieces, kernel_layer
from fulltilt.nets.mlp import Layer
from fulltilt.system.target import compiling_for_gpu

_CHANNELS, _BLOCKS = (16, 32, 32), 2

Images = Float[Array, "batch height width channel"]


class ResNet(eqx.Module):
    # In each stage: the convolution before the pooling, and then two for each block.
    stages: tuple[tuple[Layer, ...], ...]

    def __init__(self, channels: int, key: PRNGKeyArray) -> None:
        keys = iter(jax.random.split(key, len(_CHANNELS) * (1 + 2 * _BLOCKS)))
        self.stages = tuple(
            tuple(kernel_layer(next(keys), 3, n, width) for n in [before, *[width] * 2 * _BLOCKS])
            for before, width in zip((channels, *_CHANNELS[:-1]), _CHANNELS, strict=True)
        )

    def __call__(self, x: Images) -> Float[Array, "batch out"]:
        return in_pieces(self._features, x)

    def _features(self, x: Images) -> Array:
        for first, *rest in self.stages:
            x = _pooled(_same_size(first, x))
            for inner, outer in zip(rest[::2], rest[1::2], strict=True):
                x = x + _same_size(outer, relu(_same_size(inner, relu(x))))
        return relu(x).reshape(x.shape[0], -1)


def _same_size(layer: Layer, x: Images) -> Images:
    def padded(layer: Layer, x: Images) -> Images:
        return convolve(layer, jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), 3, 1)

    # A CPU's patches are nine times their image, so the gradient cuts them again.
    return (padded if compiling_for_gpu() else jax.checkpoint(padded))(layer, x)


def _pooled(x: Images) -> Images:
    """The largest of each 3x3, at a stride of 2."""
    for axis in (1, 2):
        size, edges = x.shape[axis], [(0, 0)] * 4
        edges[axis] = (size % 2, 1)
        x = jnp.pad(x, edges, constant_values=-jnp.inf)
        reach = size - 1 + size % 2
        shifted = (jax.lax.slice_in_dim(x, i, i + reach, 2, axis) for i in range(3))
        x = functools.reduce(jnp.maximum, shifted)
    return x
