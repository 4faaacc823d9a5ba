"""The prediction error of a learned dynamics model, on episodes that it never learned from."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.experience import BufferContents, Observation, Predictions
from fulltilt.core.step_spec import Info, StepSpec
from fulltilt.deploy.policy import Policy
from fulltilt.evaluation.playing import PlayedStep

Tree = TypeVar("Tree")


class Trajectory(NamedTuple):
    """One episode in the algorithm's format and units, with a row for each step."""

    observation: Observation
    action: np.ndarray
    reward: np.ndarray
    next_observation: Observation
    info: Info
    next_info: Info


def has_model(algo: Algorithm) -> bool:
    """Whether the algorithm overrides `predictions`."""
    return type(algo).predictions is not Algorithm.predictions


def trajectories_of(spec: StepSpec, steps: Sequence[PlayedStep]) -> list[Trajectory]:
    """One for each copy that `play` was given."""
    rows = [
        Trajectory(
            observation=spec.decode(step.observation),
            action=spec.actions.from_env(step.action),
            reward=step.reward,
            next_observation=spec.decode(step.next_observation),
            info=_declared(spec, step.info),
            next_info=_declared(spec, step.next_info),
        )
        for step in steps
    ]
    stacked = jax.tree.map(lambda *column: np.stack(column), *rows)
    lengths = np.sum([step.playing for step in steps], axis=0)
    return [_of_copy(stacked, copy, length) for copy, length in enumerate(lengths)]


def predictions(policy: Policy, episodes: Sequence[Trajectory]) -> list[Predictions]:
    """The model's errors on each episode.

    For the swapped error, each episode is given the history of the one before it.
    """
    lengths = [len(episode.action) for episode in episodes]
    steps = np.arange(max(lengths))
    # A short episode is repeated, so that it has a history to lend at every step.
    stacked = jax.tree.map(
        lambda *column: np.stack([x[steps % len(x)] for x in column], axis=1), *episodes
    )
    ended = (steps[:, None] + 1) % np.array([lengths]) == 0
    rows: Any = np.int32(len(steps))
    found = policy.predictions(BufferContents(**stacked._asdict(), ended=ended, rows=rows))
    return [_of_copy(found, copy, length) for copy, length in enumerate(lengths)]


def errors(policy: Policy, episodes: Sequence[Trajectory]) -> tuple[float, float | None]:
    """The mean error, and that with another episode's history if the model gives one."""
    found = predictions(policy, episodes)
    own = float(np.concatenate([x.error for x in found]).mean())
    if len(episodes) == 1 or found[0].swapped_error is None:
        return own, None
    return own, float(np.concatenate([x.swapped_error for x in found]).mean())


def _declared(spec: StepSpec, info: Info) -> Info:
    """An environment may report a mask that the policy was not trained with."""
    return {part.key: info[part.key] for part in spec.info} if info and spec.info else None


def _of_copy(tree: Tree, copy: int, length: int) -> Tree:
    """One episode, from arrays with leading axes (step, copy)."""
    return jax.tree.map(lambda x: x[:length, copy], tree)
