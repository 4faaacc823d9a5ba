"""A task that needs memory: see one of four cues, wait eight steps, and name it.

From this folder: fulltilt train vtrace cue_recall:CueRecall-v0 --memory lstm --steps 200000
"""

from typing import Any

import gymnasium as gym
import numpy as np

CUES = 4


class CueRecall(gym.Env):
    """The observation has a light for each cue, and one that asks for the answer."""

    observation_space = gym.spaces.Box(0, 1, (CUES + 1,), np.float32)
    action_space = gym.spaces.Discrete(CUES)

    def __init__(self, shortest: int = 8, longest: int = 8) -> None:
        self.delays = (shortest, longest + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(CUES), self.np_random.integers(*self.delays)
        return np.eye(CUES + 1, dtype=np.float32)[self.cue], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        lights, answered = np.zeros(CUES + 1, np.float32), self.left < 0
        lights[CUES] = self.left == 0
        self.left -= 1
        return lights, float(answered and action == self.cue), bool(answered), False, {}


gym.register("CueRecall-v0", CueRecall)
