"""Counting steps and updates. The same arithmetic runs on the host and in compiled code."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from fulltilt.core.errors import InputError
from fulltilt.core.plan import Plan, Stage
from fulltilt.core.settings import LARGEST_COUNT

DEFAULT_LAG = 64


class StageCalls(NamedTuple):
    """The consecutive calls of one stage."""

    number: int
    # The calls before those, modulo the stage's `delay`. It is 0 if none of them does the delayed
    # work, so that all such iterations are alike.
    phase: int = 0


# The calls of each stage in one iteration.
Calls = tuple[StageCalls, ...]


@dataclass(frozen=True)
class UpdateSchedule:
    """When each stage of a plan is called, on one kind of source."""

    plan: Plan
    # On a dataset an iteration is one update of each stage, and counts as one step.
    offline: bool
    # With actors, an iteration is the next `plan.unrolls` unrolls that any environments finish, or
    # for a plan that has no `unrolls`, one from each environment.
    actors: bool = False

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage.to_stage() for stage in self.plan.stages)

    @property
    def width(self) -> int:
        """The unrolls in an iteration."""
        return self.plan.unrolls if self.actors and self.plan.unrolls else self.plan.num_envs

    @property
    def smallest_batch(self) -> int:
        """In the pieces that devices can share: rows, or unrolls."""
        plan = self.plan
        if plan.on_policy and plan.unrolls:
            return plan.unrolls
        return min(_minibatch_size(stage) or plan.num_envs for stage in self.stages)

    def rows(self, stage: Stage) -> int:
        """The steps in one gradient step."""
        return (_minibatch_size(stage) or self.steps_per_iteration) * stage.sampler.steps_per_item

    @property
    def busiest(self) -> Stage:
        """The stage that learns from the most rows in an iteration."""

        def work(stage: Stage) -> Fraction:
            return self.rate(stage) * stage.gradient_steps * self.rows(stage) / stage.every

        return max(self.stages, key=work)

    @property
    def steps_per_iteration(self) -> int:
        return 1 if self.offline else self.width * self.plan.rollout_length

    @property
    def first_replay_iteration(self) -> int:
        first = self.plan.learning_starts // self.steps_per_iteration
        # No run gets further than this, and compiled code could not count further.
        return 0 if self.offline else min(first, LARGEST_COUNT - 1)

    def iterations_for(self, steps: int) -> int:
        """The fewest iterations that take so many steps."""
        return (steps + self.steps_per_iteration - 1) // self.steps_per_iteration

    def runs_once_per_iteration(self, stage: Stage) -> bool:
        return self.offline or stage.sampler.on_policy

    def rate(self, stage: Stage) -> Fraction:
        """Calls in each iteration while the stage runs, before `every` skips any."""
        if self.runs_once_per_iteration(stage):
            return Fraction(1)
        return Fraction(stage.updates_per_step * self.steps_per_iteration).limit_denominator(10_000)

    def calls_by(self, stage: Stage, iterations: Any) -> Any:
        """A stage's calls in the first `iterations`. A fractional rate is spread evenly."""
        # These are `min` and `max`, written so that Python's integers and JAX's both take them.
        if stage.stop is not None:
            last = min(self.iterations_for(stage.stop), LARGEST_COUNT)
            iterations = iterations - (iterations > last) * (iterations - last)
        first = self._first_iteration(stage)
        iterations = (iterations > first) * (iterations - first)
        # In this order no product passes int32 before the result does.
        rate = self.rate(stage)
        whole, part = divmod(rate.numerator, rate.denominator)
        cycles, rest = iterations // rate.denominator, iterations % rate.denominator
        calls = iterations * whole + cycles * part + rest * part // rate.denominator
        return calls if stage.every == 1 else (calls - 1) // min(stage.every, LARGEST_COUNT) + 1

    def calls_in(self, iteration: int) -> Calls:
        """The calls of each stage in the iteration with this number."""
        found = []
        for stage in self.stages:
            before, after = self.calls_by(stage, iteration), self.calls_by(stage, iteration + 1)
            number, phase = after - before, before % stage.delay
            found.append(StageCalls(number, phase if phase + number >= stage.delay else 0))
        return tuple(found)

    @functools.cached_property
    def changes(self) -> tuple[int, ...]:
        """Iteration 0, and those at which a stage starts or stops, in order."""
        stops = (self.iterations_for(x.stop) for x in self.stages if x.stop is not None)
        return tuple(sorted({0, *map(self._first_iteration, self.stages), *stops}))

    @functools.cached_property
    def period(self) -> int:
        """Between two `changes`, `calls_in` repeats after this many iterations."""
        return math.lcm(*((self.rate(x) / (x.every * x.delay)).denominator for x in self.stages))

    def _first_iteration(self, stage: Stage) -> int:
        first = min(self.iterations_for(stage.start), LARGEST_COUNT)
        if self.runs_once_per_iteration(stage):
            return first
        return max(first, self.first_replay_iteration + stage.early)

    def steps_before(self, stage: Stage, counter: Any) -> Any:
        """About the steps that the run has taken at a call of a stage, for schedules.

        `counter` is the iteration for a stage that runs once in each, and otherwise counts calls.
        """
        if self.runs_once_per_iteration(stage):
            return counter * float(self.steps_per_iteration)
        iterations = counter * float(stage.every / self.rate(stage))
        return (float(self._first_iteration(stage)) + iterations) * self.steps_per_iteration

    def updates_after(self, iterations: int) -> int:
        """The gradient steps of the stage that takes the most, such as a critic's."""
        return max(self.updates_by(stage, iterations) for stage in self.stages)

    def updates_by(self, stage: Stage, iterations: int) -> int:
        """A stage's gradient steps in the first `iterations`."""
        if stage.gradient_steps_for is None:
            return self.calls_by(stage, iterations) * stage.gradient_steps
        capacity = self.plan.buffer_size - self.plan.buffer_size % self.plan.num_envs
        return sum(
            (self.calls_by(stage, done) - self.calls_by(stage, done - 1))
            * stage.gradient_steps_for(min(capacity, done * self.steps_per_iteration))
            for done in range(1, iterations + 1)
        )

    @property
    def least_lag(self) -> int:
        return math.ceil(self._most_updates_per_iteration)

    def default_lag(self) -> int:
        if self.plan.unrolls:
            return self.least_lag
        if self.plan.on_policy or self.plan.expensive_acting:
            return 0
        return max(DEFAULT_LAG, self.least_lag)

    def round_length(self, lag: int) -> int:
        """Iterations that are collected while as many are learned from.

        The last of them acts with a policy that is `2 * length - 1` iterations behind.
        """
        if lag < self.least_lag:
            raise InputError(
                f"max_policy_lag is {lag}, but one rollout is followed by {self.least_lag} "
                f"updates. Use 0 to act and learn in turn, or at least {self.least_lag}."
            )
        return math.floor((lag / self._most_updates_per_iteration + 1) / 2)

    @property
    def _most_updates_per_iteration(self) -> Fraction:
        return max(self.rate(stage) * stage.gradient_steps for stage in self.stages)


def _minibatch_size(stage: Stage) -> int | None:
    """The items in one gradient step. None means a whole rollout."""
    if stage.minibatch_size or stage.sampler.batch_size is None:
        return stage.minibatch_size
    return stage.sampler.batch_size // stage.gradient_steps
