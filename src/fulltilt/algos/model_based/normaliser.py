"""From states and actions to a dynamics model's standardised inputs and targets, and back."""

from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from fulltilt.algos.model_based.history import Trajectories, Window
from fulltilt.extend import ActionSpec, Planning

FORWARD, BACKWARD = range(2)


class Moments(NamedTuple):
    """The mean and the standard deviation of each column. Calling it standardises rows."""

    mean: Array
    spread: Array

    @classmethod
    def of(cls, rows: Float[Array, "row value"], valid: Bool[Array, " row"]) -> Self:
        return cls(rows.mean(0, where=valid[:, None]), rows.std(0, where=valid[:, None]))

    def __call__(self, rows: Array) -> Array:
        # What never varied has only rounding for a standard deviation, and may vary later.
        varied = self.spread > 1e-6 * abs(self.mean) + 1e-10
        return (rows - self.mean[None]) * (1 / jnp.where(varied, self.spread, 1))[None]

    def unnormalise(self, rows: Array) -> Array:
        return self.mean[None] + self.spread[None] * rows


def state_features(planning: Planning, state: Array) -> Array:
    """The state without its ignored values, and with each angle as a sine and a cosine."""
    if not (planning.ignored or planning.angles):
        return state
    plain = np.delete(np.arange(state.shape[1]), np.array(planning.ignored + planning.angles))
    angles = state[:, np.array(planning.angles, int)]
    return jnp.concatenate([state[:, plain], jnp.sin(angles), jnp.cos(angles)], axis=1)


def prediction_origin(planning: Planning, state: Array) -> Array:
    """What a prediction is added to: the state, or 0 for values that are predicted outright."""
    if not planning.absolute:
        return state
    return jnp.where(np.isin(np.arange(state.shape[1]), planning.absolute)[None], 0, state)


class Normaliser(eqx.Module):
    """The statistics of all the steps so far."""

    features: Moments
    action: Moments
    # The forward model's and the backward model's.
    targets: tuple[Moments, Moments]
    past_actions: Moments
    planning: Planning = eqx.field(static=True)
    actions: ActionSpec = eqx.field(static=True)

    @classmethod
    def of(cls, planning: Planning, actions: ActionSpec, steps: Trajectories, history: int) -> Self:
        state, next_state, slots = steps.state, steps.next_state, jnp.arange(len(steps.valid))
        columns = (
            state_features(planning, state),
            steps.action,
            next_state - prediction_origin(planning, state),
            state - prediction_origin(planning, next_state),
            steps.window(slots, history).history()[1],
        )
        features, action, forward, backward, past = (Moments.of(x, steps.valid) for x in columns)
        return cls(features, action, (forward, backward), past, planning, actions)

    def inputs(self, state: Array, action: Array) -> Array:
        features = self.features(state_features(self.planning, state))
        return jnp.concatenate([features, self.action(action)], axis=1)

    def example(
        self, direction: int, state: Array, action: Array, next_state: Array
    ) -> tuple[Array, Array]:
        """The inputs and the target of the `FORWARD` model, or of the `BACKWARD` one."""
        start, end = (next_state, state) if direction == BACKWARD else (state, next_state)
        target = self.targets[direction](end - prediction_origin(self.planning, start))
        return self.inputs(start, action), target

    def next_state(self, state: Array, predicted: Array) -> Array:
        origin = prediction_origin(self.planning, state)
        return origin + self.targets[FORWARD].unnormalise(predicted)

    def history(self, window: Window) -> Array:
        """The context encoder's input."""
        changes, actions = window.history()
        return jnp.concatenate([changes, self.past_actions(actions)], axis=1)
