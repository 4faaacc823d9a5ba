"""A pole balanced on a cart (Barto, Sutton and Anderson, 1983)."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from fulltilt.envs.classic_control.base import Port

GRAVITY, PUSH, DT = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
TRACK_LIMIT, ANGLE_LIMIT = 2.4, math.radians(12)


class CartPole(Port):
    start_low, start_high = (-0.05,) * 4, (0.05,) * 4

    def advance(self, state: Array, action: Array) -> tuple[Array, ArrayLike, ArrayLike]:
        _, speed, angle, angular_velocity = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        lever = POLE_MASS * HALF_LENGTH / TOTAL_MASS
        drive = jnp.where(action == 1, PUSH, -PUSH) / TOTAL_MASS + lever * angular_velocity**2 * sin
        angular_acceleration = (GRAVITY * sin - cos * drive) / (
            HALF_LENGTH * 4 / 3 - lever * cos**2
        )
        state += DT * jnp.stack(
            [
                speed,
                drive - lever * angular_acceleration * cos,
                angular_velocity,
                angular_acceleration,
            ]
        )
        return state, 1.0, (jnp.abs(state[0]) > TRACK_LIMIT) | (jnp.abs(state[2]) > ANGLE_LIMIT)
