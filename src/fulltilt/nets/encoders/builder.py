"""What comes before a network's dense layers: nothing, convolutions, or the user's own encoder."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Part
from fulltilt.nets.encoders.convolution import Convolutions
from fulltilt.nets.encoders.planes import channels_last
from fulltilt.nets.encoders.resnet import ResNet
from fulltilt.nets.mlp import MLP

Torso = Literal["canonical", "data-efficient", "resnet"]

# From the shape of one input and a key, to a module that maps such an input to features.
Encoder = Callable[[tuple[int, ...], PRNGKeyArray], Any]


class Pictures(eqx.Module):
    """Convolves each image of an observation, and passes its other parts on."""

    encoders: tuple[Convolutions | ResNet | None, ...]
    spec: ObservationSpec = eqx.field(static=True)

    def __init__(
        self, spec: ObservationSpec, history: int, torso: Torso, key: PRNGKeyArray
    ) -> None:
        def encoder(part: Part, key: PRNGKeyArray) -> Convolutions | ResNet | None:
            if not part.is_image:
                return None
            frames = jax.ShapeDtypeStruct((1, history, *part.shape), jnp.float32)
            _, height, width, channels = jax.eval_shape(channels_last, frames).shape
            if torso == "resnet":
                return ResNet(channels, key)
            return Convolutions(height, width, channels, torso, key)

        self.encoders = tuple(map(encoder, spec.parts, jax.random.split(key, len(spec.parts))))
        self.spec = spec

    def __call__(self, x: Float[Array, "batch feature"]) -> Array:
        x = x.reshape(x.shape[0], -1, self.spec.size)
        edges = list(itertools.accumulate(part.size for part in self.spec.parts))[:-1]
        pieces = zip(self.spec.parts, self.encoders, jnp.split(x, edges, axis=-1), strict=True)
        features = [
            piece.reshape(x.shape[0], -1)
            if encoder is None
            else encoder(channels_last(piece.reshape(*x.shape[:2], *part.shape)))
            for part, encoder, piece in pieces
        ]
        return jnp.concatenate(features, axis=-1)


@dataclass(frozen=True)
class _Skeleton:
    """All of a module but its arrays. Two calls of one encoder give the same skeleton, even if
    each makes functions of its own, which would not compare equal."""

    encoder: Encoder
    shape: tuple[int, ...]
    rest: Any = field(compare=False)
    structure: Any = field(compare=False)


class Own(eqx.Module):
    """The user's module, which is written for one example."""

    weights: list[Array]
    skeleton: _Skeleton = eqx.field(static=True)

    def __init__(self, encoder: Encoder, shape: tuple[int, ...], key: PRNGKeyArray) -> None:
        arrays, rest = eqx.partition(encoder(shape, key), eqx.is_array)
        self.weights, structure = jax.tree.flatten(arrays)
        if not all(map(eqx.is_inexact_array, self.weights)):
            raise InputError(
                "The encoder holds an array of integers, and every array in it is trained. Make "
                "that one inside __call__."
            )
        self.skeleton = _Skeleton(encoder, shape, rest, structure)

    def __call__(self, x: Float[Array, "batch feature"]) -> Array:
        skeleton = self.skeleton
        module = eqx.combine(jax.tree.unflatten(skeleton.structure, self.weights), skeleton.rest)
        # Equinox's own layers rely on promotion of rank.
        with jax.numpy_rank_promotion("allow"):
            features = jax.vmap(module)(x.reshape(x.shape[0], *skeleton.shape))
        return features.reshape(x.shape[0], -1)


@dataclass(frozen=True)
class Builder:
    """Makes the networks of one algorithm. Each gets a torso of its own."""

    task: Task
    hidden: tuple[int, ...]
    history: int = 1
    encoder: Encoder | None = None
    torso: Torso = "canonical"

    def mlp(
        self, outputs: int, key: PRNGKeyArray, *, extra: int = 0, layer_norm: bool = False
    ) -> MLP:
        """`extra` inputs, such as an action, join the features after the torso."""
        torso, size = self.features(key)
        return MLP(size + extra, self.hidden, outputs, key=key, layer_norm=layer_norm, torso=torso)

    def features(self, key: PRNGKeyArray) -> tuple[Any, int]:
        """The torso, if there is one, and the number of features that the dense layers get."""
        torso, size = self._torso(jax.random.fold_in(key, 2**31)), self.history
        size *= self.task.observations.size
        if torso is not None:
            size = jax.eval_shape(type(torso).__call__, torso, jnp.zeros((1, size))).shape[-1]
        return torso, size

    def _torso(self, key: PRNGKeyArray) -> Any:
        spec = self.task.observations
        if self.encoder is None:
            return Pictures(spec, self.history, self.torso, key) if spec.has_image else None
        part = spec.parts[0]
        whole = len(spec.parts) == 1 and part.kind != "discrete" and part.shape
        steps = (self.history,) * (self.history > 1)
        return Own(self.encoder, (*steps, *(part.shape if whole else (spec.size,))), key)
