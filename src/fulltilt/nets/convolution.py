"""The image encoder of Mnih et al. (2015), with each convolution as one matrix product.

XLA's own convolution is several times slower on a CPU once it is inside a compiled loop.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets.mlp import Layer, dense, relu
from fulltilt.nets.products import product

# Channels, kernel and stride.
_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL_LAYERS = ((16, 4, 2), (32, 3, 1))
SMALLEST_SIDE, _SMALLEST_FOR_FULL = 8, 36


def patches(
    images: Float[Array, "batch height width channel"], kernel: int, stride: int
) -> Float[Array, "batch rows columns kernel*kernel*channel"]:
    """Each patch's values in the order (row, column, channel), with no padding."""
    for axis in (2, 1):
        span = (images.shape[axis] - kernel) // stride * stride + 1
        shifted = [jax.lax.slice_in_dim(images, i, i + span, stride, axis) for i in range(kernel)]
        images = jnp.concatenate(shifted, axis=-1)
    return images


class Convolutions(eqx.Module):
    layers: tuple[Layer, ...]
    steps: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def __init__(self, height: int, width: int, channels: int, key: PRNGKeyArray) -> None:
        plan = _LAYERS if min(height, width) >= _SMALLEST_FOR_FULL else _SMALL_LAYERS
        inputs = [channels, *(outputs for outputs, _, _ in plan)]
        self.layers = tuple(
            dense(jax.random.fold_in(key, i), kernel**2 * inputs[i], outputs)
            for i, (outputs, kernel, _) in enumerate(plan)
        )
        self.steps = tuple((kernel, stride) for _, kernel, stride in plan)

    def __call__(self, x: Float[Array, "batch height width channel"]) -> Float[Array, "batch out"]:
        for layer, step in zip(self.layers, self.steps, strict=True):
            x = patches(x, *step)
            rows = product(x.reshape(-1, x.shape[-1]), layer.weight) + layer.bias[None]
            x = relu(rows).reshape(*x.shape[:-1], len(layer.bias))
        return x.reshape(x.shape[0], -1)
