"""The newest rollout as the batch, for on-policy updates."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import PRNGKeyArray

from fulltilt.core.experience import Rollout
from fulltilt.core.plan import Stage, Update
from fulltilt.core.step_spec import StepSpec
from fulltilt.samplers.base import Sampler
from fulltilt.system import sharding


@dataclass(frozen=True)
class RolloutSampler(Sampler):
    """Gives each fresh `Rollout` once, whole. Nothing is stored.

    Args:
        first_memory_only: The update reads only the first row of `memory`. An inference server
            then sends no other, and the later rows repeat the first.

    Example:
        >>> Stage(self.distil, RolloutSampler(), every=32)
    """

    on_policy: ClassVar[bool] = True
    draws_batches: ClassVar[bool] = False
    why_not_offline: ClassVar[str | None] = "its own fresh rollouts"
    batch_size = None

    first_memory_only: bool = False

    def select(
        self, buffer: Any, spec: StepSpec, size: int, key: PRNGKeyArray
    ) -> tuple[None, None]:
        return None, None

    def gather(self, steps: Rollout, selection: None, spec: StepSpec) -> Rollout:
        return steps

    def decode(self, batch: Rollout, spec: StepSpec) -> Rollout:
        batch = sharding.shard(batch, axis=1)
        return batch._replace(
            step=batch.step._replace(observation=spec.decode(batch.step.observation)),
            next_observation=spec.decode(batch.next_observation),
        )


@dataclass(frozen=True)
class FromRollout:
    """A stage that is called once with each fresh `Rollout`.

    It is short for a `Stage` with a `RolloutSampler`.

    Args:
        update: A pure function from (state, rollout, key) to (state, metrics).
        gradient_steps: The gradient steps that one call takes, for the count of updates.
        batch_size: The steps in each of those (default: the whole rollout).

    Example:
        >>> FromRollout(self.update, gradient_steps=epochs * minibatches, batch_size=64)
    """

    update: Update
    gradient_steps: int = 1
    batch_size: int | None = None

    def to_stage(self) -> Stage:
        return Stage(
            self.update,
            RolloutSampler(),
            gradient_steps=self.gradient_steps,
            minibatch_size=self.batch_size,
        )
