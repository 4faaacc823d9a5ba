"""One member's model of a step, with a context that joins it at some layer."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.nets import chain
from fulltilt.nets.activations import swish
from fulltilt.nets.chain import Link
from fulltilt.nets.mlp import Layer
from fulltilt.nets.products import head_product


def truncated(key: PRNGKeyArray, shape: Sequence[int]) -> Array:
    """Weights as in Chua et al. (2018)."""
    return jax.random.truncated_normal(key, -2, 2, shape) / (2 * shape[0] ** 0.5)


def decay(weights: Sequence[Array]) -> Array:
    """Of consecutive layers, whose coefficients grow for the first three."""
    terms = [2.5e-5 * min(i + 1, 3) * jnp.sum(w * w) / 2 for i, w in enumerate(weights)]
    return sum(terms, jnp.zeros(()))


class Bounds(NamedTuple):
    """Learned, soft limits on a log variance."""

    high: Float[Array, "head value"]
    low: Float[Array, "head value"]

    @classmethod
    def of(cls, heads: int, size: int) -> Self:
        return cls(jnp.full((heads, size), 0.5), jnp.full((heads, size), -10.0))

    def __call__(self, raw: Float[Array, "row head value"]) -> Array:
        high, low = (jnp.broadcast_to(x, raw.shape) for x in self)
        return low + jax.nn.softplus(high - jax.nn.softplus(high - raw) - low)

    def spread(self, raw: Array) -> Array:
        """The standard deviation of that log variance, with no logarithm taken."""
        high, low = (jnp.broadcast_to(jnp.exp(x), raw.shape) for x in self)
        return jnp.sqrt(low + high / (1 + high * jnp.exp(-raw)))

    def penalty(self) -> Array:
        return 0.01 * (self.high.sum() - self.low.sum())


class Dynamics(eqx.Module):
    """The layer that the context joins takes a sum: `mediator(inputs) + shift(context)`.

    So the layers before it are run once for each input, however many contexts are tried on it.
    """

    hidden: tuple[Layer, ...]
    # Its weight is (out, in). Its outputs are every head's means, and then their log variances.
    output: Layer
    context: Array | None
    joins: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, key: PRNGKeyArray, widths: Sequence[int], context_size: int, joins: int, heads: int
    ) -> Self:
        """`widths` go from the inputs to the values predicted. `joins` indexes the layers."""
        shapes = list(itertools.pairwise([*widths[:-1], 2 * heads * widths[-1]]))
        layers, context, joins = [], None, joins % len(shapes)
        for index, (inputs, outputs) in enumerate(shapes):
            extra = context_size * (index == joins)
            weight = truncated(jax.random.fold_in(key, index), (inputs + extra, outputs))
            context = weight[inputs:] if extra else context
            layers.append(Layer(weight[:inputs], jnp.zeros(outputs)))
        *hidden, last = layers
        return cls(tuple(hidden), Layer(last.weight.T, last.bias), context, joins, heads)

    def __call__(self, inputs: Array, shift: Array | None) -> tuple[Array, Array]:
        layers = [*self.hidden, self.output]
        if chain.is_native(layers) and (shift is None or len(shift) == 1):
            # One context for all rows is only another bias.
            weight, bias = layers[self.joins].weight, layers[self.joins].bias
            layers[self.joins] = Layer(weight, bias if shift is None else bias + shift[0])
            links = [Link("swish")] * len(self.hidden) + [Link(outputs_first=True)]
            return self._halves(chain.run(inputs, layers, links))
        mediator = self.mediator(inputs)
        return self.finish(mediator if shift is None else mediator + shift)

    def shift(self, context: Array | None) -> Array | None:
        return None if context is None or self.context is None else context @ self.context

    def mediator(self, x: Float[Array, "row input"]) -> Array:
        for index in range(self.joins + 1):
            x = self._layer(index, swish(x) if index else x)
        return x

    def finish(self, x: Array) -> tuple[Array, Array]:
        """From that sum to the means and the raw log variances, with axes (row, head, value)."""
        return self._halves(self._rest(x))

    def means(self, x: Array) -> Float[Array, "row head*value"]:
        """Half of `finish`, for half of the last product."""
        half = jax.tree.map(lambda part: part[: len(part) // 2], self.output)
        return dataclasses.replace(self, output=half)._rest(x)[:, : len(half.bias)]

    def decay(self) -> Array:
        weights = [layer.weight for layer in (*self.hidden, self.output)]
        if self.context is not None:
            weights[self.joins] = jnp.concatenate(
                [weights[self.joins].ravel(), self.context.ravel()]
            )
        return decay(weights[:-1]) + 1e-4 * jnp.sum(weights[-1] ** 2) / 2

    def _halves(self, x: Array) -> tuple[Array, Array]:
        x = x.reshape(len(x), 2, self.heads, -1)
        return x[:, 0], x[:, 1]

    def _rest(self, x: Array) -> Array:
        for index in range(self.joins + 1, len(self.hidden) + 1):
            x = self._layer(index, swish(x))
        return x

    def _layer(self, index: int, x: Array) -> Array:
        if index == len(self.hidden):
            return head_product(x, self.output.weight) + self.output.bias[None]
        return self.hidden[index](x)
