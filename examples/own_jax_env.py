"""An environment written in JAX, which trains in the fused loop: steer a point to the origin."""

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax import Array

import fulltilt as ft


class Homing(ft.JaxEnv):
    observation_space = spaces.Box(-10.0, 10.0, (2,))
    action_space = spaces.Box(-0.2, 0.2, (2,))
    max_episode_steps = 40

    def reset(self, key: Array) -> tuple[Array, Array]:
        position = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return position, position

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array, Array]:
        position = state + action + 0.01 * jax.random.normal(key, (2,))
        distance = jnp.linalg.norm(position)
        return position, position, -distance, distance < 0.1


run = ft.train(ft.PPO(num_envs=8, rollout_length=128), Homing(), steps=30_000)
result = ft.evaluate(run, Homing(), episodes=50)
print(f"Mean return {result.mean:.2f}")
