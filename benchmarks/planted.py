"""Pendulums that are slow in known ways. Name one as `planted:Waiting-v0`."""

import time

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

STEP_SECONDS, RESET_SECONDS = 0.002, 0.4


class Waiting(PendulumEnv):
    def step(self, action: object) -> tuple:
        time.sleep(STEP_SECONDS)
        return super().step(action)


class Computing(PendulumEnv):
    def step(self, action: object) -> tuple:
        end = time.thread_time() + STEP_SECONDS
        while time.thread_time() < end:
            pass
        return super().step(action)


class SlowResets(PendulumEnv):
    def reset(self, **arguments: object) -> tuple:
        time.sleep(RESET_SECONDS)
        return super().reset(**arguments)


class Recompiling(PendulumEnv):
    def step(self, action: object) -> tuple:
        import jax

        return super().step(jax.device_get(jax.jit(lambda torque: 1.0 * torque)(action)))


for kind in (Waiting, Computing, SlowResets, Recompiling):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=200)
