"""Detects columns that only number the rows, which would leak a row's position to a policy."""

import re
from collections.abc import Iterator

import numpy as np

from fulltilt.data import column_mapping

# Fewer rows than this can all differ, or rise, by chance.
_ENOUGH_ROWS = 20
_INDEX_NAME = r"(.*_)?(index|idx|row|line|record|serial|nr|no|num|number)"
# Seconds since 1970 have been above this since 2001.
_EPOCH_SECONDS = 1e9


def numbers_rows(name: str, sample: np.ndarray, *, is_first: bool) -> bool:
    """Whether a column is surely a row number, by its name or position and its first values."""
    if len(sample) < _ENOUGH_ROWS or not _distinct_integers(sample):
        return False
    counts_up = sample[0] in (0, 1) and bool((np.diff(sample) == 1).all())
    is_index = is_first and counts_up and not column_mapping.suggests_time(name)
    return is_index or bool(re.fullmatch(_INDEX_NAME, column_mapping.canonical(name)))


def is_suspect(name: str, values: np.ndarray) -> bool:
    """Whether a column looks like a row number or a timestamp, though it may be a reading."""
    if len(values) < _ENOUGH_ROWS:
        return False
    if column_mapping.suggests_time(name) and values.min() > _EPOCH_SECONDS:
        return True
    # Most columns are ruled out by their first rows, which saves sorting them.
    if not (_distinct_integers(values[:1000]) and _distinct_integers(values)):
        return False
    rises = values[1:] > values[:-1]
    is_shuffled_count = rises.any() and np.ptp(values) == len(values) - 1
    return bool(rises.all() or is_shuffled_count or column_mapping.names_rows(name))


def single_columns(
    columns: tuple[tuple[str, int], ...], observations: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the values of each column that is not a list."""
    start = 0
    for name, width in columns:
        if width == 1:
            yield name, observations[:, start]
        start += width


def _distinct_integers(values: np.ndarray) -> bool:
    whole = np.isfinite(values).all() and not (values % 1).any()
    return bool(whole) and len(np.unique(values)) == len(values)
