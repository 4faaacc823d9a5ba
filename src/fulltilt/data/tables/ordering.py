"""Putting a table's rows in order, and finding the breaks between episodes that no flag marks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fulltilt.data import episodes
from fulltilt.data.reading import Reading, written
from fulltilt.data.tables.clocks import DAY, Clock

# A pause this many times the usual step means that rows are missing.
_GAP = 3


@dataclass
class Arrangement:
    """The rows in order. Each other array says, for each place in that order, what follows it."""

    order: np.ndarray
    # Whether the next row has the same identifier, and whether it is not the following step.
    together: np.ndarray
    breaks: np.ndarray
    # The breaks at which rows are missing, so that the episode did not end, and how many steps
    # are missing there, where a count shows it.
    cuts: np.ndarray
    missing: np.ndarray
    # Whether only the file's own order puts the next row after this one.
    unordered: np.ndarray
    interleaved: bool
    clock: Clock | None = None
    # Why the rows cannot be put in order, if they cannot.
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def arranged(
    group: np.ndarray,
    clocks: list[Clock],
    marked: np.ndarray,
    ids: Sequence[str],
    reading: Reading,
) -> Arrangement:
    """`marked` has the rows with an ending flag, and `ids` the columns that `group` comes from."""
    order = np.argsort(group, kind="stable")
    together = np.append(np.diff(group[order]) == 0, False)
    found = Arrangement(
        order,
        together,
        breaks=~together,
        cuts=np.zeros(len(order), bool),
        missing=np.zeros(len(order), np.int64),
        unordered=together,
        interleaved=bool((np.diff(group) < 0).any()),
    )
    if found.interleaved:
        found.notes.append("Episodes were interleaved, so the rows of each were brought together.")
    clocks = [_past_midnight(c._replace(values=_filled(c.values, found)), found) for c in clocks]
    was_sorted = False
    for current in clocks.copy():
        falls = together & (steps_of(current.values, order) < 0)
        if not falls.any():
            break
        by_time = order[np.lexsort((current.values[order], group[order]))]
        if current.restarts and (steps_of(current.values, by_time)[together] == 0).any():
            continue
        if (unwrapped := _hours_past_midnight(current, found)) is not None:
            clocks = [unwrapped if other is current else other for other in clocks]
            break
        if _overlap(falls, marked[order], by_time, found):
            break
        is_guess = not reading.order_column
        if (
            is_guess
            and flags_close(marked[order], together)
            and not flags_close(marked[by_time], together)
        ):
            clocks = [other for other in clocks if other is not current]
            found.warnings.append(
                f"Kept the file's order, as sorting by {current.name} would move the ending flags "
                "off the last rows of episodes. If it is a reading and not a time, name it among "
                "the --observation-columns."
            )
            continue
        found.notes.append(f"Sorted the rows of each episode by {current.name}.")
        found.order, was_sorted = by_time, True
        break
    if clocks:
        _split(found, clocks[0], marked[found.order], ids, was_sorted=was_sorted)
    return found


def steps_of(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each place in the order, the change to the next one. The last is 0."""
    ordered = values[order]
    return np.diff(ordered, append=ordered[-1:])


def flags_close(marked: np.ndarray, together: np.ndarray) -> bool:
    """Whether the ending flags lie on the last rows of their groups, which confirms the order."""
    telling = marked & (together | np.roll(together, 1))
    return bool(telling.sum() >= 3 and together[telling].mean() <= 0.1)


