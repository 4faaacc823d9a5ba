"""What an algorithm is shown. Observations are encoded, and actions are in its own units."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int


class TimeStep(NamedTuple):
    """What is known when an action is chosen, for each of several environments."""

    observation: Any
    # These two are zero at an episode's first step.
    last_action: Array
    last_reward: Float[Array, "*batch"]
    first: Bool[Array, "*batch"]
    env_index: Int[Array, "*batch"]
    # Steps of the run so far, over all environments, for schedules.
    elapsed: Float[Array, "*batch"]


class Rollout(NamedTuple):
    """Consecutive steps, with leading axes (time, environment). Every row is a real transition."""

    step: TimeStep
    # The memory that `act` was given, and the extras that it returned.
    memory: Any
    extras: Any
    action: Array
    reward: Float[Array, "time env"]
    terminated: Bool[Array, "time env"]
    truncated: Bool[Array, "time env"]
    # What each step led to, before any reset.
    next_observation: Any


class Transitions(NamedTuple):
    """A sampled batch. The target of a row is `reward + discount * value(next_observation)`."""

    observation: Any
    action: Array
    # The discounted sum over the k steps that the row spans.
    reward: Float[Array, " batch"]
    # gamma ** k, or 0 if the last of those steps terminated.
    discount: Float[Array, " batch"]
    next_observation: Any
