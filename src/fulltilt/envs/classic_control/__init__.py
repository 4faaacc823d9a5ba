"""JAX ports of Gymnasium's classic control tasks, and of the varied pendulum."""

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from fulltilt.envs.classic_control.acrobot import Acrobot
from fulltilt.envs.classic_control.base import Port
from fulltilt.envs.classic_control.cart_pole import CartPole
from fulltilt.envs.classic_control.mountain_car import ContinuousMountainCar, MountainCar
from fulltilt.envs.classic_control.pendulum import ClassicPendulum
from fulltilt.envs.classic_control.varied_pendulum import VariedPendulum

# Matched by entry point, so that an id which the user registered anew is never swapped.
_PORTS: dict[str, type[Port]] = {
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv": Acrobot,
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": CartPole,
    "gymnasium.envs.classic_control.mountain_car:MountainCarEnv": MountainCar,
    "gymnasium.envs.classic_control.continuous_mountain_car:Continuous_MountainCarEnv": (
        ContinuousMountainCar
    ),
    "gymnasium.envs.classic_control.pendulum:PendulumEnv": ClassicPendulum,
    "fulltilt.envs.varied.pendulum:Pendulum": VariedPendulum,
}


def port_of(
    spec: EnvSpec | None, observation_space: gym.Space, action_space: gym.Space
) -> Port | None:
    """The JAX port of an environment from `gym.make`, if there is one and nothing was changed."""
    if spec is None or spec.kwargs or spec.additional_wrappers:
        return None
    port = _PORTS.get(spec.entry_point) if isinstance(spec.entry_point, str) else None
    return port(observation_space, action_space, spec.max_episode_steps) if port else None
