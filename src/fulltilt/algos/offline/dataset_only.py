"""What algorithms share that learn from a dataset alone, some of them in two stages."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from fulltilt.algos.common.off_policy import OffPolicySettings, replay_plan
from fulltilt.extend import Count, InputError, Plan, Stage, Task, TransitionSampler


@dataclass(frozen=True, kw_only=True)
class DatasetOnlySettings(OffPolicySettings):
    """As a class's first base, this takes away the settings that only an environment needs."""

    needs_dataset = True

    normalise_observations: ClassVar[bool] = False  # type: ignore[misc]
    normalise_rewards: ClassVar[bool] = False  # type: ignore[misc]
    buffer_size: ClassVar[int] = 0  # type: ignore[misc]
    learning_starts: ClassVar[int] = 0  # type: ignore[misc]
    updates_per_step: ClassVar[float] = 1.0  # type: ignore[misc]
    num_envs: ClassVar[int] = 1  # type: ignore[misc]
    rollout_length: ClassVar[int] = 1  # type: ignore[misc]
    noise_hold_steps: ClassVar[int] = 1  # type: ignore[misc]
    hindsight: ClassVar[bool] = False  # type: ignore[misc]
    hindsight_goals: ClassVar[int] = 4  # type: ignore[misc]
    hindsight_strategy: ClassVar[Any] = "future"  # type: ignore[misc]


@dataclass(frozen=True, kw_only=True)
class TwoStageSettings(DatasetOnlySettings):
    """A model of the log is fitted first, and is then held fixed while the policy learns."""

    model_steps: Annotated[
        int | None,
        Count("The first updates, which fit the model (default: 1/4 of all, up to 50,000).", 1),
    ] = None

    def for_task(self, task: Task) -> Self:
        if self.model_steps is None:
            return dataclasses.replace(self, model_steps=min(max(task.steps // 4, 1), 50_000))
        if self.model_steps >= task.steps:
            raise InputError(
                f"model_steps is {self.model_steps:,} of the run's {task.steps:,} updates, so the "
                "policy would never learn. Lower it, or raise steps."
            )
        return self


def two_stage_plan(algo: TwoStageSettings, fit_model: Callable, update: Callable) -> Plan:
    plan, steps = replay_plan(algo, update), algo.model_steps or 1
    first = Stage(fit_model, TransitionSampler(algo.batch_size, algo.gamma), stop=steps)
    second = dataclasses.replace(plan.stages[0].to_stage(), start=steps)
    return dataclasses.replace(plan, stages=(first, second))
