"""Comparing settings over their seeds (Agarwal et al., 2021, arXiv:2108.13264)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulltilt.runs.metrics import Rows

_RESAMPLES = 2_000
# In order of preference.
_RETURNS = ("eval_return", "episode_return")


class RankEntry(NamedTuple):
    """One setting: the interquartile mean of its runs' scores, and that mean's 95% interval."""

    settings: dict[str, Any]
    measure: str | None
    score: float | None
    low: float | None
    high: float | None
    scores: list[float]
    # Runs that have failed, or have no score yet.
    missing: int


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Over the first axis. Of fewer than four values it is the mean."""
    cut = len(values) // 4
    return np.sort(values, axis=0)[cut : len(values) - cut].mean(0)


def interval(values: np.ndarray) -> np.ndarray:
    """The percentile bootstrap's, which resamples whole runs."""
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    return np.percentile([interquartile_mean(values[draw]) for draw in draws], (2.5, 97.5), axis=0)


def rank(
    settings: Sequence[tuple[Mapping[str, Any], Sequence[Rows]]], errors: Sequence[str] = ()
) -> list[RankEntry]:
    """By returns, or else by the lowest of the first of `errors` that was logged.

    A setting that lost runs comes last, since those that survive would flatter it.
    """
    present = {name for _, curves in settings for rows in curves for row in rows for name in row}
    measure = next((name for name in (*_RETURNS, *errors) if name in present), None)
    standings = []
    for changes, curves in settings:
        scores = [x for rows in curves if measure and (x := _score(rows, measure)) is not None]
        values: list[Any] = [None] * 3
        if scores:
            array = np.array(scores)
            values = [float(interquartile_mean(array)), *interval(array).tolist()]
        missing = len(curves) - len(scores)
        standings.append(RankEntry._make([dict(changes), measure, *values, scores, missing]))
    sign = -1 if measure in _RETURNS else 1
    return sorted(standings, key=lambda x: (x.missing, sign * (x.score or 0)))


def _score(rows: Rows, measure: str) -> float | None:
    """The last evaluation, since the best of many is partly luck, or training's last tenth."""
    values = [row[measure] for row in rows if measure in row]
    last = 1 + len(values) // 10 * (measure == "episode_return")
    return float(np.mean(values[-last:])) if values else None
