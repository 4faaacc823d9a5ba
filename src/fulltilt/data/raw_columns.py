"""From a table's own columns to features: categories are one-hot, and gaps are filled and marked.

Loading, a trained policy and its ONNX model all use `encode`, so they cannot differ.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fulltilt.core.spaces import ObservationSpec, Part, RawColumn

MISSING_TEXTS = ("", "nan", "na", "n/a", "#n/a", "null", "<na>")
# The index of a blank cell, and of a category that training never met.
NO_CATEGORY = -1


def category_key(value: object) -> str:
    """The form that all spellings of one category share. A blank cell's is empty."""
    text = unicodedata.normalize("NFKC", " ".join(str("" if value is None else value).split()))
    # A column of whole numbers that has gaps is often stored as floats.
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", text.casefold()).rstrip(".")
    return "" if text in MISSING_TEXTS else text


def spec_of(raw: Sequence[RawColumn]) -> ObservationSpec:
    """The space of the features of these columns."""
    columns = list[tuple[str, int]]()
    for column in raw:
        if column.categories:
            columns += [(f"{column.name}={label}", 1) for label in column.categories]
        else:
            columns += [(column.name, column.width)]
            columns += [(f"{column.name} is missing", 1)] * column.marked
    part = Part((), "real", (sum(width for _, width in columns),))
    return ObservationSpec((part,), tuple(columns), raw=tuple(raw))


def encode(
    raw: Sequence[RawColumn], values: Sequence[Any], earlier: Sequence[Any] | None = None
) -> Any:
    """The features, with axes (row, feature), from NumPy or JAX arrays.

    Args:
        raw: The columns.
        values: For each, with axes (row, value): its numbers, in which NaN is a gap, or the index
            of its category.
        earlier: Likewise, each column's last readings before these rows, where there are any.
    """
    numpy, features = values[0].__array_namespace__(), []
    for index, (column, value) in enumerate(zip(raw, values, strict=True)):
        if column.categories:
            features.append(value == np.arange(len(column.categories), dtype=np.int32)[None])
            continue
        if not column.fill:
            features.append(value)
            continue
        is_gap = value != value
        for sentinel in column.sentinels:
            is_gap |= value == np.float32(sentinel)
        fill = np.array(column.fill, np.float32)[None]
        if column.carried and earlier is not None:
            fill = numpy.where(earlier[index] != earlier[index], fill, earlier[index])
        features.append(numpy.where(is_gap, fill, value))
        if column.marked:
            features.append(is_gap.astype(np.float32).max(1, keepdims=True))
    return numpy.concat([x.astype(np.float32) for x in features], axis=1)


def encode_steps(
    raw: Sequence[RawColumn], values: Sequence[Any], earlier: Sequence[Any] | None = None
) -> Any:
    """`encode` for consecutive steps, with leading axes (row, step). Gaps look back along them."""
    steps = []
    for step in range(values[0].shape[1]):
        steps.append(encode(raw, [value[:, step] for value in values], earlier))
        earlier = readings(raw, steps[-1])
    return steps[0].__array_namespace__().stack(steps, axis=1)


def readings(raw: Sequence[RawColumn], features: Any) -> list[Any]:
    """For each column, its filled numbers or its one-hot features."""
    return [features[:, own] for own, _ in _places(raw)]


def indicators(spec: ObservationSpec) -> np.ndarray:
    """The mask of the features that stand for a category or mark a gap."""
    flags = np.zeros(spec.size, bool)
    for column, (own, mark) in zip(spec.raw, _places(spec.raw), strict=True):
        flags[own], flags[mark] = bool(column.categories), True
    return flags


def recoded(
    features: np.ndarray, have: Sequence[RawColumn], want: Sequence[RawColumn]
) -> tuple[np.ndarray, list[str]]:
    """Features of the columns `have`, as those of the like columns `want`.

    Also returns the names of the columns that have categories which `want` lacks.
    """
    values, earlier, unknown = [], [], []
    for source, target, (own, mark) in zip(have, want, _places(have), strict=True):
        value = features[:, own]
        if source.categories:
            places = {category_key(label): n for n, label in enumerate(target.categories)}
            indices = [places.get(category_key(x), NO_CATEGORY) for x in source.categories]
            unknown += [target.name] * (NO_CATEGORY in indices)
            value = np.where(value.any(1), np.array(indices)[value.argmax(1)], NO_CATEGORY)[:, None]
        # A filled cell that differs from the column's own fill is an earlier reading.
        is_fill = value == np.array(source.fill or np.nan, np.float32)
        earlier.append(np.where(is_fill, np.nan, value))
        if source.marked and target.fill:
            value = np.where((features[:, mark] > 0) & (is_fill | source.carried), np.nan, value)
        values.append(value)
    return encode(want, values, earlier), unknown


def reordered(
    features: np.ndarray, have: Sequence[RawColumn], order: Sequence[int]
) -> tuple[np.ndarray, list[RawColumn]]:
    """Only the columns at these positions, and their features."""
    places = list(_places(have))
    parts = [features[:, places[index][0].start : places[index][1].stop] for index in order]
    return np.concatenate(parts, axis=1), [have[index] for index in order]


def _places(raw: Sequence[RawColumn]) -> Iterator[tuple[slice, slice]]:
    """Where each column's own features are, and where its mark of a gap is."""
    start = 0
    for column in raw:
        stop = start + (len(column.categories) or column.width)
        yield slice(start, stop), slice(stop, stop + column.marked)
        start = stop + column.marked
