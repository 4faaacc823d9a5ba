"""Compiled twins of Gymnasium's classic control tasks, and of the varied pendulum."""

import gymnasium as gym

from fulltilt.envs.classic_control.acrobot import Acrobot
from fulltilt.envs.classic_control.base import Twin
from fulltilt.envs.classic_control.cart_pole import CartPole
from fulltilt.envs.classic_control.mountain_car import ContinuousMountainCar, MountainCar
from fulltilt.envs.classic_control.pendulum import Pendulum
from fulltilt.envs.classic_control.varied_pendulum import VariedPendulum

# Matched by entry point, so that an id which the user registered anew is never swapped.
_TWINS: dict[str, type[Twin]] = {
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv": Acrobot,
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": CartPole,
    "gymnasium.envs.classic_control.mountain_car:MountainCarEnv": MountainCar,
    "gymnasium.envs.classic_control.continuous_mountain_car:Continuous_MountainCarEnv": (
        ContinuousMountainCar
    ),
    "gymnasium.envs.classic_control.pendulum:PendulumEnv": Pendulum,
    "fulltilt.envs.varied.pendulum:Pendulum": VariedPendulum,
}


def twin_of(env: gym.Env) -> Twin | None:
    """The twin of an environment fresh from `gym.make`, if it has one and nothing was changed."""
    spec = env.spec
    if spec is None or spec.kwargs or spec.additional_wrappers:
        return None
    twin = _TWINS.get(spec.entry_point) if isinstance(spec.entry_point, str) else None
    return twin(env.observation_space, env.action_space, spec.max_episode_steps) if twin else None
