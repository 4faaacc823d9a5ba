"""The contract between an algorithm and the engine."""

import dataclasses
import inspect
from abc import ABCMeta, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, get_args

import numpy as np
from gymnasium import Space
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.core.actions import ActionSpec
from fulltilt.core.agents import Agents
from fulltilt.core.errors import InputError
from fulltilt.core.experience import BufferContents, Predictions, TimeStep
from fulltilt.core.keywords import require_settings
from fulltilt.core.plan import Plan
from fulltilt.core.planning import Planning
from fulltilt.core.settings import by_field_name, spellings, validate
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.spelling import Spellings
from fulltilt.core.step_spec import ObservationFormat, StepSpec


class Statistics(NamedTuple):
    """A dataset's statistics, for normalising observations and rewards."""

    # For each flat feature of one observation.
    mean: np.ndarray
    std: np.ndarray
    # The root mean square of the rewards.
    reward_size: float
    lowest_return: float
    highest_return: float
    mean_reward: float = 0.0
    # The mean number of steps from a row to the end of its episode, itself included.
    mean_steps_left: float = 1.0


@dataclass(frozen=True)
class Task:
    """What an algorithm may know about its problem before it starts. `init` is given one.

    Args:
        observations: The observation space. Its `size` is the number of flat features.
        actions: The action space: its `kind`, its `size`, and the `counts` of discrete choices.
        steps: The length first planned, for schedules. It stays the same when a run is extended.
        statistics: The dataset's statistics, if the run has a dataset.
        planning: The environment's reward function, if the algorithm `needs_reward_function`.
        offline: Whether the run learns from a dataset, where a step is one update of each stage.
        masked: Whether each observation comes with an action mask.
        agents: With several agents, their groups. The spaces above are those of one agent.

    Example:
        >>> def init(self, key, task):
        ...     inputs, outputs = task.observations.size, task.actions.size
    """

    observations: ObservationSpec
    actions: ActionSpec
    steps: int
    statistics: Statistics | None = None
    planning: Planning | None = None
    offline: bool = False
    masked: bool = False
    agents: Agents | None = None

    @property
    def global_state_size(self) -> int:
        """With several agents, the size that the `info` key "state" would have. Otherwise 0."""
        return self.agents.state_size if self.agents else 0


class _AcceptingAliases(ABCMeta):
    """Checks a constructor's keywords. `dataclass` writes each `__init__`, so that cannot."""

    @property
    def setting_names(cls) -> Spellings:
        """Every name by which a setting is accepted, and the field that it means."""
        return spellings(cls)

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = inspect.signature(inspect.getattr_static(cls, "__init__"))
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    def __call__(cls, *positional: Any, **given: Any) -> Any:
        fields = set(cls.setting_names.values())
        if fields <= given.keys():
            # `dataclasses.replace` passes every field, so an alias beside them is the change.
            changes = {name: given.pop(name) for name in list(given) if name not in fields}
            given |= by_field_name(cls, changes)
        else:
            given = by_field_name(cls, given)
        require_settings(cls, positional, given)
        return super().__call__(*positional, **given)


