"""An ensemble of probabilistic dynamics models with context encoders (Chua et al., 2018)."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from fulltilt.algos.model_based.history import Trajectories, Window
from fulltilt.algos.model_based.normaliser import FORWARD, Normaliser
from fulltilt.extend import CustomEncoder, DynamicsModel, Predictions

_STEPS_BEFORE_CHOOSING_A_HEAD = 2


def truncated_normal(key: PRNGKeyArray, shape: Sequence[int]) -> Array:
    """The initial weights of PETS."""
    return jax.random.truncated_normal(key, -2, 2, shape) / (2 * shape[0] ** 0.5)


class VarianceBounds(NamedTuple):
    """Learned, soft bounds on a log variance. Calling it applies them."""

    high: Float[Array, "head value"]
    low: Float[Array, "head value"]

    @classmethod
    def of(cls, heads: int, size: int) -> Self:
        return cls(jnp.full((heads, size), 0.5), jnp.full((heads, size), -10.0))

    def __call__(self, raw: Float[Array, "row head value"]) -> Array:
        high, low = (jnp.broadcast_to(x, raw.shape) for x in self)
        return low + jax.nn.softplus(high - jax.nn.softplus(high - raw) - low)

    def std(self, raw: Array) -> Array:
        """The standard deviation of the bounded log variance, with no logarithm taken."""
        high, low = (jnp.broadcast_to(jnp.exp(x), raw.shape) for x in self)
        return jnp.sqrt(low + high / (1 + high * jnp.exp(-raw)))

    def penalty(self) -> Array:
        """A loss that draws the bounds together."""
        return 0.01 * (self.high.sum() - self.low.sum())


class Member(NamedTuple):
    """One member of the ensemble."""

    # The context encoder: an `MLP`, or None if there is no context.
    encoder: Any
    # The forward model and, with a context, the backward one.
    dynamics: tuple[DynamicsModel, ...]

    def context(self, history: Array) -> Array | None:
        return None if self.encoder is None else self.encoder(history)


class HistoryEncoder(eqx.Module):
    """Shows the user's encoder a flat history as one row of (change of state, action) a step."""

    encoder: CustomEncoder
    steps: int = eqx.field(static=True)
    state_size: int = eqx.field(static=True)

    def __call__(self, history: Array) -> Array:
        halves = jnp.split(history, [self.steps * self.state_size], axis=1)
        rows = jnp.concatenate([x.reshape(len(history), self.steps, -1) for x in halves], axis=-1)
        return self.encoder(rows.reshape(len(history), -1))


class Conditioning(NamedTuple):
    """What one member infers from each row's history."""

    # The context's part of the layer that it joins.
    shift: Array | None
    # The head to predict with, one-hot, if there are several.
    head: Float[Array, "row head"] | None

    def of_head(self, values: Float[Array, "row head value"]) -> Array:
        if self.head is None:
            return values[:, 0]
        return jnp.where(self.head[..., None], values, 0).sum(1)


class Ensemble(eqx.Module):
    """The policy: all that planning needs. The first axis of `members` is the member."""

    members: Member
    bounds: VarianceBounds
    units: Normaliser
    # How many times it has been fitted.
    fits: Array

    @classmethod
    def of(cls, state: PyTree) -> Self:
        """The forward models of an algorithm's state."""
        members, bounds = state.nets.net
        forward_only = members._replace(dynamics=members.dynamics[:1])
        return cls(forward_only, bounds[FORWARD], state.units, state.fits)

    def condition(self, window: Window, key: PRNGKeyArray) -> Conditioning:
        """Every member's context and, as in TMCL, the head that fits the recent steps best."""
        history, heads = self.units.history(window), len(self.bounds.high)

        def of_member(member: Member, key: PRNGKeyArray) -> Conditioning:
            forward = member.dynamics[FORWARD]
            shift = forward.shift(member.context(history))
            if heads == 1:
                return Conditioning(shift, None)
            best = jnp.argmin(self._recent_errors(forward, shift, window), axis=1)
            too_early = window.length < _STEPS_BEFORE_CHOOSING_A_HEAD
            head = jnp.where(too_early, jax.random.randint(key, (), 0, heads), best)
            return Conditioning(shift, jax.nn.one_hot(head, heads, dtype=bool))

        count = len(self.members.dynamics[FORWARD].output.bias)
        return jax.vmap(of_member)(self.members, jax.random.split(key, count))

    def predictions(self, steps: Trajectories, context_steps: int, envs: int) -> Predictions:
        """The errors on these steps, with each one's own history and with another episode's."""
        length = len(steps.valid) // envs
        window = steps.window(jnp.arange(length * envs), context_steps)
        inputs, target = self.units.example(FORWARD, steps.state, steps.action, steps.next_state)

        def error(forward: DynamicsModel, conditioning: Conditioning) -> Array:
            predicted = conditioning.of_head(forward(inputs, conditioning.shift)[0])
            return jnp.mean((predicted - target) ** 2, axis=1)

        own = self.condition(window, jax.random.key(0))
        swapped = jax.tree.map(lambda x: jnp.roll(x, length, axis=1), own)
        forwards, first_member = (
            self.members.dynamics[FORWARD],
            jax.tree.map(lambda x: x[0], self.members),
        )
        found = Predictions(
            error=jax.vmap(error)(forwards, own).mean(0),
            swapped_error=jax.vmap(error)(forwards, swapped).mean(0),
            context=first_member.context(self.units.history(window)),
        )
        return jax.tree.map(lambda x: x.reshape(envs, length, *x.shape[1:]).swapaxes(0, 1), found)

    def _recent_errors(self, forward: DynamicsModel, shift: Array | None, window: Window) -> Array:
        """Each head's squared error over the window, in the state's own units."""

        def of_step(state: Array, action: Array, next_state: Array) -> Array:
            inputs, target = self.units.example(FORWARD, state, action, next_state)
            gap = forward(inputs, shift)[0] - target[:, None]
            return jnp.sum((gap * self.units.targets[FORWARD].spread[None, None]) ** 2, axis=-1)

        states, steps = window.states, window.actions.shape[1]
        errors = jax.vmap(of_step, 1, 1)(states[:, :-1], window.actions, states[:, 1:])
        recent = jnp.arange(steps, 0, -1)[None] <= window.length[:, None]
        return errors.sum(1, where=recent[..., None])
