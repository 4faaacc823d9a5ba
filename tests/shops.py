"""A user's files, as they might lie in a project's folder."""

import textwrap
from pathlib import Path

SHOP = """
from __future__ import annotations

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from {sibling} import PRICE


@dataclass
class Day:
    number: int = 0


class Inventory(gym.Env):
    '''Pays PRICE * capacity on each of its days, whatever is done.'''

    observation_space = gym.spaces.Box(0, 100, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, capacity=1, days=3, shelf=(1, 1)):
        assert isinstance(shelf, tuple)
        self.capacity, self.days = capacity, days

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = Day()
        return self.observe(), {{}}

    def step(self, action):
        self.day.number += 1
        info = {{"fill_rate": self.day.number / self.capacity}}
        reward = float(PRICE * self.capacity)
        return self.observe(), reward, self.day.number == self.days, False, info

    def observe(self):
        return np.array([self.day.number, self.np_random.random()], np.float32)


class Taxed(gym.RewardWrapper):
    def __init__(self, env, tax=1):
        super().__init__(env)
        self.tax = tax

    def reward(self, reward):
        return reward - self.tax


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def make(**keywords):
    return Inventory(**keywords)


if __name__ == "__main__":
    raise RuntimeError("The script was run.")
"""


def write(folder=".", name="shop", price=10, extra=""):
    """Writes the shop and the module beside it. Returns the shop's path."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    sibling = f"prices_{price}"
    (folder / f"{sibling}.py").write_text(f"PRICE = {price}\n")
    (folder / f"{name}.py").write_text(SHOP.format(sibling=sibling) + textwrap.dedent(extra))
    return folder / f"{name}.py"


def total_reward(env):
    env.reset(seed=0)
    total, over = 0.0, False
    while not over:
        _, reward, terminated, truncated, _ = env.step(0)
        total, over = total + reward, terminated or truncated
    return total
