"""Replay in a checkpoint. Only the rows that hold data are stored."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.system import backend, target, trees
from fulltilt.system.files import Arrays

PREFIX = "replay"
_CHUNK_BYTES = 64_000_000


def to_arrays(buffer: Any) -> Arrays:
    filled = int(buffer.filled)
    rows = jax.tree.map(lambda column: _first_rows(column, filled), buffer.rows)
    return trees.to_arrays(buffer._replace(rows=rows), PREFIX)


def from_arrays(shapes: PyTree, arrays: Arrays) -> Any:
    buffer = trees.from_arrays(shapes._replace(rows=_filled(shapes.rows, arrays)), arrays, PREFIX)
    spare = len(shapes.rows.reward) - int(buffer.filled)

    def pad(column: np.ndarray) -> np.ndarray:
        return np.pad(column, [(0, spare)] + [(0, 0)] * (column.ndim - 1)) if spare else column

    return buffer._replace(rows=jax.tree.map(pad, buffer.rows))


def _first_rows(column: Any, count: int) -> np.ndarray:
    """On a CPU this is a view. From a GPU only these rows are copied, a chunk at a time."""
    if isinstance(column, np.ndarray) or not target.takes_gpu_form(
        backend.platform_of(column.sharding)
    ):
        return np.asarray(column)[:count]
    rows = np.empty((count, *column.shape[1:]), column.dtype)
    # With one size for all chunks, slicing is compiled once.
    size = max(1, min(len(column), len(column) * _CHUNK_BYTES // max(1, column.nbytes)))
    for wanted in range(0, count, size):
        start = min(wanted, len(column) - size)
        chunk = np.asarray(jax.lax.dynamic_slice_in_dim(column, start, size))
        rows[start : start + size] = chunk[: count - start]
    return rows


def _filled(shapes: PyTree, arrays: Arrays) -> Any:
    filled = int(arrays.get(f"{PREFIX}.filled", 0))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((filled, *x.shape[1:]), x.dtype), shapes)
