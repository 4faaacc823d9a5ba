"""Arrays that may be larger than memory, which then live in a memory-mapped temporary file."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fulltilt.core.errors import InputError
from fulltilt.system import memory

_CHUNK_VALUES = 1_000_000
# Loading holds an array up to three times: as read, as observations and as next observations.
_MEMORY_FRACTION = 1 / 4


def on_disk(array: object) -> bool:
    """Whether an array, or the one that it is a view of, is a mapped file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def fits_in_memory(size: int) -> bool:
    """Whether an array of this many bytes may be held in memory while loading."""
    return size < _CHUNK_VALUES or size <= _MEMORY_FRACTION * memory.available_bytes()


def allocate(shape: Sequence[int], dtype: DTypeLike, *, disk: bool = False) -> np.ndarray:
    """An uninitialised array, which is on disk if it is too large or `disk` is set."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not size or (not disk and fits_in_memory(size)):
        return np.empty(shape, dtype)
    free = shutil.disk_usage(tempfile.gettempdir()).free
    if size > free / 2:
        raise InputError(
            f"an array of shape {tuple(shape)} needs {memory.readable(size)}, too much for "
            f"memory and over half of the {memory.readable(free)} free in {tempfile.gettempdir()}. "
            "Use fewer episodes, or point TMPDIR at a larger disk."
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=tuple(shape))


def row_chunks(shape: Sequence[int]) -> Iterator[slice]:
    """Slices that cover an array's rows, each small enough to copy."""
    rows = max(1, _CHUNK_VALUES // max(1, math.prod(shape[1:])))
    return (slice(start, start + rows) for start in range(0, shape[0], rows))


def take(array: np.ndarray, rows: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """A copy of these rows. What is on disk stays on disk."""
    taken = allocate((len(rows), *array.shape[1:]), dtype or array.dtype, disk=on_disk(array))
    if taken.dtype == array.dtype and array.flags.c_contiguous:
        # In any other mode, NumPy goes through a copy of the whole result.
        return np.take(array, rows, axis=0, out=taken, mode="clip")
    for chunk in row_chunks(taken.shape):
        taken[chunk] = array[rows[chunk]]
    return taken


def keep(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Moves these rising rows to the front of the array, in place, and returns a view of them."""
    if len(rows) < len(array):
        for chunk in row_chunks((len(rows), *array.shape[1:])):
            array[: len(rows)][chunk] = array.take(rows[chunk], axis=0)
    return array[: len(rows)]


def joined(arrays: list[Any]) -> np.ndarray:
    """Concatenates arrays. The list is emptied on the way, so that the data is not held twice."""
    shape = (sum(len(array) for array in arrays), *arrays[0].shape[1:])
    whole, start = allocate(shape, np.result_type(*{array.dtype for array in arrays})), 0
    arrays.reverse()
    while arrays:
        array = arrays.pop()
        for chunk in row_chunks(array.shape):
            values = array[chunk]
            whole[start : start + len(values)] = values
            start += len(values)
    return whole


class SpillBuffer:
    """Collects batches of rows, and spills them to disk once they outgrow memory."""

    def __init__(self) -> None:
        self._batches: list[np.ndarray] = []
        self._bytes = 0

    def add(self, batch: np.ndarray) -> None:
        self._batches.append(batch)
        self._bytes += batch.nbytes
        if not fits_in_memory(self._bytes):
            # Every mapped file holds a descriptor, so batches go there many at a time.
            waiting = [batch for batch in self._batches if not on_disk(batch)]
            del self._batches[-len(waiting) :]
            spilled = allocate((sum(map(len, waiting)), *batch.shape[1:]), batch.dtype, disk=True)
            self._batches.append(np.concatenate(waiting, out=spilled))
            self._bytes = 0

    def joined(self) -> np.ndarray:
        """All the rows as one array. This empties the buffer."""
        return joined(self._batches)
