"""What an algorithm of your own is made of. These names are as stable as those of `fulltilt`."""

from fulltilt.core.algorithm import Algorithm, FromReplay, FromRollout, Plan, Task
from fulltilt.core.experience import Rollout, TimeStep, Transitions
from fulltilt.core.settings import Setting
from fulltilt.nets.mlp import MLP
from fulltilt.optim.train_state import Trained, track

__all__ = [
    "MLP",
    "Algorithm",
    "FromReplay",
    "FromRollout",
    "Plan",
    "Rollout",
    "Setting",
    "Task",
    "TimeStep",
    "Trained",
    "Transitions",
    "track",
]
