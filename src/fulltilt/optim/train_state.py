"""A network together with its optimiser's state. Every gradient step goes through this file."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Self, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from fulltilt.core.errors import InputError
from fulltilt.optim import stacking
from fulltilt.optim.adam import Adam, adam_step
from fulltilt.optim.frozen import trainable_part

Net = TypeVar("Net")
Aux = TypeVar("Aux")
Optimiser: TypeAlias = Adam | optax.GradientTransformation


class TrainState(eqx.Module, Generic[Net]):
    """A network, the state of its optimiser, and any statistics that are not trained.

    As in Optax, the optimiser itself is no part of the state: give the same kind to `of` and to
    each step. The field names are part of the checkpoint format.

    Example:
        >>> optimiser = optax.radam(3e-4)
        >>> critic = TrainState.of(MLP(4, (64, 64), 1, key=key), optimiser)
        >>> critic, metrics = critic.minimise(loss, optimiser)
    """

    net: Net
    # The first and second moments (mu and nu) of the built-in `Adam`. None with any other.
    mean: Net | None
    square: Net | None
    # The gradient steps taken so far.
    steps: Array
    # The state of an Optax optimiser.
    optimiser_state: optax.OptState = None
    # Any pytree that a loss may read and no optimiser changes, such as batch normalisation's.
    statistics: PyTree = None

    @classmethod
    def of(cls, net: Net, optimiser: Optimiser | None = None, *, statistics: PyTree = None) -> Self:
        """The state before the first step.

        Args:
            net: Any pytree of arrays. Those inside a `Frozen` are not trained.
            optimiser: `Adam`, which is the default, or any Optax transformation.
            statistics: Their first value. Store new ones with `replace(statistics=...)`.
        """
        weights, steps = trainable_part(net)[0], jnp.zeros((), jnp.int32)
        if optimiser is None or isinstance(optimiser, Adam):
            zeros = jax.tree.map(jnp.zeros_like, weights)
            return cls(net, zeros, zeros, steps, statistics=statistics)
        return cls(net, None, None, steps, optimiser.init(weights), statistics)

    def replace(self, **fields: Any) -> Self:
        """A copy with other values of these fields, such as `net` or `statistics`."""
        return dataclasses.replace(self, **fields)

    def holding(self, net: Net) -> Self:
        """Short for `replace(net=net)`."""
        return self.replace(net=net)

    def minimise(
        self, loss: Callable[[Net], tuple[Array, Aux]], optimiser: Optimiser
    ) -> tuple[Self, Aux]:
        """Takes one gradient step on a loss.

        Args:
            loss: From the network to a scalar, and to anything else, such as metrics.
            optimiser: `Adam`, or an Optax transformation.

        Returns:
            The next state, and the second result of `loss`.
        """
        weights, whole = trainable_part(self.net)
        if stacking.has_ensemble(weights):
            by_layer, aux = jax.grad(
                lambda layers: loss(whole(stacking.by_member(layers, weights))), has_aux=True
            )(stacking.by_layer(weights))
            gradients = stacking.by_member(by_layer, weights)
        else:
            gradients, aux = jax.grad(lambda weights: loss(whole(weights)), has_aux=True)(weights)
        return self.apply_gradients(gradients, optimiser), aux

    def apply_gradients(self, gradients: Net, optimiser: Optimiser) -> Self:
        """Takes one step with gradients that you have worked out. They have the network's shape."""
        if isinstance(optimiser, Adam) != (self.optimiser_state is None):
            raise InputError(
                "A TrainState was made for one kind of optimiser, and is stepped with another. "
                "Give TrainState.of the optimiser that its steps use."
            )
        (weights, whole), gradients = trainable_part(self.net), trainable_part(gradients)[0]
        steps = optax.safe_increment(self.steps)
        if isinstance(optimiser, Adam):
            moments: Any = (self.mean, self.square)
            weights, mean, square = adam_step(optimiser, weights, moments, gradients, self.steps)
            return self.replace(net=whole(weights), mean=mean, square=square, steps=steps)
        updates, optimiser_state = optimiser.update(gradients, self.optimiser_state, weights)
        net = whole(optax.apply_updates(weights, updates))
        return self.replace(net=net, optimiser_state=optimiser_state, steps=steps)

    def descend(
        self,
        loss: Callable[[Net], tuple[Array, Aux]],
        learning_rate: ArrayLike,
        *,
        max_norm: float = 0.0,
        epsilon: float = 1e-8,
        decay: float = 0.0,
    ) -> tuple[Self, Aux]:
        """Short for `minimise` with an `Adam` of these arguments. `decay` is its weight decay."""
        adam = Adam(learning_rate, epsilon=epsilon, weight_decay=decay, max_norm=max_norm)
        return self.minimise(loss, adam)


Trained = TrainState
