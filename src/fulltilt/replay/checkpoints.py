"""Replay in a checkpoint. Only the rows that hold data are stored."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.system import trees
from fulltilt.system.files import Arrays

PREFIX = "replay"


def to_arrays(buffer: Any) -> Arrays:
    rows = jax.tree.map(lambda column: np.asarray(column)[: int(buffer.filled)], buffer.rows)
    return trees.to_arrays(buffer._replace(rows=rows), PREFIX)


def from_arrays(shapes: PyTree, arrays: Arrays) -> Any:
    buffer = trees.from_arrays(shapes._replace(rows=_filled(shapes.rows, arrays)), arrays, PREFIX)
    spare = len(shapes.rows.reward) - int(buffer.filled)

    def pad(column: np.ndarray) -> np.ndarray:
        return np.pad(column, [(0, spare)] + [(0, 0)] * (column.ndim - 1)) if spare else column

    return buffer._replace(rows=jax.tree.map(pad, buffer.rows))


def _filled(shapes: PyTree, arrays: Arrays) -> Any:
    filled = int(arrays.get(f"{PREFIX}.filled", 0))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((filled, *x.shape[1:]), x.dtype), shapes)
