"""The contract between an algorithm and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, get_args

import numpy as np
from gymnasium import Space
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.experience import BufferContents, Predictions, TimeStep
from fulltilt.core.keywords import require_settings
from fulltilt.core.plan import Plan
from fulltilt.core.planning import Planning
from fulltilt.core.settings import validate
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.step_spec import ObservationFormat, StepSpec


class Statistics(NamedTuple):
    """A dataset's statistics. The first two are for each flat feature of one observation."""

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


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """The base of every algorithm: a frozen dataclass of settings, with pure functions of a state.

    A subclass defines `plan`, `init` and `act`, and the updates that its plan names. The state is
    any pytree of arrays.
    """

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous", "discrete", "multi-discrete")
    needs_bounded_actions: ClassVar[bool] = False
    needs_dataset: ClassVar[bool] = False
    # Whether `Task.planning` must hold the environment's reward function.
    needs_reward_function: ClassVar[bool] = False
    # "flat" is one float32 vector of features. "tree" is the observation's arrays in their own
    # shapes and units, nested as the environment nests them.
    observation_format: ClassVar[ObservationFormat] = "flat"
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

    def info_spaces(self, task: Task) -> Mapping[str, Space]:
        """The keys of the environment's `info` that the algorithm reads, each with its space."""
        return {}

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

    def predictions(self, policy: Any, stored: BufferContents) -> Predictions:
        """The errors of a learned dynamics model on these steps."""
        raise InputError(f"{type(self).__name__} has no model to predict with.")


def step_spec(algo: Algorithm, task: Task) -> StepSpec:
    """What `algo` needs of each step of `task`, and the form in which it wants that."""
    if algo.observation_format not in get_args(ObservationFormat):
        raise InputError(
            f"{type(algo).__name__}.observation_format is {algo.observation_format!r}. Use 'flat' "
            "or 'tree'."
        )
    spec = StepSpec(
        task.observations,
        task.actions,
        observation_format=algo.observation_format,
        history=algo.plan().history,
    )
    return spec.with_info(algo.info_spaces(task))
