"""Gymnasium's MuJoCo robots, with changed masses, damping or motors. None of them ends early."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from fulltilt.envs.varied import rewards
from fulltilt.envs.varied.drawn import Choices, VariedEnv

try:
    import mujoco
except ImportError as error:
    raise gym.error.DependencyNotInstalled("Install MuJoCo: pip install mujoco") from error


def _mass_and_damping(*sets: tuple[float, ...]) -> tuple[Choices, ...]:
    return tuple({"mass": values, "damping": values} for values in sets)


class Robot(VariedEnv):
    """A MuJoCo robot with varied physics, whose actions are from -1 to 1.

    A body's mass changes and its inertia does not, as in the papers.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"]}  # type: ignore[misc]
    base: ClassVar[str]
    planner_reward: Any
    planner_hints: ClassVar[Mapping[str, tuple[int, ...]]] = {}

    def __init__(self, test_set: int = 0, render_mode: str | None = None) -> None:
        super().__init__(test_set)
        made: Any = gym.make(self.base, render_mode=render_mode)
        self._robot = made.unwrapped
        self.model, self.data, self.render_mode = self._robot.model, self._robot.data, render_mode
        self.metadata = {**self.metadata, "render_fps": self._robot.metadata["render_fps"]}  # type: ignore[misc]
        self._masses, self._damping = self.model.body_mass.copy(), self.model.dof_damping.copy()
        self._motor_works = np.ones(self.model.nu)
        self._speed = 0.0
        self.action_space = spaces.Box(-1, 1, (self.model.nu,), np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, self.observe().shape, np.float64)

    @abstractmethod
    def observe(self) -> np.ndarray: ...

    def vary(self) -> None:
        """Applies this episode's `parameters` to the model."""
        self.model.body_mass[:] = self._masses * self.parameters.get("mass", 1)
        self.model.dof_damping[:] = self._damping * self.parameters.get("damping", 1)

    def start(self) -> None:
        """Sets the first state, with Gymnasium's own reset noise."""
        self._robot.np_random = self.np_random
        self._robot.reset_model()

    def reward(self, state: np.ndarray, action: np.ndarray, next_state: np.ndarray) -> float:
        return type(self).planner_reward(state, action, next_state)

    def begin(self) -> np.ndarray:
        self.vary()
        mujoco.mj_setConst(self.model, self.data)
        mujoco.mj_resetData(self.model, self.data)
        self.start()
        self._speed = 0.0
        self._observation = self.observe()
        return self._observation.copy()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        action, before, x = (
            np.clip(action, -1, 1) * self._motor_works,
            self._observation,
            self.data.qpos[0],
        )
        self.data.ctrl[:] = action * self.model.actuator_ctrlrange[:, 1]
        mujoco.mj_step(self.model, self.data, self._robot.frame_skip)
        self._speed = (self.data.qpos[0] - x) / self._robot.dt
        self._observation = self.observe()
        return (
            self._observation.copy(),
            float(self.reward(before, action, self._observation)),
            False,
            False,
            {},
        )

    def render(self) -> Any:
        return self._robot.render()

    def close(self) -> None:
        self._robot.close()


class HalfCheetah(Robot):
    base, planner_reward = "HalfCheetah-v5", staticmethod(rewards.half_cheetah)
    planner_hints: ClassVar = {"ignored": (0,), "angles": (2,), "absolute": (0,)}
    training_set: ClassVar = _mass_and_damping((0.75, 0.85, 1.0, 1.15, 1.25))[0]
    test_sets: ClassVar = _mass_and_damping((0.2, 0.3), (0.4, 0.5), (1.5, 1.6), (1.7, 1.8))

    def observe(self) -> np.ndarray:
        return np.concatenate([[self._speed], self.data.qpos[1:], self.data.qvel])

    def start(self) -> None:
        noise = self.np_random.normal(0, 0.001, (2, self.model.nq))
        self._robot.set_state(self._robot.init_qpos + noise[0], noise[1])


