"""The records of experience that an algorithm is given.

Observations are in its `observation_format`, and continuous actions are scaled to [-1, 1]. Read
fields by name, since a release may add more at the end.
"""

from typing import NamedTuple, TypeAlias

from jaxtyping import Array, Bool, Float, Int, PyTree

from fulltilt.core.step_spec import ACTION_MASK, Info

# Flat features as one array, or arrays that are nested as the environment nests them.
Observation: TypeAlias = PyTree


class TimeStep(NamedTuple):
    """What is known when an action is chosen, for each of several environments."""

    observation: Observation
    # These two are zero at an episode's first step.
    last_action: Array
    last_reward: Float[Array, "*batch"]
    first: Bool[Array, "*batch"]
    env_index: Int[Array, "*batch"]
    # Steps of the run so far, over all environments, for schedules.
    elapsed: Float[Array, "*batch"]
    # The declared keys of the `info` that came with the observation.
    info: Info = None

    @property
    def action_mask(self) -> Array | None:
        """Booleans that are set for the allowed choices, or None if the task has no masks."""
        return _mask_in(self.info)


class Rollout(NamedTuple):
    """Consecutive steps, with leading axes (time, environment). Every row is a real transition."""

    step: TimeStep
    # The memory that `act` was given, and the extras that it returned.
    memory: PyTree
    extras: PyTree
    action: Array
    reward: Float[Array, "time env"]
    terminated: Bool[Array, "time env"]
    truncated: Bool[Array, "time env"]
    # What each step led to, before any reset.
    next_observation: Observation
    next_info: Info = None

    @property
    def next_action_mask(self) -> Array | None:
        """The mask that came with `next_observation`."""
        return _mask_in(self.next_info)

    def next_step(self) -> TimeStep:
        """What would be known after each step if its episode went on."""
        return self.step._replace(
            observation=self.next_observation,
            last_action=self.action,
            last_reward=self.reward,
            first=self.step.first & False,
            info=self.next_info,
        )


class Sequences(NamedTuple):
    """Replayed unrolls, with leading axes (time, batch), each after the steps that led up to it."""

    # As it entered the first step of `burn_in` while acting.
    memory: PyTree
    burn_in: TimeStep
    # Without `memory` and `extras`.
    rollout: Rollout
    priority: Float[Array, " batch"]


class Transitions(NamedTuple):
    """A sampled batch. The target of a row is `reward + discount * value(next_observation)`."""

    observation: Observation
    action: Array
    # The discounted sum over the k steps that the row spans.
    reward: Float[Array, " batch"]
    # gamma ** k, or 0 if the last of those steps terminated.
    discount: Float[Array, " batch"]
    next_observation: Observation
    # The rest is None unless it was asked for. An episode's last row has no next action.
    next_action: Array | None = None
    has_next_action: Bool[Array, " batch"] | None = None
    # Discounted, to the end of the logged episode. It is -inf in rows that are not a dataset's.
    return_to_go: Float[Array, " batch"] | None = None
    # In proportion to the probability with which the row was drawn.
    priority: Float[Array, " batch"] | None = None
    # The declared keys of the `info` that came with each of the two observations.
    info: Info = None
    next_info: Info = None
    # What `act` returned beside the action.
    extras: PyTree = None

    @property
    def action_mask(self) -> Array | None:
        """Booleans that are set for the allowed choices, or None if the task has no masks."""
        return _mask_in(self.info)

    @property
    def next_action_mask(self) -> Array | None:
        """The mask that came with `next_observation`."""
        return _mask_in(self.next_info)


class EpisodeWindows(NamedTuple):
    """Consecutive steps, with leading axes (batch, step). Padding follows an episode's end."""

    observation: Observation
    action: Array
    return_to_go: Float[Array, "batch step"]
    # Steps since the episode began.
    time: Int[Array, "batch step"]
    valid: Bool[Array, "batch step"]
    info: Info = None

    @property
    def action_mask(self) -> Array | None:
        """Booleans that are set for the allowed choices, or None if the task has no masks."""
        return _mask_in(self.info)


class BufferContents(NamedTuple):
    """All of replay, with leading axes (row, environment). The oldest row is first."""

    observation: Observation
    action: Array
    next_observation: Observation
    ended: Bool[Array, "row env"]
    # The rows after so many are padding, so that the shapes never change.
    rows: Int[Array, ""]
    reward: Float[Array, "row env"] | None = None
    info: Info = None
    next_info: Info = None


class Predictions(NamedTuple):
    """What a model makes of `BufferContents` steps, with the same leading axes."""

    # Squared, in units of the standard deviation of what is predicted.
    error: Float[Array, "row env"]
    # The same, with the history of the environment before it at that row.
    swapped_error: Float[Array, "row env"]
    # None for a model that has no context.
    context: PyTree


def _mask_in(info: Info) -> Array | None:
    return info[ACTION_MASK] != 0 if info and ACTION_MASK in info else None
