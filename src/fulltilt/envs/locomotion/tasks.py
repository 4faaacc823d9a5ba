"""The observations, rewards and endings of the v5 tasks, as array operations on a whole batch.

The constants are the defaults of Gymnasium's own classes, to which a test holds each task.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

# From the name of an array of `mujoco.MjData` to its values, with a leading axis for the copies.
Data = Mapping[str, np.ndarray]


class Locomotion(ABC):
    """A body that is paid for its speed along x, and charged for its actions.

    Args:
        model: The task's `mujoco.MjModel`.
    """

    # The arrays of `MjData` that it reads.
    fields: ClassVar[tuple[str, ...]] = ("qpos", "qvel")
    speed_weight: ClassVar[float] = 1.0
    control_weight: ClassVar[float]
    healthy_reward: ClassVar[float] = 1.0

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def observation(self, data: Data) -> np.ndarray: ...

    def position(self, data: Data) -> np.ndarray:
        return data["qpos"][:, 0]

    def is_healthy(self, data: Data) -> np.ndarray:
        """An episode terminates where this is False."""
        return np.ones(len(data["qpos"]), bool)

    def cost(self, data: Data, action: np.ndarray) -> np.ndarray:
        return self.control_weight * _sum_of_squares(action)


class HalfCheetah(Locomotion):
    control_weight, healthy_reward = 0.1, 0.0

    def observation(self, data: Data) -> np.ndarray:
        return _joined(data["qpos"][:, 1:], data["qvel"])


class Swimmer(Locomotion):
    control_weight, healthy_reward = 1e-4, 0.0

    def observation(self, data: Data) -> np.ndarray:
        return _joined(data["qpos"][:, 2:], data["qvel"])


class Walker2d(Locomotion):
    control_weight = 1e-3

    def observation(self, data: Data) -> np.ndarray:
        return _joined(data["qpos"][:, 1:], data["qvel"].clip(-10, 10))

    def is_healthy(self, data: Data) -> np.ndarray:
        height, angle = data["qpos"][:, 1], data["qpos"][:, 2]
        return (height > 0.8) & (height < 2) & (np.abs(angle) < 1)


class Hopper(Walker2d):
    def is_healthy(self, data: Data) -> np.ndarray:
        height, angle = data["qpos"][:, 1], data["qpos"][:, 2]
        in_range = (np.abs(_joined(data["qpos"][:, 2:], data["qvel"])) < 100).all(1)
        return in_range & (height > 0.7) & (np.abs(angle) < 0.2)


class Ant(Locomotion):
    fields = ("qpos", "qvel", "xpos", "cfrc_ext")
    control_weight = 0.5

    def observation(self, data: Data) -> np.ndarray:
        return _joined(data["qpos"][:, 2:], data["qvel"], data["cfrc_ext"][:, 1:].clip(-1, 1))

    def position(self, data: Data) -> np.ndarray:
        """Of the torso, which is body 1."""
        return data["xpos"][:, 1, 0]

    def is_healthy(self, data: Data) -> np.ndarray:
        height = data["qpos"][:, 2]
        finite = np.isfinite(_joined(data["qpos"], data["qvel"])).all(1)
        return finite & (height >= 0.2) & (height <= 1)

    def cost(self, data: Data, action: np.ndarray) -> np.ndarray:
        return super().cost(data, action) + 5e-4 * _sum_of_squares(data["cfrc_ext"].clip(-1, 1))


class Humanoid(Locomotion):
    fields = ("qpos", "qvel", "xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    speed_weight, control_weight, healthy_reward = 1.25, 0.1, 5.0

    def observation(self, data: Data) -> np.ndarray:
        # Body 0 is the world, and the first six degrees of freedom have no actuators.
        return _joined(
            data["qpos"][:, 2:],
            data["qvel"],
            data["cinert"][:, 1:],
            data["cvel"][:, 1:],
            data["qfrc_actuator"][:, 6:],
            data["cfrc_ext"][:, 1:],
        )

    def position(self, data: Data) -> np.ndarray:
        """Of the centre of mass."""
        mass = self.model.body_mass
        return (data["xipos"][..., 0] * mass).sum(1) / mass.sum()

    def is_healthy(self, data: Data) -> np.ndarray:
        height = data["qpos"][:, 2]
        return (height > 1) & (height < 2)

    def cost(self, data: Data, action: np.ndarray) -> np.ndarray:
        contact = np.minimum(5e-7 * _sum_of_squares(data["cfrc_ext"]), 10)
        return super().cost(data, action.astype(np.float64)) + contact


# Matched by entry point, so that another class registered under one of these ids is never swapped.
_TASKS: dict[str, type[Locomotion]] = {
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": HalfCheetah,
    "gymnasium.envs.mujoco.swimmer_v5:SwimmerEnv": Swimmer,
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": Walker2d,
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": Hopper,
    "gymnasium.envs.mujoco.ant_v5:AntEnv": Ant,
    "gymnasium.envs.mujoco.humanoid_v5:HumanoidEnv": Humanoid,
}


def task_of(spec: gym.envs.registration.EnvSpec | None) -> type[Locomotion] | None:
    """The task of an environment from `gym.make`, if there is one and nothing was changed."""
    if spec is None or spec.kwargs or spec.additional_wrappers:
        return None
    return _TASKS.get(spec.entry_point) if isinstance(spec.entry_point, str) else None


def _joined(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate([x.reshape(len(x), -1) for x in arrays], axis=1)


def _sum_of_squares(array: np.ndarray) -> np.ndarray:
    return np.square(array).reshape(len(array), -1).sum(1)