class CrippledHalfCheetah(HalfCheetah):
    training_set: ClassVar = {"dead_motor": (0, 1, 2, 3)}
    test_sets: ClassVar = ({"dead_motor": (4, 5)},)

    def vary(self) -> None:
        self._motor_works[:] = np.arange(6) != self.parameters["dead_motor"]


class Ant(Robot):
    base, planner_reward = "Ant-v5", staticmethod(rewards.ant)
    planner_hints: ClassVar = {"ignored": (0,), "absolute": (0,)}
    training_set: ClassVar = {"front_mass": (0.85, 0.9, 0.95, 1.0)}
    test_sets: ClassVar = (
        {"front_mass": (0.2, 0.25, 0.3, 0.35, 0.4)},
        {"front_mass": (0.4, 0.45, 0.5, 0.55, 0.6)},
    )

    def observe(self) -> np.ndarray:
        return np.concatenate([[self._speed], self.data.qpos[2:], self.data.qvel])

    def vary(self) -> None:
        self.model.body_mass[2:8] = self._masses[2:8] * self.parameters["front_mass"]
        self.model.body_mass[8:] = self._masses[8:] / self.parameters["front_mass"]


class CrippledAnt(Robot):
    base, planner_reward = "Ant-v5", staticmethod(rewards.crippled_ant)
    training_set: ClassVar = {"dead_leg": (0, 1, 2)}
    test_sets: ClassVar = ({"dead_leg": (3,)},)

    def observe(self) -> np.ndarray:
        # A step leaves the bodies where they were before its last part.
        mujoco.mj_kinematics(self.model, self.data)
        return np.concatenate(
            [self.data.qpos, self.data.qvel, self.data.xmat[1], self.data.xpos[1]]
        )

    def vary(self) -> None:
        # The last leg's motors come first.
        self._motor_works[:] = np.arange(8) // 2 != (self.parameters["dead_leg"] + 1) % 4


class Hopper(Robot):
    base, planner_reward = "Hopper-v5", staticmethod(rewards.hopper)
    training_set: ClassVar = {"mass": (0.5, 0.75, 1.0, 1.25, 1.5)}
    test_sets: ClassVar = ({"mass": (0.25, 0.375)}, {"mass": (1.75, 2.0)})

    def observe(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[1:], self.data.qvel.clip(-10, 10)])

    def reward(self, state: np.ndarray, action: np.ndarray, next_state: np.ndarray) -> float:
        """Pays the mean speed over the step, where the planner knows only that at its end."""
        return super().reward(state, action, next_state) - next_state[5] + self._speed


class SlimHumanoid(Robot):
    base, planner_reward = "Humanoid-v5", staticmethod(rewards.humanoid)
    training_set: ClassVar = _mass_and_damping((0.8, 0.9, 1.0, 1.15, 1.25))[0]
    test_sets: ClassVar = _mass_and_damping((0.4, 0.5), (0.6, 0.7), (1.5, 1.6), (1.7, 1.8))

    def __init__(self, *, released_planner_reward: bool = False, **arguments: Any) -> None:
        super().__init__(**arguments)
        if released_planner_reward:
            self.planner_reward = rewards.released_humanoid

    def observe(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[2:], self.data.qvel])


class Swimmer(Robot):
    base, planner_reward = "Swimmer-v5", staticmethod(rewards.swimmer)
    training_set: ClassVar = SlimHumanoid.training_set
    test_sets: ClassVar = SlimHumanoid.test_sets

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._viscosity = self.model.opt.viscosity

    def observe(self) -> np.ndarray:
        return np.concatenate([[self._speed], self.data.qpos[2:], self.data.qvel])

    def vary(self) -> None:
        super().vary()
        # Its joints have no damping to change.
        self.model.opt.viscosity = self._viscosity * self.parameters["damping"]
