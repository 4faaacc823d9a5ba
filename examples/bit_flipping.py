"""Hindsight replay on bit flipping (Andrychowicz et al., 2017, arXiv:1707.01495).

The agent flips one of 15 bits a step, and must make a given pattern within 15 steps. It is paid -1
until it does. Random play almost never succeeds, so without hindsight there is no signal.

Run it with: python examples/bit_flipping.py
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import fulltilt as ft


class BitFlipping(gym.Env):
    def __init__(self, bits: int = 15) -> None:
        self.bits = bits
        pattern = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=pattern, desired_goal=pattern)
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        solved = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.observe(), reward, solved, self.steps == self.bits, {"is_success": solved}

    def observe(self) -> dict:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    # Hindsight calls these two on whole batches of goals, hence `axis=-1`.

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
        return np.where((achieved == desired).all(axis=-1), 0.0, -1.0)

    def compute_terminated(
        self, achieved: np.ndarray, desired: np.ndarray, info: object
    ) -> np.ndarray:
        return (achieved == desired).all(axis=-1)


def main(steps: int = 40_000) -> None:
    for hindsight in (True, False):
        algo = ft.DQN(hindsight=hindsight, hidden=(256,), n_step=1, gamma=0.9)
        run = ft.train(algo, BitFlipping, steps=steps, quiet=True)
        solved = np.mean(ft.evaluate(run, episodes=100).info["is_success"])
        print(f"hindsight={hindsight}: {solved:.0%} solved")


if __name__ == "__main__":
    main()
