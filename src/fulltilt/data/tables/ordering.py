"""Putting a table's rows in order, and finding the breaks between episodes that no flag marks."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulltilt.core.errors import InputError
from fulltilt.data.tables import cells

_DATES = ("", "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d %b %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# A pause this many times the usual step means that rows are missing.
_GAP = 3


class Clock(NamedTuple):
    name: str
    values: np.ndarray
    # A count of steps rises by 1. Only numbers can start again, and dates cannot.
    counts: bool
    restarts: bool


def clock(name: str, column: pa.Array, counter: bool, place: Callable[[int], str]) -> Clock:
    if cells.is_text(column):
        column = _times(name, pc.utf8_trim_whitespace(column.cast(pa.string())), place)
    dated = pa.types.is_temporal(column.type)
    if dated:
        column = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    counts = counter and not dated and not (np.nan_to_num(values) % 1).any()
    return Clock(name, values, counts, not dated)


def arranged(
    group: np.ndarray, clocks: list[Clock], notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order, and for each place in that order, whether a break follows it."""
    order = np.argsort(group, kind="stable")
    if (np.diff(group) < 0).any():
        notes.append("Episodes were interleaved, so the rows of each were brought together.")
    together = np.diff(group[order]) == 0
    # A row with a final observation may have no time, and then stays behind the row before it.
    clocks = [c._replace(values=_filled(c.values, order)) for c in clocks]
    for current in clocks:
        if not (np.diff(current.values[order])[together] < 0).any():
            break
        by_time = order[np.lexsort((current.values[order], group[order]))]
        repeats = (np.diff(current.values[by_time])[together] == 0).any()
        if not (repeats and current.restarts):
            notes.append(f"Sorted the rows of each episode by {current.name}.")
            order = by_time
            break
    breaks = ~together
    for current in clocks[:1]:
        steps = np.diff(current.values[order])
        usual = np.median(steps[together]) if together.any() else 0
        regular = usual > 0 and np.mean(np.abs(steps[together] - usual) <= usual / 2) >= 0.8
        again = steps <= 0 if current.counts else steps < 0
        gaps = regular & (steps > (1.5 if current.counts else _GAP) * usual)
        for found, what in ((again, "starts again"), (gaps, "jumps ahead")):
            if count := np.count_nonzero(found & together):
                notes.append(f"Split episodes at {count:,} places where {current.name} {what}.")
        if ties := np.count_nonzero(together & (steps == 0) & ~again):
            notes.append(
                f"{ties:,} rows repeat the {current.name} of the row before, and keep the file's "
                "order. If they are other units' rows, name the unit with --episode-columns."
            )
        breaks = breaks | again | gaps
    return order, np.append(breaks, True)


def _filled(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    ordered = values[order]
    if not (missing := np.isnan(ordered)).any():
        return values
    last = np.maximum.accumulate(np.where(missing, 0, np.arange(len(order))))
    steps = np.diff(ordered[~missing])
    filled = np.empty_like(values)
    filled[order] = ordered[last] + missing * (steps[steps > 0].min() if (steps > 0).any() else 1)
    return filled


def _times(name: str, text: pa.Array, place: Callable[[int], str]) -> pa.Array:
    text = pc.if_else(pc.equal(text, ""), None, text)
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.timestamp("ns"), pa.float64()):
        try:
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    first = text.drop_null()[:1]
    forms = [(date + time).strip() for date, time in itertools.product(_DATES, _TIMES)][1:]
    fitting = [f for f in forms if pc.strptime(first, f, "s", error_is_null=True).null_count == 0]
    parsed = [pc.strptime(text, form, "s", error_is_null=True) for form in fitting]
    whole = [times for times in parsed if times.null_count == text.null_count]
    remedy = "Write times like 2024-03-01 14:30:00, or use the file's order with --ignore-columns."
    if not whole:
        failed = min(parsed, key=lambda x: x.null_count).is_null() if parsed else text.is_valid()
        row = int(np.argmax(np.asarray(pc.and_(failed, text.is_valid()))))
        raise InputError(
            f"{place(row)}, column {name!r} holds {text[row].as_py()[:40]!r}, which is neither a "
            f"number nor a time like the others. {remedy}"
        )
    if len({np.diff(times.drop_null().to_numpy()).tobytes() for times in whole}) > 1:
        raise InputError(f"does the day or the month come first in column {name!r}? {remedy}")
    return whole[0]
