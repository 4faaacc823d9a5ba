"""An ensemble of dynamics models, with the units that they work in."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from fulltilt.algos.model_based.windows import Steps, Window
from fulltilt.core.actions import ActionSpec
from fulltilt.core.planning import Planning
from fulltilt.nets.dynamics import Bounds, Dynamics

_STEPS_BEFORE_CHOOSING = 2


class Scale(NamedTuple):
    mean: Array
    spread: Array

    @classmethod
    def of(cls, rows: Float[Array, "row value"], real: Bool[Array, " row"]) -> Self:
        return cls(rows.mean(0, where=real[:, None]), rows.std(0, where=real[:, None]))

    def __call__(self, rows: Array) -> Array:
        # What never varied has only rounding for a spread, and may vary later.
        varied = self.spread > 1e-6 * abs(self.mean) + 1e-10
        return (rows - self.mean[None]) * (1 / jnp.where(varied, self.spread, 1))[None]

    def restore(self, rows: Array) -> Array:
        return self.mean[None] + self.spread[None] * rows


def features_of(planning: Planning, state: Array) -> Array:
    if not (planning.ignored or planning.angles):
        return state
    plain = np.delete(np.arange(state.shape[1]), np.array(planning.ignored + planning.angles))
    angles = state[:, np.array(planning.angles, int)]
    return jnp.concatenate([state[:, plain], jnp.sin(angles), jnp.cos(angles)], axis=1)


def origin_of(planning: Planning, state: Array) -> Array:
    """What a prediction is added to."""
    if not planning.absolute:
        return state
    return jnp.where(np.isin(np.arange(state.shape[1]), planning.absolute)[None], 0, state)


class Units(eqx.Module):
    """Statistics of all the steps so far. A pair is for the forward model and the backward one."""

    features: Scale
    action: Scale
    targets: tuple[Scale, Scale]
    past_actions: Scale
    planning: Planning = eqx.field(static=True)
    actions: ActionSpec = eqx.field(static=True)

    @classmethod
    def of(cls, planning: Planning, actions: ActionSpec, steps: Steps, history: int) -> Self:
        state, after, slots = steps.state, steps.next_state, jnp.arange(len(steps.real))
        columns = (
            features_of(planning, state),
            steps.action,
            after - origin_of(planning, state),
            state - origin_of(planning, after),
            steps.window(slots, history).history()[1],
        )
        features, action, forward, backward, past = (Scale.of(x, steps.real) for x in columns)
        return cls(features, action, (forward, backward), past, planning, actions)

    def inputs(self, state: Array, action: Array) -> Array:
        return jnp.concatenate(
            [self.features(features_of(self.planning, state)), self.action(action)], axis=1
        )

    def example(self, direction: int, state: Array, action: Array, after: Array) -> tuple[Any, Any]:
        """The inputs and the target of the forward model (0), or of the backward one (1)."""
        start, end = (after, state) if direction else (state, after)
        target = self.targets[direction](end - origin_of(self.planning, start))
        return self.inputs(start, action), target

    def next_state(self, state: Array, predicted: Array) -> Array:
        return origin_of(self.planning, state) + self.targets[0].restore(predicted)

    def history(self, window: Window) -> Array:
        changes, actions = window.history()
        return jnp.concatenate([changes, self.past_actions(actions)], axis=1)


class Member(NamedTuple):
    # An `MLP`, if there is a context.
    encoder: Any
    # Forward and, if there is one, backward.
    dynamics: tuple[Dynamics, ...]

    def context(self, history: Array) -> Array | None:
        return None if self.encoder is None else self.encoder(history)


class Belief(NamedTuple):
    """What one member makes of each row's history."""

    shift: Array | None
    # One-hot, if there are several heads.
    head: Float[Array, "row head"] | None

    def of_head(self, values: Float[Array, "row head value"]) -> Array:
        if self.head is None:
            return values[:, 0]
        return jnp.where(self.head[..., None], values, 0).sum(1)


class Model(eqx.Module):
    """All that planning needs. Each array of `members` has the member as its first axis."""

    members: Member
    bounds: Bounds
    units: Units
    fits: Array

    def beliefs(self, window: Window, key: PRNGKeyArray) -> Belief:
        """Of every member."""
        history, heads = self.units.history(window), len(self.bounds.high)

        def of(member: Member, key: PRNGKeyArray) -> Belief:
            forward = member.dynamics[0]
            shift = forward.shift(member.context(history))
            if heads == 1:
                return Belief(shift, None)
            best = jnp.argmin(self._recent_errors(forward, shift, window), axis=1)
            unsure = window.length < _STEPS_BEFORE_CHOOSING
            head = jnp.where(unsure, jax.random.randint(key, (), 0, heads), best)
            return Belief(shift, jax.nn.one_hot(head, heads, dtype=bool))

        count = len(self.members.dynamics[0].output.bias)
        return jax.vmap(of)(self.members, jax.random.split(key, count))

    def _recent_errors(self, forward: Dynamics, shift: Any, window: Window) -> Array:
        """Of each head, in the state's own units."""

        def of(state: Array, action: Array, after: Array) -> Array:
            inputs, target = self.units.example(0, state, action, after)
            gap = forward(inputs, shift)[0] - target[:, None]
            return jnp.sum((gap * self.units.targets[0].spread[None, None]) ** 2, axis=-1)

        states, steps = window.states, window.actions.shape[1]
        errors = jax.vmap(of, 1, 1)(states[:, :-1], window.actions, states[:, 1:])
        recent = jnp.arange(steps, 0, -1)[None] <= window.length[:, None]
        return errors.sum(1, where=recent[..., None])
