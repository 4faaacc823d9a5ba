"""What algorithms with one stage on replay share: settings, networks, scalers and the plan."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Setting
from fulltilt.nets.encoders.builder import Builder, Encoder
from fulltilt.nets.normalisers import Scaler
from fulltilt.samplers.transitions import FromReplay

NStep = Annotated[int, Setting("Rewards summed before bootstrapping.", low=1, high=100)]


class Scaled(NamedTuple):
    net: Any
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class Sampled(Algorithm):
    """The state has a `scaler`. `update` and `choose` are given what it has scaled."""

    hidden: settings.Hidden = (256, 256)
    batch_size: settings.BatchSize = 256
    learning_rate: settings.LearningRate = 3e-4
    history: settings.History = 1
    scale_observations: settings.ScaleObservations = True
    encoder: Encoder | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder is not None and not callable(self.encoder):
            raise InputError("encoder takes a function of (shape, key) that returns a module.")

    def builder(self, task: Task) -> Builder:
        return Builder(task, self.hidden, self.history, self.encoder)

    def policy(self, state: Any) -> Scaled:
        return Scaled(self.acting_net(state), state.scaler)

    def act(
        self, policy: Scaled, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        step = step._replace(observation=policy.scaler(step.observation))
        return self.choose(policy.net, step, key, explore), memory, ()

    def scaled_update(
        self, state: Any, batch: Transitions, key: PRNGKeyArray
    ) -> tuple[Any, Metrics]:
        return self.update(state, state.scaler.batch(batch), key)

    def acting_net(self, state: Any) -> Any:
        return state.actor.net

    @abstractmethod
    def choose(self, net: Any, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        """The actions."""

    @abstractmethod
    def update(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """One gradient step."""


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Sampled):
    validation_metric = "bellman_error"
    # The optional fields of a batch that `update` reads.
    reads: ClassVar[tuple[str, ...]] = ()

    scale_rewards: Annotated[
        bool, Setting("Divide rewards by their root mean square in the dataset, if there is one.")
    ] = True
    gamma: settings.Gamma = 0.99
    n_step: NStep = 1
    buffer_size: settings.BufferSize = 1_000_000
    learning_starts: settings.LearningStarts = 1_000
    updates_per_step: settings.UpdatesPerStep = 1.0
    num_envs: settings.NumEnvs = 1
    rollout_length: settings.RolloutLength = 1

    def plan(self) -> Plan:
        stage = FromReplay(
            self.scaled_update,
            self.batch_size,
            self.gamma,
            self.updates_per_step,
            n_step=self.n_step,
            **dict.fromkeys(self.reads, True),
        )
        return Plan(
            stages=(stage,),
            num_envs=self.num_envs,
            rollout_length=self.rollout_length,
            buffer_size=self.buffer_size,
            learning_starts=self.learning_starts,
            random_steps=self.learning_starts,
            history=self.history,
        )

    def scaler(self, task: Task) -> Scaler:
        return Scaler.of(
            task, self.history, observations=self.scale_observations, rewards=self.scale_rewards
        )
