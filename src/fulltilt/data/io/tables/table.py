"""The interface of a table's file format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

# Guesses about a column's content look at this many rows.
SAMPLE_ROWS = 2000


class RowBatch(NamedTuple):
    """Consecutive rows. A column holds numbers, text, or lists of either."""

    columns: Mapping[str, pa.Array]
    # From a row's index in the batch to its place in the file, in words.
    place: Callable[[int], str]


class Table(Protocol):
    """An open table. `sample` has the first rows of each column, from which roles are guessed."""

    format: str
    names: list[str]
    sample: dict[str, pa.Array]
    # The decimal mark of numbers written as text, if the file shows which it uses.
    decimal: str | None
    notes: list[str]

    def batches(self, names: Sequence[str], numeric: Sequence[str]) -> Iterator[RowBatch]:
        """These columns. The `numeric` ones may be parsed as numbers, where that is quicker."""


def counted_from(first: int, unit: str = "row") -> Callable[[int], str]:
    """A `RowBatch.place` for a batch whose first row has this number."""
    return lambda index: f"{unit} {first + index}"
