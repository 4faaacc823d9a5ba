"""Multilayer perceptrons. They take whole batches, so that each layer is one matrix product."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets import fused
from fulltilt.nets.fused import LayerSpec
from fulltilt.nets.matmul import matmul

Activation = Literal["relu", "tanh"]
# From a key and the shape (inputs, outputs) to weights, as in `jax.nn.initializers`.
Initialiser = Callable[[PRNGKeyArray, tuple[int, ...]], Array]


class Layer(eqx.Module):
    """One dense layer, `x @ weight + bias`, over any leading axes.

    Example:
        >>> Layer.of(key, inputs=4, outputs=64)(observation)
    """

    weight: Array
    bias: Array

    @classmethod
    def of(cls, key: PRNGKeyArray, inputs: int, outputs: int, gain: float | None = None) -> Self:
        """Uniform within 1/sqrt(inputs), as in PyTorch, or orthogonal with a `gain`."""
        if gain is not None:
            weight = jax.nn.initializers.orthogonal(gain)(key, (inputs, outputs))
            return cls(weight, jnp.zeros(outputs))
        limit = 1 / math.sqrt(inputs)
        drawn = jax.random.uniform(key, (inputs + 1, outputs), minval=-limit, maxval=limit)
        return cls(drawn[:-1], drawn[-1])

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        rows = matmul(x.reshape(-1, x.shape[-1]), self.weight) + self.bias[None]
        return rows.reshape(*x.shape[:-1], rows.shape[-1])

    def reinitialised(self, initialiser: Initialiser, key: PRNGKeyArray) -> "Layer":
        """The layer with new weights and zero biases."""
        return Layer(initialiser(key, self.weight.shape), jnp.zeros_like(self.bias))


def layer_normalise(x: Array) -> Array:
    """Layer normalisation over the last axis. The next dense layer supplies the gain and bias.

    Example:
        >>> layer(layer_normalise(features))
    """
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


class MLP(eqx.Module):
    """A multilayer perceptron over a whole batch. On a CPU it runs on the native kernels.

    Args:
        inputs: The number of input features, after any `torso`.
        hidden: Widths of the hidden layers.
        outputs: The number of outputs.
        key: For the first weights, which are uniform within 1/sqrt(fan-in).
        activation: Of the hidden layers.
        head_gain: Makes all weights orthogonal instead, with this gain in the output layer.
        layer_norm: Whether to normalise after each hidden layer.
        torso: An encoder that the input goes through first.

    Example:
        >>> q = MLP(task.observations.size, (64, 64), task.actions.choices, key=key)
        >>> q(step.observation).argmax(-1)
    """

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
            Layer.of(keys[i], *shape, gain) for i, shape in enumerate(itertools.pairwise(widths))
        )
        head = Layer.of(keys[-1], widths[-1], outputs, head_gain)
        self.head = Layer(head.weight.T, head.bias)
        self.activation, self.layer_norm, self.torso = activation, layer_norm, torso

    def __call__(
        self, x: Float[Array, "*batch in"], action: Float[Array, "... action"] | None = None
    ) -> Float[Array, "... out"]:
        """An `action` joins the input after the torso.

        It may have more leading axes. The torso still sees each observation only once.
        """
        if self.torso is not None:
            x = self.torso(x)
        if action is not None:
            x = jnp.broadcast_to(x, (*action.shape[:-1], x.shape[-1]))
            x = jnp.concatenate([x, action], axis=-1)
        batch_shape = x.shape[:-1]
        x = x.reshape(-1, x.shape[-1])
        layers = [*self.hidden, self.head]
        specs = [LayerSpec(self.activation)] * len(self.hidden) + [LayerSpec(outputs_first=True)]
        while self.layer_norm and len(layers) > 1:
            x = layer_normalise(fused.run(x, [layers.pop(0)], [specs.pop(0)]))
        x = fused.run(x, layers, specs)
        return x.reshape(*batch_shape, x.shape[-1])

    def reinitialised(self, initialiser: Initialiser, key: PRNGKeyArray) -> "MLP":
        """The network with new weights and zero biases in its dense layers."""
        *keys, head_key = jax.random.split(key, len(self.hidden) + 1)
        pairs = zip(self.hidden, keys, strict=True)
        hidden = tuple(layer.reinitialised(initialiser, key) for layer, key in pairs)
        head = Layer(self.head.weight.T, self.head.bias).reinitialised(initialiser, head_key)
        head = Layer(head.weight.T, head.bias)
        return eqx.tree_at(lambda mlp: (mlp.hidden, mlp.head), self, (hidden, head))
