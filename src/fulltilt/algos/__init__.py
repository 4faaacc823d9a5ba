"""One pure file for each algorithm, and their names on the command line."""

from importlib import import_module
from typing import TYPE_CHECKING

from fulltilt.core.errors import InputError, nearest

if TYPE_CHECKING:
    from fulltilt.core.algorithm import Algorithm

# A name is also its module's. Classes are named here so that listing them does not load JAX.
_ALGORITHMS = {
    "sac": ("SAC", "Soft actor-critic. Continuous actions."),
    "td3": ("TD3", "Twin delayed DDPG. Continuous actions."),
    "ddpg": ("DDPG", "Deep deterministic policy gradient. Continuous actions."),
    "dqn": ("DQN", "Deep Q-learning. Discrete actions."),
    "rainbow": ("Rainbow", "DQN with six improvements, for Atari too. Discrete actions."),
    "ppo": ("PPO", "Proximal policy optimisation. Any actions."),
    "vpg": ("VPG", "The vanilla policy gradient. Any actions."),
    "trpo": ("TRPO", "Trust region policy optimisation. Any actions."),
    "qprop": ("QProp", "TRPO guided by an off-policy critic. Continuous actions."),
    "ipg": ("IPG", "A mix of TRPO's gradient and a critic's. Any actions."),
    "stein": ("Stein", "PPO with a Stein control variate. Continuous actions."),
    "vtrace": ("VTrace", "IMPALA's actor-critic, for many workers. Any actions."),
    "vmpo": ("VMPO", "On-policy MPO, for many workers. Any actions."),
    "r2d2": ("R2D2", "Recurrent Q-learning, for many workers. Discrete actions."),
    "ria": ("RIA", "Plans with a model that adapts to unseen dynamics. Continuous actions."),
    "cadm": ("CaDM", "Plans with a context-aware model, or as PETS. Continuous actions."),
    "tmcl": ("TMCL", "Plans with a model of several heads. Continuous actions."),
    "bc": ("BC", "Behaviour cloning, for datasets. Any actions."),
    "td3bc": ("TD3BC", "TD3 with behaviour cloning, for datasets. Continuous actions."),
    "iql": ("IQL", "Implicit Q-learning, for datasets. Continuous actions."),
    "cql": ("CQL", "Conservative Q-learning, for datasets. Any actions."),
    "calql": ("CalQL", "Calibrated CQL, for datasets and fine-tuning. Continuous actions."),
    "awac": ("AWAC", "Advantage-weighted actor-critic, for datasets. Continuous actions."),
    "rebrac": ("ReBRAC", "TD3 regularised towards the log, for datasets. Continuous actions."),
    "bcq": ("BCQ", "Batch-constrained Q-learning, for datasets. Discrete actions."),
    "dt": ("DT", "Decision Transformer, for datasets. Any actions."),
}
CLASSES = {name: entry[0] for name, entry in _ALGORITHMS.items()}
SUMMARIES = {name: entry[1] for name, entry in _ALGORITHMS.items()}

# What Stable-Baselines3, d3rlpy and the papers call some of them.
_FOREIGN = {
    "recurrentppo": "ppo with --memory lstm",
    "ppolstm": "ppo with --memory lstm",
    "doubledqn": "dqn",
    "td3plusbc": "td3bc",
    "discretebc": "bc",
    "discretebcq": "bcq",
    "discretecql": "cql",
    "decisiontransformer": "dt",
    "discretedecisiontransformer": "dt",
    "impala": "vtrace",
    "reinforce": "vpg",
}


def named(name: str) -> "type[Algorithm]":
    key = name.lower().replace("+", "").replace("-", "").replace("_", "")
    if key not in CLASSES:
        raise InputError(
            f"There is no algorithm {name!r}.{_advice(key)} The choices are {', '.join(CLASSES)}."
        )
    return getattr(import_module(f"{__name__}.{key}"), CLASSES[key])


def _advice(key: str) -> str:
    key = key.removesuffix("config")
    ours = _FOREIGN.get(key, key if key in CLASSES else None)
    if ours:
        return f" Use {ours}."
    # Short names are initials, so one that differs by a letter is another algorithm.
    return nearest(key, [x for x in CLASSES if set(x) == set(key) or min(len(key), len(x)) > 4])


def name_of(algo: "Algorithm") -> str:
    """The command-line name, or the full name of a class from outside the package."""
    module, name = type(algo).__module__, type(algo).__qualname__
    key = module.removeprefix(f"{__name__}.")
    return key if module != key and CLASSES.get(key) == name else f"{module}.{name}"
