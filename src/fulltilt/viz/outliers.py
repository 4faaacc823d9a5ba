"""The range of a plot's values that is worth showing, if an outlier would flatten the rest."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

# How many times wider an outlier must make the range. Values that are better than the others are
# what the reader is looking for, so they are left out only if they dwarf them.
_IF_WORSE, _IF_BETTER = 10, 100
# The fraction of a curve's points that can be a spike.
_SPIKE = 0.05
_FEWEST_KEPT = 3


class Drawn(NamedTuple):
    """The values of one series: those of its lines, and of the edges of any band around them."""

    lines: np.ndarray
    band: np.ndarray = np.zeros(0)


def view(
    series: Sequence[Drawn], worse: Literal["low", "high"] | None
) -> tuple[float, float] | None:
    """The lowest and the highest value to show, or None if all of them fit.

    An outlier is one series, its band alone, or a spike in it. `worse` is the end of the scale that
    a failing run goes to, if that is known.
    """
    values = [np.concatenate(drawn) for drawn in series]
    low, high = min(x.min() for x in values), max(x.max() for x in values)
    best: tuple[float, float] | None = None
    lowest, highest = np.argmin([x.min() for x in values]), np.argmax([x.max() for x in values])
    for index in {int(lowest), int(highest)}:
        others, lines = [x for i, x in enumerate(values) if i != index], series[index].lines
        ordered, spike = np.sort(lines), max(1, int(_SPIKE * len(lines)))
        # From the least that could be left out to the most.
        for rest in (lines, ordered[spike:], ordered[:-spike], ordered[spike:-spike], lines[:0]):
            kept = np.concatenate([*others, rest])
            if len(kept) < _FEWEST_KEPT or not (span := np.ptp(kept)):
                continue
            beyond = {"low": kept.min() - low, "high": high - kept.max()}
            side = max(beyond, key=lambda name: beyond[name])
            # Of two series, one is the odd one only if it began like the other and then diverged.
            diverged = kept.min() - span <= lines[0] <= kept.max() + span
            is_worse = side == worse and (len(others) > 1 or len(rest) > 0 or diverged)
            # A rate is always shown whole.
            is_rate = worse != "high" and low >= 0 and high <= 1
            if not is_rate and beyond[side] > (_IF_WORSE if is_worse else _IF_BETTER) * span:
                if best is None or span < best[1] - best[0]:
                    best = float(kept.min()), float(kept.max())
                break
    return best
