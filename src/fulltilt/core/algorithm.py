"""The contract between an algorithm and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.experience import Predictions, Rollout, Stored, TimeStep
from fulltilt.core.keywords import require_settings
from fulltilt.core.planning import Planning
from fulltilt.core.settings import DEFAULT_STEPS, validate
from fulltilt.core.spaces import ObservationSpec

Metrics = dict[str, Array]
# Under this name a prioritised stage returns, among its metrics, a new priority for each row.
PRIORITY = "priority"
# The denominator of `bellman_error`. Validation pools batches with it, and it is never logged.
BELLMAN_SCALE = "bellman_scale"
# A row of the log has the sum of a metric whose name ends so, and the mean of any other.
COUNT = "_count"


class Statistics(NamedTuple):
    """Of a dataset. The first two are for each encoded feature of one observation."""

    mean: np.ndarray
    std: np.ndarray
    # The root of the mean square.
    reward_size: float
    lowest_return: float
    highest_return: float


@dataclass(frozen=True)
class Task:
    """What an algorithm may know about its problem before it starts."""

    observations: ObservationSpec
    actions: ActionSpec
    # The length first planned, for schedules. It stays the same when a run is extended.
    steps: int
    statistics: Statistics | None = None
    planning: Planning | None = None
    # On a dataset, a step is one update of each stage.
    offline: bool = False


@dataclass(frozen=True)
class FromReplay:
    """A stage that learns from `Transitions` sampled from replay or from a dataset."""

    update: Callable[[Any, Any, PRNGKeyArray], tuple[Any, Metrics]]
    batch_size: int
    gamma: float
    # In calls of `update`.
    updates_per_step: float = 1.0
    n_step: int = 1
    # Whether the batch has these fields.
    next_action: bool = False
    return_to_go: bool = False
    # Replay is then sampled by priority. A dataset, and replay that is mixed with one, never is.
    prioritised: bool = False
    # A call may cut its batch up, and take a gradient step on each of so many pieces.
    gradient_steps: int = 1
    # The stage runs before the iteration's rollout is stored, so it need not wait for that.
    early: bool = False


@dataclass(frozen=True)
class FromEpisodes(FromReplay):
    """A stage that learns from `Excerpts` of a dataset's episodes."""

    length: int = 1


@dataclass(frozen=True, kw_only=True)
class FromSequences(FromReplay):
    """A stage that learns from `Sequences`: whole rollouts of single environments, by priority."""

    # The plan's `rollout_length`.
    length: int
    burn_in: int
    # For each environment of a new rollout. Of its fields, `step` and the observations are None.
    first_priority: Callable[[Rollout], Array]


@dataclass(frozen=True, kw_only=True)
class FromAll(FromReplay):
    """A stage that is given all that is `Stored`, once an iteration, and draws its own batches."""

    # The gradient steps of one call, from the number of transitions that it is given.
    steps_for: Callable[[int], int]


@dataclass(frozen=True)
class FromRollout:
    """A stage that is called once with each fresh rollout."""

    update: Callable[[Any, Rollout, PRNGKeyArray], tuple[Any, Metrics]]
    # What one call does: this many gradient steps, each on this many rows (None: all of them).
    gradient_steps: int = 1
    batch_size: int | None = None


@dataclass(frozen=True)
class Plan:
    """One iteration: `rollout_length` steps in each environment, then each stage in order."""

    stages: tuple[FromReplay | FromRollout, ...]
    num_envs: int = 1
    rollout_length: int = 1
    buffer_size: int = 0
    # Stages that learn from replay wait for this many steps.
    learning_starts: int = 0
    # For this many steps the engine draws uniform actions and does not call `act`.
    random_steps: int = 0
    # Each observation is shown after those before it, so many in all, in one row of features.
    history: int = 1
    # An algorithm that tolerates a lagging policy learns from this many unrolls at a time. They are
    # rollouts of any environments, which may step at their own pace. It has no `random_steps`.
    unrolls: int = 0
    # Whether Atari's rewards and lives are to be left as they are, whatever the run's options.
    raw_games: bool = False
    # Acting is a search, which needs the task's `planning`, and as much hardware as learning.
    planner: bool = False
    # The length of a run, unless the user gives one.
    steps: int = DEFAULT_STEPS

    @property
    def sequences(self) -> FromSequences | None:
        return next((stage for stage in self.stages if isinstance(stage, FromSequences)), None)

    @property
    def early(self) -> list[int]:
        """The indices of the stages that are."""
        return [i for i, x in enumerate(self.stages) if isinstance(x, FromReplay) and x.early]

    @property
    def on_policy(self) -> bool:
        return any(isinstance(stage, FromRollout) for stage in self.stages)

    @property
    def uses_replay(self) -> bool:
        return any(isinstance(stage, FromReplay) for stage in self.stages)


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """Settings, and pure functions of a state. The state is any pytree of arrays."""

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous", "discrete", "multi-discrete")
    needs_bounded_actions: ClassVar[bool] = False
    needs_dataset: ClassVar[bool] = False
    # The metric that judges the fit on held-out episodes. Lower is better.
    validation_metric: ClassVar[str | None] = None
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __new__(cls, *positional: Any, **given: Any) -> Self:
        # A dataclass writes its own __init__, whose error would give no advice.
        require_settings(cls, positional, given)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate(self)

    @classmethod
    def preset(cls, name: str, **settings: Any) -> Self:
        """A named group of settings, with any changes to it."""
        if name not in cls.presets:
            known = f"Use one of: {', '.join(cls.presets)}." if cls.presets else "It has none."
            raise InputError(f"{cls.__name__} has no preset {name!r}. {known}")
        return cls(**{**cls.presets[name], **settings})

    def for_episodes_of(self, length: int | None) -> Self:
        """With any settings filled in that depend on the environment's time limit."""
        return self

    @abstractmethod
    def plan(self) -> Plan:
        """What the algorithm learns from, and how often."""

    @abstractmethod
    def init(self, key: PRNGKeyArray, task: Task) -> Any:
        """The first state: networks, optimisers and normalisers."""

    @abstractmethod
    def act(
        self, policy: Any, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        """For a batch of environments: the actions, the next memory, and extras to store.

        An algorithm with memory clears it where `step.first` is set.
        """

    def policy(self, state: Any) -> Any:
        """The part of the state that `act` needs. Only this is saved as the policy."""
        return state

    def init_memory(self, task: Task, count: int) -> Any:
        """The memory of `count` environments, with that as the first axis of each array."""
        return ()

    def carry_over(self, earlier: Any, fresh: Any) -> Any:
        """The first state of a run that starts from an earlier one's last."""
        return earlier

    def critic(self, state: Any) -> Any:
        """The part of the state that `q_values` needs, if that is not the policy."""
        return None

    def q_values(self, critic: Any, observation: Array, action: Array) -> Array:
        """In the reward's own units: for `action` if continuous, and else for every choice."""
        raise InputError(f"{type(self).__name__} learns no Q-values. Use an algorithm that does.")

    def logits(self, policy: Any, observation: Array) -> Array:
        """Log probabilities, up to a constant, of every choice of a discrete action."""
        raise InputError(f"{type(self).__name__} gives no probabilities of actions.")

    def predictions(self, policy: Any, stored: Stored) -> Predictions:
        """A plan with a `planner` has these."""
        raise InputError(f"{type(self).__name__} has no model to predict with.")
