"""What algorithms that learn from unrolls share: their trunk, and its memory."""

from dataclasses import dataclass
from typing import Annotated, Any

from jaxtyping import PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.settings import Count, Setting
from fulltilt.nets.encoders.builder import Builder, Torso
from fulltilt.nets.recurrent import Cells, Trunk

Unrolls = Annotated[int, Count("Unrolls in each update.", low=1)]
UnrollLength = Annotated[int, Count("Steps in each unroll.", low=1)]


@dataclass(frozen=True, kw_only=True)
class Unrolled(Algorithm):
    hidden: settings.Hidden = (64, 64)
    torso: Annotated[Torso, Setting("The convolutions for images.")] = "canonical"
    memory: settings.Memory = "none"
    memory_size: settings.MemorySize = 64
    num_envs: settings.NumEnvs = 16
    rollout_length: UnrollLength = 20
    batch_size: Unrolls = 16
    learning_rate: settings.LearningRate = 3e-3
    anneal_learning_rate: settings.AnnealLearningRate = True
    max_grad_norm: settings.MaxGradNorm = 40.0
    gamma: settings.Gamma = 0.99

    def trunk(self, task: Task, key: PRNGKeyArray) -> Trunk:
        build = Builder(task, self.hidden, torso=self.torso)
        return Trunk(build, self.memory_size * (self.memory == "lstm"), key)

    def init_memory(self, task: Task, count: int) -> Any:
        return Cells.empty(count, self.memory_size) if self.memory == "lstm" else ()
