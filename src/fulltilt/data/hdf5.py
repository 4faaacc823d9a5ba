"""Reading HDF5 files that may be damaged, or from anyone."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from fulltilt.core import memory
from fulltilt.core.errors import InputError

# Checking and arranging an array holds up to this many copies of it.
_COPIES = 4


def recognises(path: Path) -> bool:
    try:
        return h5py.is_hdf5(path)
    except OSError as error:
        raise InputError(f"it cannot be opened ({error}). Check its permissions.") from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(
            f"the file is damaged or cut short ({error}). Save or download it again."
        ) from error


def has(group: h5py.Group, name: str) -> bool:
    return group.get(name, getlink=True) is not None


def array(group: h5py.Group, name: str) -> np.ndarray:
    """A plain array of numbers that is stored in the file itself and fits in memory."""
    if not has(group, name):
        raise InputError(f"it has no {name!r}. Save it again with every array.")
    item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    if not isinstance(item, h5py.Dataset) or item.is_virtual or item.external:
        raise InputError(f"{name!r} is a link or a group. Store the array in the file itself.")
    if item.shape is None or item.dtype.kind not in "biuf":
        raise InputError(f"{name!r} holds {item.dtype}. Store plain numbers.")
    memory.require(
        _COPIES * item.nbytes, memory.available_bytes(), f"reading {name!r}", "Use fewer episodes."
    )
    return np.asarray(item[()])
