"""A multilayer perceptron with batch renormalisation (Ioffe, 2017, arXiv:1702.03275)."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from fulltilt.extend import MLP, NetworkBuilder, relu

_EPSILON = 1e-3


class Moments(NamedTuple):
    """Of each feature that enters a layer."""

    mean: Array
    variance: Array


def standardised(x: Float[Array, "batch feature"], moments: Moments) -> Array:
    return (x - moments.mean[None]) * jax.lax.rsqrt(moments.variance + _EPSILON)[None]


def renormalised(
    x: Float[Array, "batch feature"], running: Moments, corrected: ArrayLike
) -> tuple[Array, Moments]:
    """`r * (x - mean) / std + d` by the batch's own moments, and those moments.

    `r` and `d` pull the result towards what the running moments would give, and pass no gradient.
    Unless `corrected` they are 1 and 0, which is plain batch normalisation.
    """
    batch = Moments(x.mean(0), x.var(0))
    mean, variance = jax.lax.stop_gradient(batch)
    running_std = jnp.sqrt(running.variance + _EPSILON)
    r = jnp.where(corrected, jnp.clip(jnp.sqrt(variance + _EPSILON) / running_std, 1 / 3, 3), 1)
    d = jnp.where(corrected, jnp.clip((mean - running.mean) / running_std, -5, 5), 0)
    return standardised(x, batch) * r[None] + d[None], Moments(mean, variance)


class NormalisedLayer(eqx.Module):
    """The learned gain and bias of a normalisation, and the dense layer after it."""

    gain: Array
    bias: Array
    # With no hidden layers. Unlike a bare layer, it runs on the native kernels.
    dense: MLP

    def __call__(self, normalised: Array) -> Array:
        return self.dense(normalised * self.gain[None] + self.bias[None])


class RenormalisedMLP(eqx.Module):
    """Normalises its input, and the output of each ReLU. The caller keeps the running moments."""

    encoder: Callable[[Array], Array] | None
    layers: tuple[NormalisedLayer, ...]

    @classmethod
    def of(cls, networks: NetworkBuilder, outputs: int, key: PRNGKeyArray, extra: int = 0) -> Self:
        """`extra` inputs, such as an action, join after any encoder."""
        encoder, size = networks.features(key)
        shapes = list(itertools.pairwise([size + extra, *networks.hidden, outputs]))
        layers = (
            NormalisedLayer(jnp.ones(n), jnp.zeros(n), MLP(n, (), m, key=layer_key))
            for (n, m), layer_key in zip(shapes, jax.random.split(key, len(shapes)), strict=True)
        )
        return cls(encoder, tuple(layers))

    def initial_moments(self) -> list[Moments]:
        return [Moments(jnp.zeros_like(x.gain), jnp.ones_like(x.gain)) for x in self.layers]

    def __call__(
        self, running: list[Moments], observation: Array, action: Array | None = None
    ) -> Array:
        """The output by the running moments, so that each row is independent of the others."""
        x = self._inputs(observation, action)
        for i, (layer, moments) in enumerate(zip(self.layers, running, strict=True)):
            x = layer(standardised(relu(x) if i else x, moments))
        return x

    def in_training(
        self,
        running: list[Moments],
        corrected: ArrayLike,
        observation: Array,
        action: Array | None = None,
    ) -> tuple[Array, list[Moments]]:
        """The output by the batch's own moments, and those moments."""
        x, of_batch = self._inputs(observation, action), []
        for i, (layer, moments) in enumerate(zip(self.layers, running, strict=True)):
            x, found = renormalised(relu(x) if i else x, moments, corrected)
            x = layer(x)
            of_batch.append(found)
        return x, of_batch

    def _inputs(self, observation: Array, action: Array | None) -> Array:
        features = observation if self.encoder is None else self.encoder(observation)
        return features if action is None else jnp.concatenate([features, action], axis=-1)