def _split(
    found: Arrangement, clock: Clock, marked: np.ndarray, ids: Sequence[str], *, was_sorted: bool
) -> None:
    """Adds the breaks at which the clock starts again or jumps ahead."""
    together, steps = found.together, steps_of(clock.values, found.order)
    usual = np.median(steps[together]) if together.any() else 0
    regular = usual > 0 and np.mean(np.abs(steps[together] - usual) <= usual / 2) >= 0.8
    again = together & (steps <= 0 if clock.counts else steps < 0)
    gaps = together & regular & (steps > (1.5 if clock.counts else _GAP) * usual)
    for where, what in ((again, "starts again"), (gaps, "jumps ahead")):
        if count := np.count_nonzero(where):
            found.notes.append(f"Split episodes at {count:,} places where {clock.name} {what}.")
    # A real restart follows an ending flag, or goes back to near the clock's first value.
    first = clock.values.min() if clock.counts else np.quantile(clock.values, 0.25)
    stray = again & ~marked & (np.roll(clock.values[found.order], -1) > first)
    found.clock, found.breaks = clock, found.breaks | again | gaps
    found.unordered = together & (steps == 0) & ~again
    # With no identifier, a pause in time is all that separates episodes, so it is an ending.
    found.cuts = (gaps & bool(ids or clock.counts)) | (stray & (steps == 0))
    if clock.counts:
        found.missing[gaps] = np.minimum(np.round(steps[gaps] / usual) - 1, 2**31)

    units = f"add the column that tells them apart to {written('episode_columns', *ids)}"
    leaps = together & ~again & ~gaps & ~marked & (steps > 1) & (clock.counts and not regular)
    strays, pairs = np.count_nonzero(stray), np.count_nonzero(together)
    if strays:
        problem = (
            f"{clock.name} repeats or goes back in the middle of an episode at {strays:,} places, "
            "so it cannot put the rows in order. If rows were logged twice, remove the copies. If "
            f"they belong to different units, {units}."
        )
        if strays >= 3 and strays + np.count_nonzero(leaps) > 0.1 * pairs:
            found.problem = problem
        else:
            found.warnings.append(problem)
    elif leaps.any():
        found.warnings.append(
            f"{clock.name} rises unevenly, so missing rows cannot be found, and each row is taken "
            "to lead to the next. If it counts steps, restore the rows that are missing."
        )
    if ties := np.count_nonzero(found.unordered):
        (found.warnings if was_sorted else found.notes).append(
            f"{ties:,} rows repeat the {clock.name} of the row before, and keep the file's order. "
            f"If they belong to different units, {units}."
        )


def _overlap(
    falls: np.ndarray, marked: np.ndarray, by_time: np.ndarray, found: Arrangement
) -> bool:
    """Whether the flags mark whole episodes, each in order, which sorting would mix together."""
    groups = np.cumsum(np.roll(~found.together, 1))
    if (falls & ~marked).any() or not (np.diff(groups[marked]) == 0).any():
        return False
    episode = np.empty(len(by_time), np.int64)
    episode[found.order] = np.cumsum(np.roll(marked | ~found.together, 1))
    return bool(np.count_nonzero(np.diff(episode[by_time])) >= episode.max())


def _past_midnight(clock: Clock, found: Arrangement) -> Clock:
    """A time of day that runs on through midnight, as a time that keeps rising."""
    steps = np.where(found.together, steps_of(clock.values, found.order), 0)
    if not clock.of_day or (steps % DAY >= DAY / 2).any():
        return clock
    return _unwrapped(clock, found.order, steps < 0, DAY)


def _hours_past_midnight(clock: Clock, found: Arrangement) -> Clock | None:
    """The same for plain numbers, if they rise evenly but for starting again at 24."""
    steps = np.where(found.together, steps_of(clock.values, found.order), 0)
    is_hour = not clock.counts and 0 <= clock.values.min() <= clock.values.max() <= 24
    strides = steps[found.together] % 24
    if not is_hour or np.ptp(strides) > 1e-6 or strides[0] >= 12:
        return None
    return _unwrapped(clock, found.order, steps < 0, 24)


def _unwrapped(clock: Clock, order: np.ndarray, wraps: np.ndarray, period: float) -> Clock:
    values = clock.values.copy()
    values[order] += period * np.cumsum(np.roll(wraps, 1))
    return clock._replace(values=values)


def _filled(values: np.ndarray, found: Arrangement) -> np.ndarray:
    """Gives a time to the final observations that have none.

    Each follows the row before it or, if the rows are out of order, all the rows of its group.
    """
    ordered = values[found.order]
    if not (missing := np.isnan(ordered)).any():
        return values
    steps, ends = np.diff(ordered[~missing]), ~found.together
    step = steps[steps > 0].min() if (steps > 0).any() else 1
    before = ordered[np.maximum.accumulate(np.where(missing, 0, np.arange(len(ordered))))]
    starts = episodes.starts(ends)
    falls = (found.together & (steps_of(values, found.order) < 0)).sum()
    if falls > missing.sum() and np.add.reduceat(missing, starts).max() == 1:
        before = np.repeat(np.fmax.reduceat(ordered, starts), episodes.lengths(ends))
    filled = values.copy()
    filled[found.order[missing]] = before[missing] + step
    return filled
