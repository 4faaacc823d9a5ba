"""A pendulum of unknown mass and length, which starts hanging down."""

import math
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv

from fulltilt.envs.varied import rewards
from fulltilt.envs.varied.drawn import VariedEnv

SIZES = tuple(percent / 100 for percent in range(75, 126, 5))
START_LOW, START_HIGH = (7 * math.pi / 8, -0.2), (9 * math.pi / 8, 0.2)
_DT, _MAX_ANGULAR_VELOCITY = 0.05, 8.0


def advance(state: Any, action: Any) -> Any:
    """The next state, with (angle, angular velocity, mass, length) on its last axis."""
    xp = state.__array_namespace__()
    angle, angular_velocity, mass, length = (state[..., i] for i in range(4))
    torque = 2 * xp.clip(action[..., 0], -1, 1)
    angular_velocity = angular_velocity + _DT * (
        15 * xp.sin(angle) / length + 3 * torque / (mass * length**2)
    )
    moved = [
        angle + _DT * angular_velocity,
        xp.clip(angular_velocity, -_MAX_ANGULAR_VELOCITY, _MAX_ANGULAR_VELOCITY),
    ]
    return xp.stack([*moved, mass, length], axis=-1)


def observe(state: Any) -> Any:
    xp = state.__array_namespace__()
    return xp.stack([xp.cos(state[..., 0]), xp.sin(state[..., 0]), state[..., 1]], axis=-1)


class Pendulum(VariedEnv):
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 20}  # type: ignore[misc]
    training_set: ClassVar = {"mass": SIZES, "length": SIZES}
    test_sets: ClassVar = (
        {"mass": (0.2, 0.4), "length": (1.6, 1.8)},
        {"mass": (0.5, 0.7), "length": (1.3, 1.5)},
        {"mass": (1.3, 1.5), "length": (0.5, 0.7)},
        {"mass": (1.6, 1.8), "length": (0.2, 0.4)},
    )
    planner_reward = staticmethod(rewards.pendulum)

    def __init__(self, test_set: int = 0, render_mode: str | None = None) -> None:
        super().__init__(test_set)
        self._renderer, self.render_mode = PendulumEnv(render_mode), render_mode
        self.observation_space = self._renderer.observation_space
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def begin(self) -> np.ndarray:
        start = self.np_random.uniform(START_LOW, START_HIGH)
        self.state = np.array([*start, self.parameters["mass"], self.parameters["length"]])
        return observe(self.state).astype(np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        action = np.clip(action, -1, 1)
        reward, self.state = (
            rewards.pendulum(observe(self.state), action, None),
            advance(self.state, action),
        )
        return observe(self.state).astype(np.float32), float(reward), False, False, {}

    def render(self) -> np.ndarray | None:
        self._renderer.state, self._renderer.last_u = self.state[:2], None
        return self._renderer.render()

    def close(self) -> None:
        self._renderer.close()
