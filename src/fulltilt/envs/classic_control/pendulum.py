"""A pendulum of unit mass and length, to be swung upright."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from fulltilt.envs.classic_control.base import Port, wrap

GRAVITY, DT, MAX_TORQUE, MAX_ANGULAR_VELOCITY = 10.0, 0.05, 2.0, 8.0


class ClassicPendulum(Port):
    start_low, start_high = (-math.pi, -1.0), (math.pi, 1.0)

    def advance(self, state: Array, action: Array) -> tuple[Array, ArrayLike, ArrayLike]:
        angle, angular_velocity = state
        torque = jnp.clip(action[0], -MAX_TORQUE, MAX_TORQUE)
        cost = wrap(angle) ** 2 + 0.1 * angular_velocity**2 + 0.001 * torque**2
        angular_velocity += DT * (1.5 * GRAVITY * jnp.sin(angle) + 3 * torque)
        angular_velocity = jnp.clip(angular_velocity, -MAX_ANGULAR_VELOCITY, MAX_ANGULAR_VELOCITY)
        return jnp.stack([angle + DT * angular_velocity, angular_velocity]), -cost, False

    def observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])
