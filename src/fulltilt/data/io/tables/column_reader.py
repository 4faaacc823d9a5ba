"""Reads the mapped columns of a table, batch by batch, into compact arrays."""

import bisect
import contextlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulltilt.core.errors import InputError
from fulltilt.data import storage
from fulltilt.data.column_mapping import ColumnMapping
from fulltilt.data.io import limits
from fulltilt.data.io.options import ReadOptions
from fulltilt.data.io.tables import cells
from fulltilt.data.io.tables.cells import CellParser
from fulltilt.data.io.tables.table import RowBatch, Table
from fulltilt.data.raw_columns import MISSING_TEXTS, NO_CATEGORY

_SEVERAL = (
    "observation",
    "next_observation",
    "action",
    "mask",
    "next_mask",
    "reward_numbers",
    "reward_texts",
)
_SINGLE = ("reward", "terminated", "truncated", "done", "log_probability", "probability")
# A column with this many different texts has shown what it holds.
_MAX_WORDS = 10_000


class ColumnReader:
    """Collects rows in the files' order, without blank ones. NaN stands for an empty cell."""

    def __init__(
        self, mapping: ColumnMapping, first: Table, reading: ReadOptions, unused: Sequence[str]
    ) -> None:
        """The `unused` columns have no role. They are kept unparsed, if every file has them."""
        self._reading = reading
        # For each column that has a bad cell, where the first is and what it holds.
        self.faults: dict[str, str] = {}
        self._unused = {name: list[pa.Array]() for name in unused}
        # Observed columns that begin with words, which may be truth values or categories.
        self._words = {
            name: Counter[str]()
            for name in mapping.observation
            if cells.content(first.sample[name], "$^") in ("text", "empty")
            and name not in mapping.categories
        }
        groups = {role: getattr(mapping, role) for role in _SEVERAL}
        groups |= {role: [getattr(mapping, role)] for role in _SINGLE if getattr(mapping, role)}
        self.groups = {role: names for role, names in groups.items() if names}
        # For each column of text actions, a number for each label in the order met.
        self.labels: dict[str, dict[str, int]] = {
            name: {} for name in mapping.action if _holds_labels(first.sample[name], reading)
        }
        # The same for the observed categories, and for the text that the reward's formula tests.
        self.categories = {name: dict[str, int]() for name in mapping.categories}
        self.reward_labels = {name: dict[str, int]() for name in mapping.reward_texts}
        pairs = zip(mapping.next_observation, mapping.observation, strict=False)
        self._texts = {
            "action": self.labels,
            "observation": self.categories,
            "next_observation": {x: self.categories[y] for x, y in pairs if y in self.categories},
            "reward_texts": self.reward_labels,
        }
        self._ids = {name: dict[str, int]() for name in (*mapping.episode, mapping.agent) if name}
        self._times = {name: list[pa.Array]() for name in (mapping.order, mapping.time) if name}
        self._numeric = [
            name
            for role, names in self.groups.items()
            for name in names
            if name not in self._texts.get(role, ())
        ]
        parser = CellParser(lambda row: "an early row", first.decimal, reading, {})
        self.widths = {
            name: parser.width(name, first.sample[name])
            for name in self._numeric
            if cells.content(first.sample[name]) == "list"
        }
        self._buffers: dict[str, storage.SpillBuffer] = defaultdict(storage.SpillBuffer)
        self._places: list[tuple[str, Callable[[int], str]]] = []
        self._starts, self.rows = list[int](), 0

    def add(self, table: Table, file: str, number: int) -> None:
        """Reads one shard, given its file's name and its number among the shards."""
        texts = [name for labels in self._texts.values() for name in labels]
        names = list(dict.fromkeys([*self._numeric, *texts, *self._ids, *self._times]))
        for name in names:
            if name not in table.names:
                raise InputError(
                    f"it has no column {name!r}, which the first file has. Give every file the "
                    "same columns."
                )
        self._unused = {name: x for name, x in self._unused.items() if name in table.names}
        plain_numbers = [
            name
            for name in (*self._numeric, *self._times)
            if name not in texts and cells.is_plain_number(table.sample[name], table.decimal)
        ]
        for batch in _read_ahead(table.batches([*names, *self._unused], plain_numbers)):
            batch = _without_blank_rows(batch, names)
            if count := len(batch.columns[names[0]]):
                self._add(batch, CellParser(batch.place, table.decimal, self._reading, self.faults))
                self._buffers["file"].add(np.full(count, number, np.int32))
                self._places.append((file, batch.place))
                self._starts.append(self.rows)
                self.rows += count
                limits.require(self.rows, limits.ROWS, "rows", "Use fewer episodes.")

    def arrays(self) -> dict[str, np.ndarray]:
        """The values of each role, with axes (row, value)."""
        pa.default_memory_pool().release_unused()
        return {role: self._buffers[role].joined() for role in self.groups}

    def ids(self) -> dict[str, np.ndarray]:
        """For each column that identifies episodes, a number for each value in the order met."""
        for name, known in self._ids.items():
            for text in known:
                if text.casefold() in ("total", "totals", "grand total", "sum"):
                    raise InputError(f"column {name!r} has a row of {text!r}. Remove that row.")
        return {name: self._buffers[f"id {name}"].joined() for name in self._ids}

    def files(self) -> np.ndarray:
        """The number of the shard that each row came from."""
        return self._buffers["file"].joined()

    def time_column(self, name: str) -> pa.Array:
        if name in self.faults:
            raise InputError(f"{self.faults[name]}. Correct it.")
        return _joined(self._times.pop(name))

    def unused(self) -> dict[str, pa.Array]:
        found = {}
        for name, chunks in self._unused.items():
            # Nothing depends on these columns, so one whose types cannot be joined is passed over.
            with contextlib.suppress(pa.ArrowException):
                found[name] = _joined(chunks)
        return found

    def text_columns(self) -> dict[str, str]:
        """The observed columns that turned out to hold text, each with a word from it."""
        found = {n: cells.category(x, self._reading.missing_in(n)) for n, x in self._words.items()}
        return {name: word for name, word in found.items() if word}

    def columns_of(self, role: str) -> list[str]:
        """The name of the column that each of a role's values comes from."""
        return [name for name in self.groups[role] for _ in range(self.widths.get(name, 1))]

    def column_of(self, role: str, value: int) -> str:
        return self.columns_of(role)[value]

    def place(self, row: int) -> str:
        """Where a row is in the files, in words, such as "part-2.csv: row 7"."""
        index = bisect.bisect_right(self._starts, row) - 1
        file, place = self._places[index]
        within = place(row - self._starts[index])
        return f"{file}: {within}" if file else within

    def _add(self, batch: RowBatch, parser: CellParser) -> None:
        for role, names in self.groups.items():
            columns = []
            for name in names:
                column = batch.columns[name]
                if name in (labels := self._texts.get(role, {})):
                    numbers = _numbered(column, labels[name])
                    # A blank category is no gap.
                    is_category = role.endswith("observation")
                    columns.append(
                        np.nan_to_num(numbers, nan=NO_CATEGORY)[None]
                        if is_category
                        else numbers[None]
                    )
                elif name in self.widths:
                    columns.append(parser.lists(name, column, self.widths[name]).T)
                else:
                    columns.append(parser.numbers(name, column)[None])
            # An action may be a label such as an item's number, which float32 would round.
            exact = role in ("action", "probability", "reward_numbers")
            self._buffers[role].add(np.concatenate(columns, dtype="f8" if exact else "f4").T.copy())
        for name, known in self._ids.items():
            self._buffers[f"id {name}"].add(_numbered(batch.columns[name], known))
        for name, chunks in self._times.items():
            column = batch.columns[name]
            if cells.is_text(column) and cells.content(column[:200], "$^") == "number":
                column = pa.array(parser.numbers(name, column))
            chunks.append(column)
        for name, chunks in self._unused.items():
            chunks.append(batch.columns[name])
        for name, counts in self._words.items():
            if cells.is_text(batch.columns[name]) and len(counts) < _MAX_WORDS:
                counts += cells.words(batch.columns[name])


