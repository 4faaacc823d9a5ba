"""One pure file for each algorithm, and their names on the command line."""

from importlib import import_module
from typing import TYPE_CHECKING

from fulltilt.core.errors import InputError, nearest

if TYPE_CHECKING:
    from fulltilt.core.algorithm import Algorithm

# A name is also its module's. Classes are named here so that listing them does not load JAX.
CLASSES = {"sac": "SAC", "td3": "TD3", "ddpg": "DDPG", "dqn": "DQN", "ppo": "PPO", "td3bc": "TD3BC"}
SUMMARIES = {
    "sac": "Soft actor-critic. Continuous actions.",
    "td3": "Twin delayed DDPG. Continuous actions.",
    "ddpg": "Deep deterministic policy gradient. Continuous actions.",
    "dqn": "Deep Q-learning. Discrete actions.",
    "ppo": "Proximal policy optimisation. Continuous, discrete or multi-discrete actions.",
    "td3bc": "TD3 with behaviour cloning, for datasets. Continuous actions.",
}


def named(name: str) -> "type[Algorithm]":
    key = name.lower().replace("+", "").replace("-", "").replace("_", "")
    if key not in CLASSES:
        raise InputError(
            f"There is no algorithm {name!r}.{nearest(name, CLASSES)} "
            f"The choices are {', '.join(CLASSES)}."
        )
    return getattr(import_module(f"{__name__}.{key}"), CLASSES[key])


def name_of(algo: "Algorithm") -> str:
    """The command-line name, or the full name of a class from outside the package."""
    module, name = type(algo).__module__, type(algo).__qualname__
    key = module.removeprefix(f"{__name__}.")
    return key if module != key and CLASSES.get(key) == name else f"{module}.{name}"
