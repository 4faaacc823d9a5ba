"""Every gradient step and every move of a target network goes through this file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from fulltilt.kernels import library
from fulltilt.kernels.library import Kernel, Native
from fulltilt.kernels.operation import Operation, Shape

Net = TypeVar("Net")
# The time that a weight's step takes, in operations of a matrix product.
_ADAM_WORK, _TRACK_WORK = 64, 16


class Trained(eqx.Module, Generic[Net]):
    """A network with its Adam state. The field names are part of the checkpoint format."""

    net: Net
    mean: Net
    square: Net
    steps: Array

    @classmethod
    def of(cls, net: Net) -> Self:
        zeros = jax.tree.map(jnp.zeros_like, net)
        return cls(net, zeros, zeros, jnp.zeros((), jnp.int32))

    def holding(self, net: Net) -> Self:
        return type(self)(net, self.mean, self.square, self.steps)

    def descend(
        self,
        loss: Callable[[Net], tuple[Array, Any]],
        learning_rate: ArrayLike,
        *,
        max_norm: float = 0.0,
        epsilon: float = 1e-8,
        decay: float = 0.0,
    ) -> tuple[Self, Any]:
        """One Adam step on `loss`, which returns a scalar and anything else to hand back."""
        gradient, aux = jax.grad(loss, has_aux=True)(self.net)
        arrays, structure = jax.tree.flatten((self.net, self.mean, self.square))
        gradients, steps = jax.tree.leaves(gradient), optax.safe_increment(self.steps)
        if native := library.for_arrays(gradients):
            numbers = jnp.array([steps, learning_rate, epsilon, decay, max_norm], jnp.float32)
            arrays = _Adam(native, bool(max_norm), bool(decay))(*arrays, *gradients, numbers)
        else:
            rest = (learning_rate, epsilon, decay or None, max_norm or None)
            arrays = _adam([*arrays, *gradients], self.steps, *rest)
        net, mean, square = jax.tree.unflatten(structure, arrays)
        return type(self)(net, mean, square, steps), aux


def track(target: Net, online: Net, share: ArrayLike) -> Net:
    """Move a target network by `share` of the way to the online one."""
    arrays, structure = jax.tree.flatten(target)
    native = library.for_arrays(arrays)
    move = _Track(native) if native else _tracked
    moved = move(*arrays, *jax.tree.leaves(online), jnp.asarray(share, jnp.float32))
    return jax.tree.unflatten(structure, moved)


def copy_if(due: Array, target: Net, online: Net) -> Net:
    return jax.lax.cond(due, lambda: online, lambda: target)


def if_finite(new: Net, old: Net) -> tuple[Net, Array]:
    """`new` if every value of it is finite, and else `old`. Second comes which."""
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(new)]).all()
    return copy_if(finite, old, new), finite


def _adam(
    arrays: Sequence[Array], done: Array, rate: Any, epsilon: Any, decay: Any, max_norm: Any
) -> list[Array]:
    """From the weights, their two moments and their gradients, to the first three of those."""
    count = len(arrays) // 4
    net, mean, square, gradient = (list(arrays[i * count : (i + 1) * count]) for i in range(4))
    if max_norm is not None:
        shrink = max_norm / jnp.maximum(optax.tree.norm(gradient), max_norm)
        gradient = optax.tree.scale(shrink, gradient)
    direction, adam = optax.scale_by_adam(eps=epsilon).update(
        gradient, optax.ScaleByAdamState(done, mean, square)
    )
    if decay is not None:
        direction = optax.tree.add_scale(direction, decay, net)
    net = jax.tree.map(lambda weight, step: weight - rate * step, net, direction)
    return [*net, *adam.mu, *adam.nu]


def _tracked(*arrays: Array) -> list[Array]:
    pairs = zip(arrays, arrays[len(arrays) // 2 : -1], strict=False)
    return [old + arrays[-1] * (new - old) for old, new in pairs]


@dataclass(frozen=True)
class _Adam(Operation):
    kernels: Native
    clips: bool
    decays: bool

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return inputs[: len(inputs) // 4 * 3]

    def plain(self, *arrays: Array) -> list[Array]:
        steps, rate, epsilon, decay, max_norm = jnp.unstack(arrays[-1])
        limits = (decay if self.decays else None, max_norm if self.clips else None)
        return _adam(arrays[:-1], steps.astype(jnp.int32) - 1, rate, epsilon, *limits)

    def native(self, *arrays: Array) -> list[Array]:
        shapes = self.shapes(*(x.shape for x in arrays))
        work = _ADAM_WORK * sum(x.size for x in arrays) / 4
        return self.kernels.call(Kernel.ADAM, work, [], arrays, shapes, in_place=True)


@dataclass(frozen=True)
class _Track(Operation):
    kernels: Native

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return inputs[: len(inputs) // 2]

    def plain(self, *arrays: Array) -> list[Array]:
        return _tracked(*arrays)

    def native(self, *arrays: Array) -> list[Array]:
        shapes = self.shapes(*(x.shape for x in arrays))
        work = _TRACK_WORK * sum(x.size for x in arrays) / 2
        return self.kernels.call(Kernel.TRACK, work, [], arrays, shapes, in_place=True)