def _joined(chunks: list[pa.Array]) -> pa.Array:
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [chunk.cast(pa.string()) for chunk in chunks]
    return pa.concat_arrays(chunks)


def _read_ahead(batches: Iterator[RowBatch]) -> Iterator[RowBatch]:
    """The same batches, with a thread parsing the next while this one is checked."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, batches, None)
        while batch := coming.result():
            coming = thread.submit(next, batches, None)
            yield batch


def _holds_labels(sample: pa.Array, reading: ReadOptions) -> bool:
    if reading.action_kind == "continuous":
        return False
    return cells.content(sample, "true|false") == "text"


def _numbered(column: pa.Array, known: dict[str, int]) -> np.ndarray:
    """Each cell's number in `known`, which new texts are added to. An empty cell is NaN."""
    if hasattr(column.type, "value_type"):
        column = pa.array(map(str, column.to_pylist()))
    encoded = column.dictionary_encode(null_encoding="encode")
    spaced = (
        "" if x is None else str(x).replace("\0", " ") for x in encoded.dictionary.to_pylist()
    )
    texts = (unicodedata.normalize("NFC", " ".join(text.split())) for text in spaced)
    numbers = [
        np.nan if x.casefold() in MISSING_TEXTS else known.setdefault(x, len(known)) for x in texts
    ]
    return np.array(numbers, np.float64)[encoded.indices.to_numpy()]


def _without_blank_rows(batch: RowBatch, names: list[str]) -> RowBatch:
    blank = None
    for name in names:
        column = batch.columns[name]
        empty = column.is_null()
        if cells.is_text(column):
            empty = pc.or_kleene(
                empty, pc.equal(pc.utf8_trim_whitespace(column.cast(pa.string())), "")
            )
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return batch
    kept, place = np.flatnonzero(~np.asarray(blank)), batch.place
    columns = {name: column.take(kept) for name, column in batch.columns.items()}
    return RowBatch(columns, lambda row: place(int(kept[row])))
