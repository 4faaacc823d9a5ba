"""An environment of your own for a planner: a cart whose motor may be wired backwards."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

import fulltilt as ft


class HiddenMotor(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    # With these two, `evaluate` also plays each test set. It sets `test_set` before a reset.
    test_set = 0
    test_sets: ClassVar = ((-1.5, 1.5),)

    def planner_reward(self, observation: Any, action: Any, next_observation: Any) -> Any:
        """For batches of JAX arrays."""
        return -abs(next_observation[:, 0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        gains = ((-1.0, 1.0), *self.test_sets)[self.test_set]
        # `fulltilt plot` colours the learned contexts by these.
        self.parameters = {"gain": self.np_random.choice(gains)}
        self.position = self.np_random.choice([-1, 1], 1).astype(np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = self.position + np.float32(0.25 * self.parameters["gain"] * action)
        return self.position, -abs(self.position.item()), False, False, {}


gym.register("HiddenMotor-v0", HiddenMotor, max_episode_steps=20)

if __name__ == "__main__":
    algo = ft.RIA(horizon=3, iterations=4, updates_per_iteration=300)
    print(ft.evaluate(ft.train(algo, "HiddenMotor-v0")))
