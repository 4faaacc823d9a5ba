"""Two links with a motor at the elbow, by the equations of Sutton and Barto's book.

Each link has unit mass, length and inertia, and its centre half way along. Those values are
already multiplied out below.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from fulltilt.envs.classic_control.base import Port, wrap

GRAVITY, DT, MAX_ANGULAR_VELOCITIES = 9.8, 0.2, (4 * math.pi, 9 * math.pi)


def _derivatives(state: Array, torque: Array) -> Array:
    shoulder, elbow, shoulder_velocity, elbow_velocity = state
    sin, cos = jnp.sin(elbow), jnp.cos(elbow)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    elbow_load = 0.5 * GRAVITY * jnp.sin(shoulder + elbow)
    coriolis = sin * elbow_velocity * (0.5 * elbow_velocity + shoulder_velocity)
    shoulder_load = 1.5 * GRAVITY * jnp.sin(shoulder) + elbow_load - coriolis
    drive = (
        torque + coupling / inertia * shoulder_load - 0.5 * sin * shoulder_velocity**2 - elbow_load
    )
    elbow_acceleration = drive / (1.25 - coupling**2 / inertia)
    shoulder_acceleration = -(coupling * elbow_acceleration + shoulder_load) / inertia
    return jnp.stack([shoulder_velocity, elbow_velocity, shoulder_acceleration, elbow_acceleration])


class Acrobot(Port):
    start_low, start_high = (-0.1,) * 4, (0.1,) * 4

    def advance(self, state: Array, action: Array) -> tuple[Array, ArrayLike, ArrayLike]:
        torque = action - 1.0
        # One step of the classic Runge-Kutta method.
        slopes = [_derivatives(state, torque)]
        for reach in (DT / 2, DT / 2, DT):
            slopes.append(_derivatives(state + reach * slopes[-1], torque))
        state += DT / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        limit = jnp.array(MAX_ANGULAR_VELOCITIES)
        state = jnp.concatenate([wrap(state[:2]), jnp.clip(state[2:], -limit, limit)])
        raised = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, raised - 1.0, raised

    def observe(self, state: Array) -> Array:
        cos, sin = jnp.cos(state[:2]), jnp.sin(state[:2])
        return jnp.stack([cos[0], sin[0], cos[1], sin[1], state[2], state[3]])
