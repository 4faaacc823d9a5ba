"""Every gradient step and every move of a target network goes through this file."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

Net = TypeVar("Net")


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
        if max_norm:
            shrink = max_norm / jnp.maximum(optax.tree.norm(gradient), max_norm)
            gradient = optax.tree.scale(shrink, gradient)
        direction, adam = optax.scale_by_adam(eps=epsilon).update(
            gradient, optax.ScaleByAdamState(self.steps, self.mean, self.square)
        )
        if decay:
            direction = optax.tree.add_scale(direction, decay, self.net)
        net = jax.tree.map(lambda weight, step: weight - learning_rate * step, self.net, direction)
        return type(self)(net, adam.mu, adam.nu, adam.count), aux


def track(target: Net, online: Net, share: ArrayLike) -> Net:
    """Move a target network by `share` of the way to the online one."""
    return jax.tree.map(lambda old, new: old + share * (new - old), target, online)


def copy_if(due: Array, target: Net, online: Net) -> Net:
    return jax.lax.cond(due, lambda: online, lambda: target)


def if_finite(new: Net, old: Net) -> tuple[Net, Array]:
    """`new` if every value of it is finite, and else `old`. Second comes which."""
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(new)]).all()
    return copy_if(finite, old, new), finite
