"""What V-trace, V-MPO and R2D2 share: they learn from unrolls, through an optional LSTM."""

from dataclasses import dataclass

from jaxtyping import PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.extend import LSTMState, NetworkBuilder, RecurrentEncoder, Task


@dataclass(frozen=True, kw_only=True)
class UnrollSettings(settings.CommonSettings):
    hidden: settings.Hidden = (64, 64)
    torso: settings.CNN = "canonical"
    memory: settings.Memory = "none"
    memory_size: settings.MemorySize = 64
    num_envs: settings.NumEnvs = 16
    rollout_length: settings.UnrollLength = 20
    batch_size: settings.UnrollBatchSize = 16
    learning_rate: settings.LearningRate = 3e-3
    anneal_learning_rate: settings.AnnealLearningRate = True
    max_grad_norm: settings.MaxGradNorm = 40.0
    gamma: settings.Gamma = 0.99


def make_trunk(algo: UnrollSettings, task: Task, key: PRNGKeyArray) -> RecurrentEncoder:
    """The layers that all of the algorithm's heads share."""
    networks = NetworkBuilder(task, algo.hidden, encoder=algo.encoder, cnn=algo.torso)
    return RecurrentEncoder(networks, algo.memory_size if algo.memory == "lstm" else 0, key)


def initial_memory(algo: UnrollSettings, count: int) -> LSTMState | tuple[()]:
    return LSTMState.empty(count, algo.memory_size) if algo.memory == "lstm" else ()
