"""A causal Transformer with the normalisation before each sublayer (Radford et al., 2019)."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.extend import Layer, is_zero, layer_normalise


def small_layer(key: PRNGKeyArray, inputs: int, outputs: int) -> Layer:
    return Layer(0.02 * jax.random.normal(key, (inputs, outputs)), jnp.zeros(outputs))


class Block(eqx.Module):
    # The attention's queries, keys and values, and its output. Then the feed-forward network.
    attend: Layer
    merge: Layer
    widen: Layer
    narrow: Layer

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.attend, self.merge, self.widen, self.narrow = (
            small_layer(jax.random.fold_in(key, i), *shape) for i, shape in enumerate(shapes)
        )


class Transformer(eqx.Module):
    """A stack of blocks. Dropout acts on the tokens and on what each sublayer adds to them."""

    blocks: tuple[Block, ...]
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, layers: int, heads: int, key: PRNGKeyArray) -> None:
        self.blocks = tuple(Block(width, k) for k in jax.random.split(key, layers))
        self.heads = heads

    def __call__(
        self, x: Float[Array, "batch token width"], read: slice, dropout: float, key: PRNGKeyArray
    ) -> Float[Array, "batch read width"]:
        """The outputs at the tokens that `read` selects. The last block computes no others."""
        keys = iter(jax.random.split(key, 1 + 2 * len(self.blocks)))

        def drop(y: Array) -> Array:
            if is_zero(dropout):
                return y
            return jnp.where(jax.random.bernoulli(next(keys), dropout, y.shape), 0, y) / (
                1 - dropout
            )

        x, causal = drop(layer_normalise(x)), np.tri(x.shape[1], dtype=bool)
        for block in self.blocks:
            queried = read if block is self.blocks[-1] else slice(None)
            projected = block.attend(layer_normalise(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
            queries, attention_keys, values = jnp.split(projected.swapaxes(1, 2), 3, axis=1)
            # With a batch of unknown size, `x[:, queried]` is a gather, which cannot be exported.
            start, stop, stride = queried.indices(x.shape[1])
            queries = jax.lax.slice_in_dim(queries, start, stop, stride, axis=2)
            scores = queries @ attention_keys.swapaxes(2, 3) / math.sqrt(values.shape[-1])
            weights = jax.nn.softmax(jnp.where(causal[None, None, queried], scores, -jnp.inf))
            x = jax.lax.slice_in_dim(x, start, stop, stride, axis=1)
            x += drop(block.merge((weights @ values).swapaxes(1, 2).reshape(x.shape)))
            x += drop(block.narrow(jax.nn.gelu(block.widen(layer_normalise(x)))))
        return layer_normalise(x)
