"""The varied pendulum, with a last value that names its dynamics, for RIA's true labels."""

import gymnasium as gym
import numpy as np

import fulltilt  # noqa: F401


class Labelled(gym.ObservationWrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("VariedPendulum-v0").unwrapped)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        mass, length = self.env.parameters.values()
        return np.float32([*observation, 1000 * mass + length])


gym.register("Labelled-v0", lambda: Labelled(), max_episode_steps=200)
