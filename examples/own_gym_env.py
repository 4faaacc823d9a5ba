"""A Gymnasium environment of one's own: keep a leaking tank half full."""

from typing import Any

import gymnasium as gym
import numpy as np

import fulltilt as ft


class Tank(gym.Env):
    observation_space = gym.spaces.Box(0.0, 1.0, (1,))
    # Litres a step. The policy gives actions in these units.
    action_space = gym.spaces.Box(0.0, 30.0, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        # With all randomness drawn from np_random, a resumed run is exact.
        super().reset(seed=seed)
        self.level = self.np_random.uniform(size=1)
        return self.level.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.level = np.clip(0.7 * self.level + action / 100, 0, 1)
        return self.level.astype(np.float32), -abs(self.level.item() - 0.5), False, False, {}


gym.register("Tank-v0", Tank, max_episode_steps=20)

algo = ft.TD3(hidden=(32, 32), batch_size=64, gamma=0.5)
run = ft.train(algo, "Tank-v0", steps=4_000, eval_every=0)
inflow = run.policy([0.5]).item()
print(f"Half full, it lets in {inflow:.1f} litres, and 15 leak out")
