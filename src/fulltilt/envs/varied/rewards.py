"""Rewards of (state, action, next state), for NumPy or JAX arrays with any leading axes."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from jax import Array

Values = TypeVar("Values", np.ndarray, "Array")


def _control_cost(action: Values) -> Values:
    return (action * action).sum(-1)


def pendulum(state: Values, action: Values, next_state: Values | None) -> Values:
    angle = state.__array_namespace__().atan2(state[..., 1], state[..., 0])
    return -(angle**2 + 0.1 * state[..., 2] ** 2 + 0.001 * _control_cost(action))


def half_cheetah(state: Values, action: Values, next_state: Values) -> Values:
    return next_state[..., 0] - 0.1 * _control_cost(action)


def ant(state: Values, action: Values, next_state: Values) -> Values:
    return next_state[..., 0] - 0.005 * _control_cost(action) + 0.05


def crippled_ant(state: Values, action: Values, next_state: Values) -> Values:
    return (next_state[..., 38] - state[..., 38]) / 0.05 + 0.05


def hopper(state: Values, action: Values, next_state: Values) -> Values:
    return next_state[..., 5] + 1 - 0.001 * _control_cost(action)


def humanoid(state: Values, action: Values, next_state: Values) -> Values:
    upright = (next_state[..., 0] >= 1) & (next_state[..., 0] <= 2)
    return 0.25 / 0.015 * state[..., 22] - 0.016 * _control_cost(action) + 5 * upright


def released_humanoid(state: Values, action: Values, next_state: Values) -> Values:
    """The reward in CaDM's, TMCL's and RIA's code, which reads a quaternion as the height."""
    upright = (state[..., 1] > 1) & (state[..., 1] < 2)
    return 0.25 / 0.015 * state[..., 22] - 0.1 * _control_cost(action) + 5 * upright


def swimmer(state: Values, action: Values, next_state: Values) -> Values:
    return next_state[..., 0] - 0.0001 * _control_cost(action)
