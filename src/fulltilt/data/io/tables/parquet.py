"""Parquet and Arrow files, and tables in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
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


def of_file(path: Path, *, is_parquet: bool) -> "ArrowTable":
    def batches(rows: int) -> Iterable[pa.RecordBatch]:
        if is_parquet:
            file = pq.ParquetFile(path)
            require_within_limits(file)
            return file.iter_batches(rows)
        file = pa.ipc.open_file(pa.memory_map(str(path)))
        for field in file.schema:
            _require_shallow(field.type, 1)
        return map(file.get_batch, range(file.num_record_batches))

    return ArrowTable("Parquet" if is_parquet else "Arrow", batches)


def of_frame(frame: Any) -> "ArrowTable":
    """A table of pandas, polars or Arrow, or a dict of columns."""
    if hasattr(frame, "iloc"):
        has_named_index = any(name not in (None, *frame.columns) for name in frame.index.names)
        pairs = (frame.reset_index() if has_named_index else frame).items()
        table = _of_columns(list(pairs))
    else:
        table = _of_columns(list(frame.items())) if isinstance(frame, Mapping) else pa.table(frame)
    limits.require(table.num_columns, limits.COLUMNS, "columns", "Put vectors in cells, as lists.")
    return ArrowTable("table in memory", lambda rows: table.combine_chunks().to_batches(rows))


def _of_columns(pairs: list[tuple[object, Any]]) -> pa.Table:
    columns = []
    for _, values in pairs:
        try:
            columns.append(
                pa.array(list(values) if np.ndim(values) > 1 else values, from_pandas=True)
            )
        except (pa.ArrowException, ValueError):
            # Cells of mixed types are parsed one by one, as a CSV's are.
            columns.append(pa.array([None if x is None else str(x) for x in values], pa.string()))
    if len(set(map(len, columns))) > 1:
        raise InputError("its columns differ in length. Give each a value for every row.")
    return pa.table(columns, names=[str(name) for name, _ in pairs])


class ArrowTable:
    """The `Table` of Arrow's batches. `batches` gives them, with about so many rows each."""

    decimal: str | None = None

    def __init__(self, format: str, batches: Callable[[int], Iterable[pa.RecordBatch]]) -> None:
        self.format, self.notes, self._batches = format, list[str](), batches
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
        first = 1
        for batch in self._batches(rows):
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
        elif pa.types.is_dictionary(column.type):
            yield name, _without_views(column.dictionary).take(column.indices)
        else:
            yield name, _without_views(column)


def _without_views(column: pa.Array) -> pa.Array:
    """Polars stores text as views, which few of Arrow's functions take."""
    return column.cast(pa.string()) if column.type == pa.string_view() else column


def _require_shallow(kind: pa.DataType, depth: int) -> None:
    limits.require_shallow(depth)
    for index in range(kind.num_fields):
        _require_shallow(kind.field(index).type, depth + 1)
