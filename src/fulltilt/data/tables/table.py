"""What the reader of a kind of table offers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

# Guesses about a column's content look at this many rows.
SAMPLE_ROWS = 2000


class Batch(NamedTuple):
    """Consecutive rows. A column holds numbers, text, or lists of either."""

    columns: Mapping[str, pa.Array]
    # From a row's index in the batch to its place in the file, in words.
    place: Callable[[int], str]


class Table(Protocol):
    format: str
    names: list[str]
    sample: dict[str, pa.Array]
    # The decimal mark of numbers written as text, if the file shows which it uses.
    decimal: str | None
    notes: list[str]

    def batches(self, names: Sequence[str], numeric: Sequence[str]) -> Iterator[Batch]:
        """These columns. The `numeric` ones may be parsed as numbers, where that is quicker."""


def counted_from(first: int, unit: str = "row") -> Callable[[int], str]:
    return lambda index: f"{unit} {first + index}"
