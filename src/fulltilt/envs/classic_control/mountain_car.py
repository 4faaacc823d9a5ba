"""A car too weak to climb straight out of its valley (Moore, 1990)."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from fulltilt.envs.classic_control.base import Port

LEFT_WALL, RIGHT_WALL, MAX_SPEED, GRAVITY = -1.2, 0.6, 0.07, 0.0025


def _drive(state: Array, push: Array, goal: float) -> tuple[Array, Array]:
    position, speed = state
    speed = jnp.clip(speed + push - GRAVITY * jnp.cos(3 * position), -MAX_SPEED, MAX_SPEED)
    position = jnp.clip(position + speed, LEFT_WALL, RIGHT_WALL)
    speed = jnp.where(position <= LEFT_WALL, jnp.maximum(speed, 0), speed)
    return jnp.stack([position, speed]), (position >= goal) & (speed >= 0)


class MountainCar(Port):
    start_low, start_high = (-0.6, 0.0), (-0.4, 0.0)

    def advance(self, state: Array, action: Array) -> tuple[Array, ArrayLike, ArrayLike]:
        state, arrived = _drive(state, 0.001 * (action - 1), goal=0.5)
        return state, -1.0, arrived


class ContinuousMountainCar(MountainCar):
    def advance(self, state: Array, action: Array) -> tuple[Array, ArrayLike, ArrayLike]:
        state, arrived = _drive(state, 0.0015 * jnp.clip(action[0], -1, 1), goal=0.45)
        return state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived
