"""Counting steps and updates. The same arithmetic runs on the host and in compiled code."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from fulltilt.core.algorithm import FromAll, FromReplay, FromRollout, FromSequences, Plan
from fulltilt.core.errors import InputError
from fulltilt.core.settings import LARGEST_COUNT

DEFAULT_LAG = 64

Stage = FromReplay | FromRollout


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    # On a dataset an iteration is one update of each stage, and counts as one step.
    offline: bool
    # With actors, an iteration is the next `plan.unrolls` unrolls that any environments finish.
    actors: bool = False

    @property
    def width(self) -> int:
        """The unrolls in an iteration."""
        return self.plan.unrolls if self.actors else self.plan.num_envs

    @property
    def smallest_batch(self) -> int:
        """In the pieces that devices can share: rows, or unrolls."""
        plan = self.plan
        if plan.on_policy and plan.unrolls:
            return plan.unrolls
        return min(_batch_size(stage) or plan.num_envs for stage in plan.stages)

    def rows(self, stage: Stage) -> int:
        """The steps in one update."""
        span = stage.burn_in + stage.length if isinstance(stage, FromSequences) else 1
        return (_batch_size(stage) or self.steps_per_iteration) * span

    @property
    def busiest(self) -> Stage:
        """The stage that learns from the most rows in an iteration."""
        return max(self.plan.stages, key=lambda x: self.rate(x) * x.gradient_steps * self.rows(x))

    @property
    def steps_per_iteration(self) -> int:
        return 1 if self.offline else self.width * self.plan.rollout_length

    @property
    def first_replay_iteration(self) -> int:
        first = self.plan.learning_starts // self.steps_per_iteration
        # No run gets further than this, and compiled code could not count further.
        return 0 if self.offline else min(first, LARGEST_COUNT - 1)

    def iterations_for(self, steps: int) -> int:
        return -(-steps // self.steps_per_iteration)

    def rate(self, stage: Stage) -> Fraction:
        """Calls in each iteration, once the stage has started."""
        if self.offline or isinstance(stage, FromRollout):
            return Fraction(1)
        return Fraction(stage.updates_per_step * self.steps_per_iteration).limit_denominator(10_000)

    def calls_by(self, stage: Stage, iterations: Any) -> Any:
        """A stage's calls in the first `iterations`. A fractional rate is spread evenly."""
        if isinstance(stage, FromReplay):
            first = self.first_replay_iteration + (stage.early and not self.offline)
            iterations = (iterations > first) * (iterations - first)
        # In this order no product passes int32 before the result does.
        rate = self.rate(stage)
        whole, part = divmod(rate.numerator, rate.denominator)
        cycles, rest = iterations // rate.denominator, iterations % rate.denominator
        return iterations * whole + cycles * part + rest * part // rate.denominator

    def updates_after(self, iterations: int) -> int:
        """Those of the stage that takes the most, which is the critic's where they differ."""
        return max(self.updates_by(stage, iterations) for stage in self.plan.stages)

    def updates_by(self, stage: Stage, iterations: int) -> int:
        if not isinstance(stage, FromAll):
            return self.calls_by(stage, iterations) * stage.gradient_steps
        room = self.plan.buffer_size - self.plan.buffer_size % self.plan.num_envs
        calls = range(self.first_replay_iteration + 1, iterations + 1)
        return sum(stage.steps_for(min(room, i * self.steps_per_iteration)) for i in calls)

    @property
    def least_lag(self) -> int:
        return math.ceil(self._fastest)

    def default_lag(self) -> int:
        if self.plan.unrolls:
            return self.least_lag
        return 0 if self.plan.on_policy or self.plan.planner else max(DEFAULT_LAG, self.least_lag)

    def round_length(self, lag: int) -> int:
        """Iterations that are collected while as many are learned from.

        The last of them acts with a policy that is `2 * length - 1` iterations behind.
        """
        if lag < self.least_lag:
            raise InputError(
                f"lag is {lag}, but one rollout is followed by {self.least_lag} updates. "
                f"Use 0 for the strict order, or at least {self.least_lag}."
            )
        return math.floor((lag / self._fastest + 1) / 2)

    @property
    def _fastest(self) -> Fraction:
        return max(self.rate(stage) * stage.gradient_steps for stage in self.plan.stages)


def _batch_size(stage: Stage) -> int | None:
    """Of one gradient step."""
    if isinstance(stage, FromReplay):
        return stage.batch_size // stage.gradient_steps
    return stage.batch_size
