"""Formats that store each episode by itself, as one log."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.data import storage
from fulltilt.data.log import UNUSABLE_PROBABILITIES, Log


class Episode(NamedTuple):
    # The parts of the observations, each with a row for every step, and perhaps a final one.
    observations: tuple[Any, ...]
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    # As in Minari's infos: a first value that belongs to the reset, then one for each step.
    log_probabilities: np.ndarray | None = None


def stacked(name: str, episodes: Iterable[Episode]) -> Log:
    """Its observations are a tuple of the parts."""
    parts: list[storage.Pile] = []
    columns: list[list[Any]] = []
    layout, has_probabilities = None, False
    for number, episode in enumerate(episodes):
        arrays = (*episode.observations, episode.actions)
        steps, rows = episode.rewards.size, {x.shape[:1] for x in episode.observations}
        if episode.actions.shape[:1] != (steps,) or rows not in ({(steps,)}, {(steps + 1,)}):
            raise InputError(
                f"episode {number} has {steps:,} rewards, but observations and actions of shapes "
                f"{', '.join(str(x.shape) for x in arrays)}. Record it again, or remove it."
            )
        if not steps:
            continue
        if (layout := layout or [x.shape[1:] for x in arrays]) != [x.shape[1:] for x in arrays]:
            raise InputError(f"episode {number} has other shapes than the first. Remove it.")
        parts = parts or [storage.Pile() for _ in episode.observations]
        for pile, part in zip(parts, episode.observations, strict=True):
            pile.add(part if isinstance(part, np.ndarray) else storage.joined([part]))
        place = np.arange(len(episode.observations[0]))
        # A final row repeats the last step's values, as fillers.
        filled, chances = np.minimum(place, steps - 1), episode.log_probabilities
        if chances is not None:
            has_probabilities = True
            chances = chances.ravel()[1:] if chances.size == steps + 1 else None
        columns.append(
            [
                episode.actions[filled],
                episode.rewards.reshape(-1)[filled],
                (place == steps - 1) & episode.terminated,
                place >= steps - 1,
                place == steps,
                np.full(len(place), np.nan) if chances is None else chances[filled],
            ]
        )
    if not columns:
        raise InputError("it holds no steps. Record it again.")
    actions, rewards, terminated, ended, finals, chances = map(
        np.concatenate, zip(*columns, strict=True)
    )
    usable = np.isfinite(chances).all()
    return Log(
        format=name,
        observations=tuple(pile.whole() for pile in parts),
        actions=actions,
        rewards=rewards,
        terminations=terminated,
        truncations=ended,
        finals=finals,
        log_probabilities=chances if usable else None,
        notes=[UNUSABLE_PROBABILITIES] if has_probabilities and not usable else [],
    )
