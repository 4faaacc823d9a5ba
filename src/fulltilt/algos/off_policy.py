"""The settings and the plan that algorithms with one stage on replay share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

from jaxtyping import PRNGKeyArray

from fulltilt.core import settings
from fulltilt.core.algorithm import Algorithm, FromReplay, Metrics, Plan
from fulltilt.core.experience import Transitions

NStep = Annotated[int, settings.Setting("Rewards summed before bootstrapping.", low=1, high=100)]


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Algorithm):
    hidden: settings.Hidden = (256, 256)
    batch_size: settings.BatchSize = 256
    learning_rate: settings.LearningRate = 3e-4
    gamma: settings.Gamma = 0.99
    n_step: NStep = 1
    buffer_size: settings.BufferSize = 1_000_000
    learning_starts: settings.LearningStarts = 1_000
    updates_per_step: settings.UpdatesPerStep = 1.0
    num_envs: settings.NumEnvs = 1
    rollout_length: settings.RolloutLength = 1

    def plan(self) -> Plan:
        stage = FromReplay(
            self.update, self.batch_size, self.gamma, self.updates_per_step, self.n_step
        )
        return Plan(
            stages=(stage,),
            num_envs=self.num_envs,
            rollout_length=self.rollout_length,
            buffer_size=self.buffer_size,
            learning_starts=self.learning_starts,
            random_steps=self.learning_starts,
        )

    @abstractmethod
    def update(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """One gradient step."""