@dataclass(frozen=True, kw_only=True)
class Algorithm(metaclass=_AcceptingAliases):
    """The base of every algorithm: a frozen dataclass of settings, with pure functions of a state.

    A subclass defines `plan`, `init` and `act`, and the updates that its plan names. The state is
    any pytree of arrays. A field that is annotated with a `Setting` is checked, has a flag, and
    can be given and read by its aliases. A field that holds code, such as an encoder, should
    default to None: a run folder records only its name.

    Example:
        >>> @dataclass(frozen=True, kw_only=True)
        ... class MeanReward(Algorithm):
        ...     rate: Annotated[float, Setting("Step size.", high=1)] = 0.1
        ...
        ...     def plan(self):
        ...         return Plan((FromRollout(self.update),), rollout_length=8)
        ...
        ...     def init(self, key, task):
        ...         return {"mean": 0.0, "action": task.actions.empty(1)}
        ...
        ...     def act(self, policy, memory, step, key, explore):
        ...         return policy["action"].repeat(len(step.first), axis=0), memory, ()
        ...
        ...     def update(self, state, rollout, key):
        ...         mean = state["mean"] + self.rate * (rollout.reward.mean() - state["mean"])
        ...         return state | {"mean": mean}, {"mean_reward": mean}
    """

    # The kinds of action space that the algorithm supports. There is also "hybrid".
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous", "discrete", "multi-discrete")
    needs_bounded_actions: ClassVar[bool] = False
    # Whether `act` and the updates obey the `action_mask` of a step or a batch. A source's masks
    # are given only to an algorithm that does.
    supports_action_masks: ClassVar[bool] = False
    # Whether it can learn only offline.
    needs_dataset: ClassVar[bool] = False
    # Whether `Task.planning` must hold the environment's reward function.
    needs_reward_function: ClassVar[bool] = False
    # "flat" is one float32 vector of features. "tree" is the observation's arrays in their own
    # shapes and units, nested as the environment nests them.
    observation_format: ClassVar[ObservationFormat] = "flat"
    # The metric that judges the fit on held-out episodes. Lower is better.
    validation_metric: ClassVar[str | None] = None
    # Algorithms that name the same family can fine-tune each other's runs, with `start_from`.
    state_family: ClassVar[str | None] = None
    # Its settings that are floats may be given as a `Schedule`.
    takes_schedules: ClassVar[bool] = True
    # Named groups of settings, for `preset` and `--preset`.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __post_init__(self) -> None:
        validate(self)

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            return object.__getattribute__(self, type(self).setting_names.get(name, name))

    @classmethod
    def preset(cls, name: str, **settings: Any) -> Self:
        """The algorithm with a named group of settings.

        Args:
            name: One of the keys of `presets`.
            settings: Changes to the preset.

        Example:
            >>> ft.PPO.preset("atari", num_envs=16)
        """
        if name not in cls.presets:
            known = f"Use one of: {', '.join(cls.presets)}." if cls.presets else "It has none."
            raise InputError(f"{cls.__name__} has no preset {name!r}. {known}")
        return cls(**by_field_name(cls, cls.presets[name]) | by_field_name(cls, settings))

    def for_episodes_of(self, length: int | None) -> Self:
        """The algorithm, with any settings filled in that depend on the episodes' time limit."""
        return self

    def for_task(self, task: Task) -> Self:
        """The algorithm, with any settings filled in that depend on a new run's task."""
        return self

    def traced_settings(self) -> tuple[str, ...]:
        """The float settings that the compiled program takes as arguments, and not as constants.

        A run with other values of them compiles nothing. In `init`, `act` and the updates they are
        JAX arrays, so they cannot decide a shape or a Python branch. One that is 0 stays a number.
        """
        return ()

    @abstractmethod
    def plan(self) -> Plan:
        """What the algorithm learns from, and how often."""

    @abstractmethod
    def init(self, key: PRNGKeyArray, task: Task) -> PyTree:
        """The initial state: networks, optimisers and normalisers.

        Args:
            key: The random key for the initial weights.
            task: The spaces, the planned length, and any dataset's statistics.
        """

    @abstractmethod
    def act(
        self, policy: PyTree, memory: PyTree, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Chooses an action for each of a batch of environments.

        Args:
            policy: What the method `policy` takes from the state.
            memory: The recurrent state. Reset it where `step.first` is set.
            step: The observations, with the previous actions and rewards.
            key: The random key for exploring.
            explore: True in training, and False in evaluation. It is a Python bool, not traced.

        Returns:
            The actions, the next recurrent state, and any extras to store with the step, such as
            log probabilities. Continuous actions run from -1 to 1 where the space is bounded.
        """

    def info_spaces(self, task: Task) -> Mapping[str, Space]:
        """The keys of the environment's `info` that the algorithm reads, each with its space.

        Example:
            >>> def info_spaces(self, task):
            ...     return {"cost": Box(0, np.inf, ())}
        """
        return {}

    def policy(self, state: PyTree) -> PyTree:
        """The part of the state that `act` needs. Only this is saved as the policy."""
        return state

    def init_memory(self, task: Task, count: int) -> PyTree:
        """The initial recurrent state of `count` environments, along each array's first axis."""
        return ()

    def carry_over(self, earlier: PyTree, fresh: PyTree) -> PyTree:
        """The initial state of a run that fine-tunes another.

        Args:
            earlier: The last state of the run that is fine-tuned.
            fresh: What `init` gives for the new run, for any parts that should start again.
        """
        return earlier

    def critic(self, state: PyTree) -> PyTree:
        """The part of the state that `q_values` needs. None means that it needs the policy."""
        return None

    def q_values(self, critic: PyTree, observation: Array, action: Array) -> Array:
        """The estimated discounted returns of a batch, in the reward's own units.

        Args:
            critic: What the method `critic` takes from the state, or else the policy.
            observation: A batch of observations.
            action: The continuous actions to value. With discrete actions, value every choice.
        """
        raise InputError(f"{type(self).__name__} learns no Q-values. Use an algorithm that does.")

    def logits(self, policy: PyTree, observation: Array) -> Array:
        """The unnormalised log probabilities of every discrete action, for a batch."""
        raise InputError(f"{type(self).__name__} gives no probabilities of actions.")

    def predictions(self, policy: PyTree, stored: BufferContents) -> Predictions:
        """The errors of a learned dynamics model on these steps."""
        raise InputError(f"{type(self).__name__} has no model to predict with.")


def for_agent_group(algo: Algorithm, task: Task, index: int) -> tuple[Algorithm, Task]:
    """The algorithm and the task of one group, as if its agents were the only ones."""
    if task.agents is None or len(task.agents.groups) == 1:
        return algo, task
    group, first = task.agents.groups[index], len(task.agents.groups[0].agents)
    own = dataclasses.replace(
        task,
        observations=group.observations,
        actions=group.actions,
        steps=max(1, task.steps * len(group.agents) // first),
        masked=group.masked,
        agents=dataclasses.replace(task.agents, groups=(group,)),
    )
    if len(group.agents) != first:
        changes: dict[str, Any] = {"num_envs": algo.plan().num_envs // first * len(group.agents)}
        algo = dataclasses.replace(algo, **changes)
    return algo, own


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
    spec = spec.with_info(algo.info_spaces(task))
    return spec.with_mask() if task.masked else spec
