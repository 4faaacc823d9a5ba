"""The environments and the policies of `cluster.py`."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium as gym
import jax
import numpy as np

import fulltilt as ft
from fulltilt.extend import Setting

STEP_WAIT = 0.001
Wait = Annotated[float, Setting("The seconds that a call of the policy takes.")]


class Recall(gym.Env):
    """Shows one of four cues, then nothing for three steps, and then asks for it.

    A policy with no memory earns 0.25, and a perfect one 1.
    """

    observation_space = gym.spaces.Box(0, 1, (5,), np.float32)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, wait: float = STEP_WAIT) -> None:
        self.wait = wait

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(4), 4
        return np.eye(5, dtype=np.float32)[self.cue], {}

    def step(self, action: int) -> tuple:
        time.sleep(self.wait)
        self.left -= 1
        seen, answered = np.eye(5, dtype=np.float32)[4] * (self.left == 0), self.left < 0
        return seen, float(answered and action == self.cue), answered, False, {}


def _after_a_wait(action: jax.Array, seconds: float) -> jax.Array:
    """As on an accelerator, a call takes the same time whatever its batch, and no CPU."""

    def wait(action: np.ndarray) -> np.ndarray:
        time.sleep(seconds)
        return action

    return jax.pure_callback(wait, action, action)


@dataclass(frozen=True, kw_only=True)
class WaitingVTrace(ft.VTrace):
    wait: Wait = 0.0

    def act(self, *arguments: Any) -> tuple:
        action, *rest = super().act(*arguments)
        return _after_a_wait(action, self.wait), *rest


@dataclass(frozen=True, kw_only=True)
class WaitingR2D2(ft.R2D2):
    wait: Wait = 0.0

    def act(self, *arguments: Any) -> tuple:
        action, *rest = super().act(*arguments)
        return _after_a_wait(action, self.wait), *rest
