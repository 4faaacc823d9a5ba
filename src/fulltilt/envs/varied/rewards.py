"""Rewards of (state, action, next state), for NumPy or JAX arrays with any leading axes."""

from typing import Any


def _effort(action: Any) -> Any:
    return (action * action).sum(-1)


def pendulum(state: Any, action: Any, after: Any) -> Any:
    angle = state.__array_namespace__().atan2(state[..., 1], state[..., 0])
    return -(angle**2 + 0.1 * state[..., 2] ** 2 + 0.001 * _effort(action))


def half_cheetah(state: Any, action: Any, after: Any) -> Any:
    return after[..., 0] - 0.1 * _effort(action)


def ant(state: Any, action: Any, after: Any) -> Any:
    return after[..., 0] - 0.005 * _effort(action) + 0.05


def crippled_ant(state: Any, action: Any, after: Any) -> Any:
    return (after[..., 38] - state[..., 38]) / 0.05 + 0.05


def hopper(state: Any, action: Any, after: Any) -> Any:
    return after[..., 5] + 1 - 0.001 * _effort(action)


def humanoid(state: Any, action: Any, after: Any) -> Any:
    upright = (after[..., 0] >= 1) & (after[..., 0] <= 2)
    return 0.25 / 0.015 * state[..., 22] - 0.016 * _effort(action) + 5 * upright


def released_humanoid(state: Any, action: Any, after: Any) -> Any:
    """As CaDM, TMCL and RIA planned with it. It takes part of a quaternion for the height."""
    upright = (state[..., 1] > 1) & (state[..., 1] < 2)
    return 0.25 / 0.015 * state[..., 22] - 0.1 * _effort(action) + 5 * upright


def swimmer(state: Any, action: Any, after: Any) -> Any:
    return after[..., 0] - 0.0001 * _effort(action)
