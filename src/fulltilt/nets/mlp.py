"""Multilayer perceptrons. They take whole batches, so that each layer is one matrix product."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets import chain
from fulltilt.nets.chain import Link
from fulltilt.nets.products import product

Activation = Literal["relu", "tanh"]
# From a key and the shape (in, out) to weights.
Draw = Callable[[PRNGKeyArray, tuple[int, ...]], Array]


class Layer(eqx.Module):
    weight: Array
    bias: Array

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        """In plain JAX, for a weight that is (in, out)."""
        rows = product(x.reshape(-1, x.shape[-1]), self.weight) + self.bias[None]
        return rows.reshape(*x.shape[:-1], rows.shape[-1])

    def redrawn(self, draw: Draw, key: PRNGKeyArray) -> "Layer":
        return Layer(draw(key, self.weight.shape), jnp.zeros_like(self.bias))


def dense(key: PRNGKeyArray, inputs: int, outputs: int, gain: float | None = None) -> Layer:
    if gain is not None:
        weight = jax.nn.initializers.orthogonal(gain)(key, (inputs, outputs))
        return Layer(weight, jnp.zeros(outputs))
    limit = 1 / math.sqrt(inputs)
    drawn = jax.random.uniform(key, (inputs + 1, outputs), minval=-limit, maxval=limit)
    return Layer(drawn[:-1], drawn[-1])


def normalised(x: Array) -> Array:
    """Layer normalisation. The dense layer that follows supplies the gain and the bias."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


class MLP(eqx.Module):
    """Weights start uniform in 1/sqrt(fan-in) or, given the head's gain, orthogonal."""

    # Turns observations into the features that the first layer takes, if they are not that already.
    torso: Callable[[Array], Array] | None
    # Hidden weights are (in, out) and the head's is (out, in). With the narrow side first, the
    # gradient of a narrow layer transposes a narrow array.
    hidden: tuple[Layer, ...]
    head: Layer
    activation: Activation = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        key: PRNGKeyArray,
        activation: Activation = "relu",
        head_gain: float | None = None,
        layer_norm: bool = False,
        torso: Callable[[Array], Array] | None = None,
    ) -> None:
        widths = (inputs, *hidden)
        keys = jax.random.split(key, len(widths))
        gain = None if head_gain is None else math.sqrt(2)
        self.hidden = tuple(
            dense(keys[i], *shape, gain) for i, shape in enumerate(itertools.pairwise(widths))
        )
        head = dense(keys[-1], widths[-1], outputs, head_gain)
        self.head = Layer(head.weight.T, head.bias)
        self.activation, self.layer_norm, self.torso = activation, layer_norm, torso

    def __call__(
        self, x: Float[Array, "*batch in"], action: Float[Array, "... action"] | None = None
    ) -> Float[Array, "... out"]:
        """Actions may have more leading axes. The torso still sees each observation only once."""
        if self.torso is not None:
            x = self.torso(x)
        if action is not None:
            x = jnp.broadcast_to(x, (*action.shape[:-1], x.shape[-1]))
            x = jnp.concatenate([x, action], axis=-1)
        batch_shape = x.shape[:-1]
        x = x.reshape(-1, x.shape[-1])
        layers = [*self.hidden, self.head]
        links = [Link(self.activation)] * len(self.hidden) + [Link(outputs_first=True)]
        while self.layer_norm and len(layers) > 1:
            x = normalised(chain.run(x, [layers.pop(0)], [links.pop(0)]))
        x = chain.run(x, layers, links)
        return x.reshape(*batch_shape, x.shape[-1])


def redrawn(mlp: MLP, draw: Draw, key: PRNGKeyArray) -> MLP:
    """With zero biases, and weights that are drawn anew."""
    *keys, head_key = jax.random.split(key, len(mlp.hidden) + 1)
    hidden = tuple(x.redrawn(draw, k) for x, k in zip(mlp.hidden, keys, strict=True))
    head = Layer(mlp.head.weight.T, mlp.head.bias).redrawn(draw, head_key)
    return eqx.tree_at(lambda x: (x.hidden, x.head), mlp, (hidden, Layer(head.weight.T, head.bias)))
