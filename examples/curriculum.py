"""A curriculum: a combination lock gains a digit whenever the policy has learned to open it.

Only the whole combination is rewarded. Random play opens a lock of 12 digits once in 16 million
tries, so without the curriculum there would be nothing to learn from.
"""

from typing import Any

import gymnasium as gym
import numpy as np

import fulltilt as ft

COMBINATION = (2, 0, 3, 1, 1, 3, 0, 2, 3, 0, 1, 2)


class Lock(gym.Env):
    """Shows how many digits are left to enter. A wrong one ends the episode."""

    observation_space = gym.spaces.Discrete(len(COMBINATION) + 1)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, digits: int = len(COMBINATION)) -> None:
        self.digits = digits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.left = self.digits
        return self.left, {"digits": self.digits}

    def step(self, action: np.integer) -> tuple[int, float, bool, bool, dict]:
        right = action == COMBINATION[-self.left]
        self.left -= int(right)
        opened = self.left == 0
        return self.left, float(opened), opened or not right, False, {"is_success": opened}


def add_a_digit(metrics: dict[str, float], envs: ft.types.TrainingEnvs) -> None:
    # The level lives in the environments, so a resumed run goes on from it.
    digits = envs.get_attr("digits")[0]
    if metrics.get("info/is_success", 0) > 0.6 and digits < len(COMBINATION):
        envs.set_attr("digits", digits + 1)


# Training starts with one digit. The callback does not change evaluation, which has them all.
run = ft.train(
    ft.PPO(num_envs=16, rollout_length=32, learning_rate=3e-3),
    lambda: Lock(digits=1),
    env=Lock,
    steps=40_000,
    log_every=512,
    info_keys=["digits"],
    callback=add_a_digit,
    quiet=True,
)
success = ft.evaluate(run).info_means()["is_success"]
print(f"It opens the whole lock in {success:.0%} of its tries")
