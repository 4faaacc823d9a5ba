"""A probabilistic model of one step of an environment, conditioned on a context vector."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets import fused
from fulltilt.nets.activations import swish
from fulltilt.nets.fused import LayerSpec
from fulltilt.nets.matmul import head_matmul
from fulltilt.nets.mlp import Initialiser, Layer

Outputs = Float[Array, "row head value"]


class DynamicsModel(eqx.Module):
    """An MLP with swish activations that gives each head's means and raw log variances.

    The context joins one layer as a sum, `mediator(inputs) + shift(context)`. So the layers before
    it run once for each input, however many contexts are tried on it.

    Example:
        >>> model = DynamicsModel.of(key, (4, 200, 200, 3), initialiser)
        >>> mean, log_variance = model(jnp.concatenate([state, action], axis=1))
    """

    hidden: tuple[Layer, ...]
    # Its weight is (out, in). Its outputs are every head's means, and then their log variances.
    output: Layer
    # The weights of the context in the layer that it joins.
    context: Array | None
    context_layer: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        key: PRNGKeyArray,
        widths: Sequence[int],
        initialiser: Initialiser,
        *,
        context_size: int = 0,
        context_layer: int = 0,
        heads: int = 1,
    ) -> Self:
        """`widths` go from the inputs to the values predicted. `context_layer` may be negative."""
        shapes = list(itertools.pairwise([*widths[:-1], 2 * heads * widths[-1]]))
        layers, context, context_layer = [], None, context_layer % len(shapes)
        for index, (inputs, outputs) in enumerate(shapes):
            extra = context_size if index == context_layer else 0
            weight = initialiser(jax.random.fold_in(key, index), (inputs + extra, outputs))
            if extra:
                context = weight[inputs:]
            layers.append(Layer(weight[:inputs], jnp.zeros(outputs)))
        *hidden, last = layers
        return cls(tuple(hidden), Layer(last.weight.T, last.bias), context, context_layer, heads)

    def __call__(self, inputs: Array, shift: Array | None = None) -> tuple[Outputs, Outputs]:
        layers = [*self.hidden, self.output]
        if fused.is_native(layers) and (shift is None or len(shift) == 1):
            # One context for all rows is only another bias.
            joined = layers[self.context_layer]
            bias = joined.bias if shift is None else joined.bias + shift[0]
            layers[self.context_layer] = Layer(joined.weight, bias)
            specs = [LayerSpec("swish")] * len(self.hidden) + [LayerSpec(outputs_first=True)]
            return self._split(fused.run(inputs, layers, specs))
        mediator = self.mediator(inputs)
        return self._split(self._after_context(mediator if shift is None else mediator + shift))

    def shift(self, context: Array | None) -> Array | None:
        """The context's part of the sum."""
        return None if context is None or self.context is None else context @ self.context

    def mediator(self, x: Float[Array, "row input"]) -> Array:
        """The input's part of the sum."""
        for index in range(self.context_layer + 1):
            x = self._layer(index, swish(x) if index else x)
        return x

    def means(self, joined: Array) -> Float[Array, "row head*value"]:
        """The means from that sum, for half of the last layer's work."""
        half = jax.tree.map(lambda part: part[: len(part) // 2], self.output)
        return dataclasses.replace(self, output=half)._after_context(joined)[:, : len(half.bias)]

    def _split(self, x: Array) -> tuple[Outputs, Outputs]:
        x = x.reshape(len(x), 2, self.heads, -1)
        return x[:, 0], x[:, 1]

    def _after_context(self, x: Array) -> Array:
        for index in range(self.context_layer + 1, len(self.hidden) + 1):
            x = self._layer(index, swish(x))
        return x

    def _layer(self, index: int, x: Array) -> Array:
        if index == len(self.hidden):
            return head_matmul(x, self.output.weight) + self.output.bias[None]
        return self.hidden[index](x)
