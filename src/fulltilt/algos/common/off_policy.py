"""What algorithms that learn from sampled transitions share: settings, the plan and scaling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from jaxtyping import Array

from fulltilt.algos.common import settings
from fulltilt.extend import (
    Count,
    FromReplay,
    Hindsight,
    InputError,
    NetworkBuilder,
    Plan,
    Scaler,
    Setting,
    Task,
)

Net = TypeVar("Net")


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(settings.CommonSettings):
    validation_metric = "bellman_error"

    hidden: settings.Hidden = (256, 256)
    batch_size: settings.BatchSize = 256
    learning_rate: settings.LearningRate = 3e-4
    history: settings.History = 1
    scale_observations: settings.ScaleObservations = True
    scale_rewards: Annotated[
        bool, Setting("Divide rewards by their root mean square in the dataset, if there is one.")
    ] = True
    gamma: settings.Gamma = 0.99
    n_step: settings.NStep = 1
    buffer_size: settings.BufferSize = 1_000_000
    learning_starts: settings.LearningStarts = 1_000
    updates_per_step: settings.UpdatesPerStep = 1.0
    num_envs: settings.NumEnvs = 1
    rollout_length: settings.RolloutLength = 1
    noise_hold_steps: settings.NoiseHoldSteps = 1
    hindsight: Annotated[
        bool, Setting("Hindsight replay: also learn from the goals that episodes did achieve.")
    ] = False
    hindsight_goals: Annotated[
        int,
        Count(
            "Transitions with a new goal, for each one that keeps its own.",
            low=1,
        ),
    ] = 4
    hindsight_strategy: Annotated[
        Literal["future", "final", "episode"],
        Setting(
            "The steps of the same episode that new goals come from.",
        ),
    ] = "future"


class Scaled(NamedTuple, Generic[Net]):
    """A network, with the scaler that its observations go through. It is called as the network."""

    net: Net
    scaler: Scaler

    def __call__(self, observation: Array, *rest: Any) -> Any:
        return self.net(self.scaler(observation), *rest)  # type: ignore[operator]


def replay_plan(algo: OffPolicySettings, update: Callable, **batch_options: bool) -> Plan:
    """One stage on sampled transitions. `batch_options` go to `FromReplay`."""
    stage = FromReplay(
        update, algo.batch_size, algo.gamma, algo.updates_per_step, algo.n_step, **batch_options
    )
    hindsight = Hindsight(algo.hindsight_goals, algo.hindsight_strategy)
    if hindsight != Hindsight() and not algo.hindsight:
        raise InputError(
            "hindsight_goals and hindsight_strategy are for hindsight replay. Set hindsight too."
        )
    return Plan(
        stages=(stage,),
        num_envs=algo.num_envs,
        rollout_length=algo.rollout_length,
        buffer_size=algo.buffer_size,
        learning_starts=algo.learning_starts,
        random_steps=algo.learning_starts,
        history=algo.history,
        hindsight=hindsight if algo.hindsight else None,
        noise_hold_steps=algo.noise_hold_steps,
    )


def make_networks(algo: OffPolicySettings, task: Task) -> NetworkBuilder:
    return NetworkBuilder(task, algo.hidden, algo.history, algo.encoder)


def make_scaler(algo: OffPolicySettings, task: Task) -> Scaler:
    return Scaler.of(
        task, algo.history, observations=algo.scale_observations, rewards=algo.scale_rewards
    )
