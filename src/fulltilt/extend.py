"""What algorithms are made of: your own, and the built-in ones.

These names are as stable as those of `fulltilt`.
"""

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.experience import (
    BufferContents,
    EpisodeWindows,
    Rollout,
    Sequences,
    TimeStep,
    Transitions,
)
from fulltilt.core.plan import BELLMAN_SCALE, PRIORITY, Metrics, Plan, Stage
from fulltilt.core.settings import Setting
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.nets.mlp import MLP
from fulltilt.optim.train_state import Trained, track
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.samplers.base import Sampler
from fulltilt.samplers.episodes import EpisodeSampler
from fulltilt.samplers.rollouts import FromRollout, RolloutSampler
from fulltilt.samplers.sequences import SequenceSampler
from fulltilt.samplers.transitions import FromReplay, TransitionSampler
from fulltilt.samplers.whole_buffer import WholeBufferSampler

__all__ = [
    "BELLMAN_SCALE",
    "MLP",
    "PRIORITY",
    "Algorithm",
    "BufferContents",
    "EpisodeSampler",
    "EpisodeWindows",
    "FromReplay",
    "FromRollout",
    "Metrics",
    "Plan",
    "ReplayBuffer",
    "Rollout",
    "RolloutSampler",
    "Sampler",
    "SequenceSampler",
    "Sequences",
    "Setting",
    "Stage",
    "StepSpec",
    "Steps",
    "Task",
    "TimeStep",
    "Trained",
    "TransitionSampler",
    "Transitions",
    "WholeBufferSampler",
    "track",
]
