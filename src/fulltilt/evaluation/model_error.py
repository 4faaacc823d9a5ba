"""What a model makes of episodes that it never learned from."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from fulltilt.core.algorithm import Task
from fulltilt.core.experience import BufferContents, Predictions
from fulltilt.deploy.policy import Policy
from fulltilt.evaluation.playing import Step


class Episode(NamedTuple):
    """Encoded, and in the algorithm's units."""

    observation: np.ndarray
    action: np.ndarray
    next_observation: np.ndarray


def episodes_of(task: Task, steps: list[Step]) -> list[Episode]:
    """One for each copy that `play` was given."""
    encode = task.observations.encode
    rows = [
        (encode(x.observation), task.actions.from_env(x.action), encode(x.outcome.observation))
        for x in steps
    ]
    columns, lengths = [np.stack(x) for x in zip(*rows, strict=True)], sum(x.playing for x in steps)
    return [Episode._make(x[:n, i] for x in columns) for i, n in enumerate(np.array(lengths))]


def predictions(policy: Policy, episodes: Sequence[Episode]) -> list[Predictions]:
    """For each episode. Each borrows the history of the one before it, and the first the last's."""
    lengths = [len(episode.action) for episode in episodes]
    steps = np.arange(max(lengths))
    # A short episode is repeated, so that it has a history to lend at every step.
    columns = (
        np.stack([x[steps % len(x)] for x in column], axis=1)
        for column in zip(*episodes, strict=True)
    )
    ended = (steps[:, None] + 1) % np.array([lengths]) == 0
    found = policy.predictions(
        BufferContents._make([*columns, ended, np.int32(len(steps)), None, None, None])
    )
    return [jax.tree.map(lambda x, i=i, n=n: x[:n, i], found) for i, n in enumerate(lengths)]


def errors(policy: Policy, episodes: Sequence[Episode]) -> tuple[float, float | None]:
    """The mean error, and that with another episode's history if there is another."""
    found = predictions(policy, episodes)
    own, swapped = (float(np.concatenate([x[i] for x in found]).mean()) for i in range(2))
    return own, swapped if len(episodes) > 1 else None
