"""Parses a column of steps, times or dates into numbers that can be compared."""

import contextlib
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulltilt.core.errors import InputError
from fulltilt.data.io.tables import cells

DAY = 86_400
_DATES = (
    *("", "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# The date that strptime gives to a bare time of day, in days since 1970.
_NO_DATE = -25_567


class TimeColumn(NamedTuple):
    """A column that can order rows."""

    name: str
    # Times and dates are in seconds.
    values: np.ndarray
    # Whether it counts steps, and so rises by 1.
    counts: bool
    # Whether it can start again, as numbers and times of day can and dates cannot.
    restarts: bool
    of_day: bool = False


def parse(name: str, column: pa.Array, counter: bool, place: Callable[[int], str]) -> TimeColumn:
    """A column's values in seconds or steps. `counter` says that its name is a step count's."""
    if cells.is_text(column):
        column = _times(name, pc.utf8_trim_whitespace(column.cast(pa.string())), place)
    kind = column.type
    if not pa.types.is_temporal(kind):
        values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return TimeColumn(name, values, counter and not (np.nan_to_num(values) % 1).any(), True)
    ticks = column.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    values = ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    # Only dates have no unit: date32 counts days, and date64 milliseconds.
    values = (
        values * DAY if kind == pa.date32() else values / _PER_SECOND[getattr(kind, "unit", "ms")]
    )
    of_day = pa.types.is_time(kind) or bool((values // DAY == _NO_DATE).any())
    return TimeColumn(name, values % DAY if of_day else values, False, of_day, of_day)


def on_date(time: TimeColumn, date: TimeColumn) -> TimeColumn:
    """One time from a column of times of day and a column of dates."""
    return TimeColumn(f"{date.name} and {time.name}", date.values + time.values, False, False)


def _times(name: str, text: pa.Array, place: Callable[[int], str]) -> pa.Array:
    """Text as timestamps or numbers, in the one format that fits every cell."""
    text = pc.if_else(pc.equal(text, ""), None, text)
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.timestamp("ns"), pa.float64()):
        try:
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    first = text.drop_null()[:1]
    # Labels such as Day 1 and Day 2 count as their numbers.
    if label := re.fullmatch(r"([A-Za-z]+[ _]?)\d+", first[0].as_py()):
        with contextlib.suppress(pa.ArrowInvalid):
            return pc.replace_substring_regex(text, f"^{label[1]}", "").cast(pa.float64())
    forms = [(date + time).strip() for date, time in itertools.product(_DATES, _TIMES)][1:]
    fitting = [f for f in forms if pc.strptime(first, f, "s", error_is_null=True).null_count == 0]
    parsed = [pc.strptime(text, form, "s", error_is_null=True) for form in fitting]
    whole = [times for times in parsed if times.null_count == text.null_count]
    remedy = "Write times like 2024-03-01 14:30:00."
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
