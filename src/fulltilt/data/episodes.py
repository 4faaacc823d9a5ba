"""Where episodes end, and how."""

import numpy as np

from fulltilt.data.reading import Endings


def starts(ended: np.ndarray) -> np.ndarray:
    """The first row of each episode. The last row always ends one."""
    return np.concatenate([[0], np.flatnonzero(ended[:-1]) + 1])


def lengths(ended: np.ndarray) -> np.ndarray:
    return np.diff(starts(ended), append=len(ended))


def times(ended: np.ndarray) -> np.ndarray:
    """For each row, the rows before it in its episode."""
    return np.arange(len(ended)) - np.repeat(starts(ended), lengths(ended))


def returns(rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
    return np.add.reduceat(rewards, starts(ended), dtype=np.float64)


def at_time_limit(ended: np.ndarray) -> np.ndarray:
    """The last rows of the longest episodes, if several share that length."""
    sizes = lengths(ended)
    longest = (sizes == sizes.max()) & (sizes > 1)
    limit = np.zeros(len(ended), bool)
    limit[np.cumsum(sizes)[longest] - 1] = longest.sum() > 1
    return limit


def judged(
    terminated: np.ndarray, ended: np.ndarray, how: Endings, mixed: bool
) -> tuple[np.ndarray, list[str]]:
    """Which endings are terminations. If they are `mixed`, those marked so may be time limits."""
    if how in ("terminated", "truncated"):
        return ended & (how == "terminated"), [f"Took every ending for {how}, as asked."]
    if how == "auto" and not mixed:
        return terminated, []
    endings = terminated if terminated.any() or how == "auto" else ended
    limit = endings & at_time_limit(ended)
    note = f"Took all {endings.sum():,} endings for terminations"
    if limit.any():
        note = (
            f"Took {limit.sum():,} endings at the greatest length, {lengths(ended).max():,} steps, "
            f"for time limits, and the other {(endings & ~limit).sum():,} for terminations"
        )
    return endings & ~limit, [f"{note} (--endings changes that)."] * bool(endings.any())
