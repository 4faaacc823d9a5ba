"""An algorithm's plan: what it learns from, and when."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.core.errors import InputError
from fulltilt.core.settings import DEFAULT_STEPS

if TYPE_CHECKING:
    from fulltilt.samplers.base import Sampler

Metrics = dict[str, Array]
# From the algorithm's state, a batch and a key, to the next state and the metrics to log.
Update = Callable[[PyTree, PyTree, PRNGKeyArray], tuple[PyTree, Metrics]]

# Under this name an update returns, among its metrics, a new priority for each row of its batch.
PRIORITY = "priority"
# The denominator of `bellman_error`. Validation pools batches with it, and it is never logged.
BELLMAN_SCALE = "bellman_scale"
# A row of the log has the sum of a metric whose name ends so, and the mean of any other.
COUNT = "_count"


@dataclass(frozen=True)
class Stage:
    """An update, the sampler that gives it batches, and when it runs.

    A step of the run is an environment step, or one update on a dataset.

    Args:
        update: A pure function from (state, batch, key) to (state, metrics).
        sampler: Where each batch comes from.
        updates_per_step: Calls of `update` for each environment step. A stage that learns from a
            dataset is called once a step, and one that learns from the rollout once a rollout.
        start: The stage waits until the run has taken this many steps.
        stop: The stage ends when the run has taken this many steps.
        every: Only the first call, and one in so many after it, is made.
        gradient_steps: The gradient steps that one call takes, for the count of updates.
        minibatch_size: The rows in one gradient step, if those do not divide the batch evenly.
        gradient_steps_for: In place of `gradient_steps`, if they depend on the steps in replay.
        early: Run before the newest rollout is stored, and so while it is being collected.
        delay: The period of the update's `delayed` work, if it has any. A GPU then needs no branch.

    Example:
        Fit a model for 10,000 updates. Then learn a policy, with new model rollouts every 1,000::

            batches = TransitionSampler(256, gamma=0.99)
            Plan((
                Stage(self.fit_model, batches, stop=10_000),
                Stage(self.roll_out_model, batches, start=10_000, every=1_000),
                Stage(self.update_policy, batches, start=10_000),
            ))
    """

    update: Update
    sampler: "Sampler"
    _: KW_ONLY
    updates_per_step: float = 1.0
    start: int = 0
    stop: int | None = None
    every: int = 1
    gradient_steps: int = 1
    minibatch_size: int | None = None
    gradient_steps_for: Callable[[int], int] | None = None
    early: bool = False
    delay: int = 1

    def __post_init__(self) -> None:
        stop = self.start + 1 if self.stop is None else self.stop
        whole = all(isinstance(count, int) for count in (self.start, stop, self.every))
        if not whole or self.every < 1 or not 0 <= self.start < stop:
            raise InputError(
                f"A stage has start={self.start}, stop={self.stop} and every={self.every}. Use "
                "whole numbers, with 0 <= start < stop and every >= 1."
            )
        if self.early and self.sampler.on_policy:
            raise InputError("A stage that learns from the rollout cannot be early. Leave it out.")

    @property
    def always_runs(self) -> bool:
        return (self.start, self.stop, self.every) == (0, None, 1)

    def to_stage(self) -> "Stage":
        return self


class StageLike(Protocol):
    """A `Stage`, or a shorthand for one such as `FromReplay`."""

    def to_stage(self) -> Stage: ...


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495).

    Args:
        goals: Transitions with a new goal, for each one that keeps its own.
        strategy: The step of the same episode whose achieved goal is the new one: any from the
            transition's own to the last ("future"), the last ("final"), or any at all ("episode").

    Example:
        >>> Plan((FromReplay(self.update, 256, 0.98),), buffer_size=100_000, hindsight=Hindsight())
    """

    goals: int = 4
    strategy: Literal["future", "final", "episode"] = "future"


@dataclass(frozen=True)
class Plan:
    """One iteration of training: `rollout_length` steps in each environment, then each stage.

    Args:
        stages: `Stage`, `FromReplay` or `FromRollout` objects, which run in this order.
        num_envs: Copies of the environment.
        rollout_length: Steps of each copy in an iteration.
        buffer_size: Steps that the replay buffer holds, over all copies.
        learning_starts: Stages that learn from replay wait for this many steps.
        random_steps: For this many steps, actions are uniformly random and extras are zero.
        history: Frame stacking: how many consecutive observations the algorithm is shown at once.
        unrolls: For an algorithm that tolerates policy lag: how many rollouts, of any copies, it
            learns from at a time. Workers may then step asynchronously, unless it also replays
            single steps. It has no `random_steps`.
        raw_rewards: Learn from the environment's own rewards and terminations, even where it
            offers clipped rewards or earlier terminations for training.
        expensive_acting: Choosing an action takes as much hardware as learning, as a search does.
        steps: The length of a run, unless the user gives one.
        raw_games: Another name for `raw_rewards`.
        hindsight: Replace the goals of replayed transitions with goals that were achieved.
        noise_hold_steps: `act` is given the same key for this many consecutive steps, so that
            whatever it draws to explore is held for as long.

    Example:
        >>> Plan((FromReplay(self.update, 256, 0.99),), buffer_size=100_000, learning_starts=1_000)
    """

    stages: tuple[StageLike, ...]
    num_envs: int = 1
    rollout_length: int = 1
    buffer_size: int = 0
    learning_starts: int = 0
    random_steps: int = 0
    history: int = 1
    unrolls: int = 0
    raw_rewards: bool = False
    expensive_acting: bool = False
    steps: int = DEFAULT_STEPS
    raw_games: bool = False
    hindsight: Hindsight | None = None
    noise_hold_steps: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "raw_rewards", self.raw_rewards or self.raw_games)
        if not self.stages or not all(hasattr(stage, "to_stage") for stage in self.stages):
            raise InputError(
                f"A plan's stages are {self.stages!r}. Give a tuple of one or more Stage, "
                "FromReplay or FromRollout objects."
            )
        kinds = {sampler.buffer_type.__name__ for sampler in self.replay_samplers}
        if len(kinds) > 1:
            raise InputError(
                f"A plan has one replay buffer, and its samplers need a {' and a '.join(kinds)}. "
                "Use samplers that read the same kind."
            )

    @property
    def samplers(self) -> list["Sampler"]:
        return [stage.to_stage().sampler for stage in self.stages]

    @property
    def replay_samplers(self) -> list["Sampler"]:
        return [sampler for sampler in self.samplers if not sampler.on_policy]

    @property
    def early(self) -> list[int]:
        """The indices of the stages that run before the rollout is stored."""
        return [index for index, stage in enumerate(self.stages) if stage.to_stage().early]

    @property
    def on_policy(self) -> bool:
        return any(sampler.on_policy for sampler in self.samplers)

    @property
    def uses_replay(self) -> bool:
        return bool(self.replay_samplers)

    @property
    def why_not_offline(self) -> str | None:
        """What this plan learns from that no dataset has, or None if a dataset will do."""
        for sampler in self.samplers:
            if sampler.why_not_offline or sampler.extras:
                return sampler.why_not_offline or "the extras that it returned while acting"
        return None
