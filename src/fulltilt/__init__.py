"""Deep reinforcement learning that keeps the hardware busy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fulltilt.envs import varied as _varied

if TYPE_CHECKING:
    from fulltilt.algos.awac import AWAC as AWAC
    from fulltilt.algos.bc import BC as BC
    from fulltilt.algos.bcq import BCQ as BCQ
    from fulltilt.algos.cadm import CaDM as CaDM
    from fulltilt.algos.calql import CalQL as CalQL
    from fulltilt.algos.cql import CQL as CQL
    from fulltilt.algos.ddpg import DDPG as DDPG
    from fulltilt.algos.dqn import DQN as DQN
    from fulltilt.algos.dt import DT as DT
    from fulltilt.algos.ipg import IPG as IPG
    from fulltilt.algos.iql import IQL as IQL
    from fulltilt.algos.ppo import PPO as PPO
    from fulltilt.algos.qprop import QProp as QProp
    from fulltilt.algos.r2d2 import R2D2 as R2D2
    from fulltilt.algos.rainbow import Rainbow as Rainbow
    from fulltilt.algos.rebrac import ReBRAC as ReBRAC
    from fulltilt.algos.ria import RIA as RIA
    from fulltilt.algos.sac import SAC as SAC
    from fulltilt.algos.stein import Stein as Stein
    from fulltilt.algos.td3 import TD3 as TD3
    from fulltilt.algos.td3bc import TD3BC as TD3BC
    from fulltilt.algos.tmcl import TMCL as TMCL
    from fulltilt.algos.trpo import TRPO as TRPO
    from fulltilt.algos.vmpo import VMPO as VMPO
    from fulltilt.algos.vpg import VPG as VPG
    from fulltilt.algos.vtrace import VTrace as VTrace
    from fulltilt.core.errors import InputError as InputError
    from fulltilt.data.dataset import Dataset as Dataset
    from fulltilt.data.inspection import inspect as inspect
    from fulltilt.diagnosis.api import doctor as doctor
    from fulltilt.engine.api import resume as resume
    from fulltilt.engine.api import train as train
    from fulltilt.envs.jax_env import JaxEnv as JaxEnv
    from fulltilt.groups.api import sweep as sweep
    from fulltilt.groups.group import Group as Group
    from fulltilt.ope.api import estimate as estimate
    from fulltilt.runs.collection import collect as collect
    from fulltilt.runs.export import export as export
    from fulltilt.runs.run import Run as Run
    from fulltilt.runs.run import evaluate as evaluate
    from fulltilt.runs.run import load as load
    from fulltilt.runs.watching import watch as watch

__version__ = "0.1.0"

_varied.register()

# Imported on first use, so that `fulltilt --help` does not load JAX.
_HOMES = {
    "AWAC": "algos.awac",
    "BC": "algos.bc",
    "BCQ": "algos.bcq",
    "CaDM": "algos.cadm",
    "CalQL": "algos.calql",
    "CQL": "algos.cql",
    "DDPG": "algos.ddpg",
    "DQN": "algos.dqn",
    "DT": "algos.dt",
    "IPG": "algos.ipg",
    "IQL": "algos.iql",
    "PPO": "algos.ppo",
    "QProp": "algos.qprop",
    "R2D2": "algos.r2d2",
    "Rainbow": "algos.rainbow",
    "ReBRAC": "algos.rebrac",
    "RIA": "algos.ria",
    "SAC": "algos.sac",
    "Stein": "algos.stein",
    "TD3": "algos.td3",
    "TD3BC": "algos.td3bc",
    "TMCL": "algos.tmcl",
    "TRPO": "algos.trpo",
    "VMPO": "algos.vmpo",
    "VPG": "algos.vpg",
    "VTrace": "algos.vtrace",
    "InputError": "core.errors",
    "Dataset": "data.dataset",
    "inspect": "data.inspection",
    "doctor": "diagnosis.api",
    "resume": "engine.api",
    "train": "engine.api",
    "JaxEnv": "envs.jax_env",
    "sweep": "groups.api",
    "Group": "groups.group",
    "estimate": "ope.api",
    "collect": "runs.collection",
    "export": "runs.export",
    "Run": "runs.run",
    "evaluate": "runs.run",
    "load": "runs.run",
    "watch": "runs.watching",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fulltilt' has no attribute {name!r}")
    return getattr(import_module(f"fulltilt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
