"""Where episodes end, and how."""

import numpy as np

from fulltilt.data.reading import Endings


def starts(ended: np.ndarray) -> np.ndarray:
    """The first row of each episode. The last row always ends one."""
    return np.concatenate([[0], np.flatnonzero(ended[:-1]) + 1])


def lengths(ended: np.ndarray) -> np.ndarray:
    return np.diff(starts(ended), append=len(ended))


def times(ended: np.ndarray, missing: np.ndarray | None = None) -> np.ndarray:
    """For each row, the steps before it in its episode. Some may be `missing` after each row."""
    steps = np.arange(len(ended))
    if missing is not None:
        steps += np.cumsum(missing) - missing
    return steps - np.repeat(steps[starts(ended)], lengths(ended))


def returns(rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
    return np.add.reduceat(rewards, starts(ended), dtype=np.float64)


def at_time_limit(ended: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """The last rows of the longest episodes, if several share that length."""
    longest = ended & (ages == ages.max()) & (ages > 0)
    return longest & (longest.sum() > 1)


def judged(
    terminated: np.ndarray, ended: np.ndarray, ages: np.ndarray, how: Endings, mixed: bool
) -> tuple[np.ndarray, list[str]]:
    """Which endings are terminations. If they are `mixed`, those marked so may be time limits.

    `ages` counts the steps before each one in its episode.
    """
    if how in ("terminated", "truncated"):
        return ended & (how == "terminated"), [f"Took every ending for {how}, as asked."]
    if how == "auto" and not mixed:
        return terminated, []
    endings = terminated if terminated.any() or how == "auto" else ended
    limit = endings & at_time_limit(ended, ages)
    note = f"Took all {endings.sum():,} endings for terminations"
    if limit.any():
        note = (
            f"Took {limit.sum():,} endings at the greatest length, {ages.max() + 1:,} steps, "
            f"for time limits, and the other {(endings & ~limit).sum():,} for terminations"
        )
    return endings & ~limit, [f"{note} (--endings changes that)."] * bool(endings.any())
