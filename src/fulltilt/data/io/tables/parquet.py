"""Parquet and Arrow files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fulltilt.core.errors import InputError
from fulltilt.data.io import limits
from fulltilt.data.io.tables import rllib
from fulltilt.data.io.tables.table import SAMPLE_ROWS, RowBatch, counted_from
from fulltilt.system import memory

_BATCH_BYTES = 16_000_000


def require_within_limits(file: pq.ParquetFile) -> None:
    """Refuses a file whose metadata shows it to be too large or too deeply nested."""
    metadata = file.metadata
    limits.require(metadata.num_rows, limits.ROWS, "rows", "Use fewer episodes.")
    limits.require(
        metadata.num_columns, limits.COLUMNS, "columns", "Put vectors in cells, as lists."
    )
    for field in file.schema_arrow:
        _require_shallow(field.type, 1)
    groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
    largest = max((group.total_byte_size for group in groups), default=0)
    memory.require(largest, memory.available_bytes(), "a row group", "Write smaller groups.")


class ArrowTable:
    """The `Table` of a Parquet or Arrow file."""

    decimal: str | None = None

    def __init__(self, path: Path, *, is_parquet: bool) -> None:
        self._path, self._is_parquet = path, is_parquet
        self.format, self.notes = "Parquet" if is_parquet else "Arrow", list[str]()
        first = next(self._read(SAMPLE_ROWS), None)
        self.sample = dict(first.columns) if first else {}
        self.names = list(self.sample)
        if self.names == ["item"]:
            raise InputError(
                "it holds RLlib's packed episodes, which can contain pickles. Record it again "
                "with output_write_episodes=False."
            )

    def batches(self, names: Sequence[str], numeric: Sequence[str]) -> Iterator[RowBatch]:
        size = sum(column.nbytes / max(len(column), 1) for column in self.sample.values())
        return self._read(max(1, int(_BATCH_BYTES / max(size, 64))))

    def _read(self, rows: int) -> Iterator[RowBatch]:
        if self._is_parquet:
            file = pq.ParquetFile(self._path)
            require_within_limits(file)
            batches = file.iter_batches(rows)
        else:
            file = pa.ipc.open_file(pa.memory_map(str(self._path)))
            for field in file.schema:
                _require_shallow(field.type, 1)
            batches = map(file.get_batch, range(file.num_record_batches))
        first = 1
        for batch in batches:
            # Arrow trusts a file's offsets unless it is asked to check them.
            batch.validate(full=True)
            columns = dict(_leaves(batch.schema.names, batch.columns))
            if rllib.holds_batches(columns):
                for index, record in enumerate(pa.table(columns).to_pylist()):
                    yield rllib.batch(record, f"row {first + index}")
            elif batch.num_rows:
                yield RowBatch(columns, counted_from(first))
            first += batch.num_rows


def _leaves(names: Sequence[str], columns: Sequence[pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    """The columns, with each field of a struct as a column named like `parent.field`."""
    for name, column in zip(names, columns, strict=True):
        if names.count(name) > 1:
            raise InputError(f"several columns are called {name!r}. Rename all but one.")
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        if pa.types.is_struct(column.type):
            yield from _leaves([f"{name}.{field.name}" for field in column.type], column.flatten())
        else:
            yield (
                name,
                column.dictionary_decode() if pa.types.is_dictionary(column.type) else column,
            )


def _require_shallow(kind: pa.DataType, depth: int) -> None:
    limits.require_shallow(depth)
    for index in range(kind.num_fields):
        _require_shallow(kind.field(index).type, depth + 1)
