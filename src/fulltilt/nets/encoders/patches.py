"""Cutting images into the rows of a matrix product."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def patches(
    images: Float[Array, "batch height width channel"], kernel: int, stride: int
) -> Float[Array, "batch rows columns kernel*kernel*channel"]:
    """Cuts the image into tiles of one stride, and joins each patch's. There is no padding."""
    batch, height, width, channels = images.shape
    lines = images.reshape(batch, height // stride, stride, width // stride, stride * channels)
    if kernel == stride:
        # XLA joins whole lines, but would transpose value by value.
        return jnp.concatenate(jnp.unstack(lines, axis=2), axis=-1)
    tiles = lines.swapaxes(2, 3).reshape(batch, height // stride, width // stride, -1)
    across = kernel // stride
    rows, columns = (size - across + 1 for size in tiles.shape[1:3])
    corners = [(i, j) for i in range(across) for j in range(across)]
    return jnp.concatenate([crop(tiles, i, j, rows, columns) for i, j in corners], axis=-1)


def crop(images: Array, top: int, left: int, height: int, width: int) -> Array:
    rows = jax.lax.slice_in_dim(images, top, top + height, axis=1)
    return jax.lax.slice_in_dim(rows, left, left + width, axis=2)
