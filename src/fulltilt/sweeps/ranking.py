"""Comparing settings over their seeds (Agarwal et al., 2021, arXiv:2108.13264)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fulltilt.runs.metrics import Rows

_RESAMPLES = 2_000
# In order of preference.
_RETURNS = ("eval_return", "episode_return")


class RankEntry(NamedTuple):
    """One combination of settings, scored over its seeds.

    Attributes:
        settings: The values of the swept settings.
        measure: The metric that is scored, such as "eval_return".
        score: The interquartile mean of `scores`.
        low: The lower end of that mean's 95% bootstrap interval.
        high: The upper end.
        scores: Each seed's score.
        missing: The number of runs that have failed, or have no score yet.
    """

    settings: dict[str, Any]
    measure: str | None
    score: float | None
    low: float | None
    high: float | None
    scores: list[float]
    missing: int


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half along the first axis, or of all if there are fewer than four."""
    cut = len(values) // 4
    return np.sort(values, axis=0)[cut : len(values) - cut].mean(0)


def interval(values: np.ndarray) -> np.ndarray:
    """The 95% percentile bootstrap interval of the interquartile mean, resampling whole runs."""
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    return np.percentile([interquartile_mean(values[draw]) for draw in draws], (2.5, 97.5), axis=0)


def rank(
    settings: Sequence[tuple[Mapping[str, object], Sequence[Rows]]], errors: Sequence[str] = ()
) -> list[RankEntry]:
    """Ranks combinations by return, or else by the first of `errors` that was logged.

    A setting that lost runs comes last, since those that survive would flatter it.
    """
    present = {name for _, curves in settings for rows in curves for row in rows for name in row}
    measure = next((name for name in (*_RETURNS, *errors) if name in present), None)
    entries = []
    for changes, curves in settings:
        scores = [x for rows in curves if measure and (x := _score(rows, measure)) is not None]
        score = low = high = None
        if scores:
            score = float(interquartile_mean(np.array(scores)))
            low, high = interval(np.array(scores)).tolist()
        missing = len(curves) - len(scores)
        entries.append(RankEntry(dict(changes), measure, score, low, high, scores, missing))
    sign = -1 if measure in _RETURNS else 1
    return sorted(entries, key=lambda x: (x.missing, sign * (x.score or 0)))


def _score(rows: Rows, measure: str) -> float | None:
    """A run's last evaluation, as the best of many is partly luck, or training's last tenth."""
    values = [row[measure] for row in rows if measure in row]
    last = 1 + len(values) // 10 if measure == "episode_return" else 1
    return float(np.mean(values[-last:])) if values else None
