"""An environment with a mask, a nested action and a metric, for tests of vector environments."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Doors(gym.Env):
    """One door of three is open, and any other fails an assertion. An episode has 2 to 4 steps.

    It shows (steps so far, the open door), and pays `prize` a step. Short episodes terminate.
    """

    observation_space = spaces.Box(0, 4, (2,), np.float32)
    action_space = spaces.Dict(door=spaces.Discrete(3), knock=spaces.MultiBinary(1))
    prize = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.length = 0, self.np_random.integers(2, 5)
        return self._observe(), self._info()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["door"] == self.open_door
        self.count += 1
        ended = self.count == self.length
        flags = bool(ended and self.length < 4), bool(ended and self.length == 4)
        return self._observe(), self.prize, *flags, self._info()

    def _observe(self):
        self.open_door = self.np_random.integers(3)
        return np.array([self.count, self.open_door], np.float32)

    def _mask(self):
        return np.array([*(np.arange(3) == self.open_door), True, True])

    def _info(self):
        return {"doors": self.count}


class DoorsByMethod(Doors):
    def action_masks(self):
        return self._mask()


class DoorsByInfo(Doors):
    def _info(self):
        return {"doors": self.count, "action_mask": self._mask()}
