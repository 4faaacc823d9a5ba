"""Safe reading of HDF5 files, which may be damaged or untrusted."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fulltilt.core.errors import MALFORMED, InputError
from fulltilt.data import storage
from fulltilt.data.io import limits
from fulltilt.system import memory

# What reading a damaged or unsuitable array can raise.
UNREADABLE = (InputError, OSError, RuntimeError, *MALFORMED)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(
            f"the file is damaged or cut short ({error}). Save or download it again."
        ) from error


def has(group: h5py.Group, path: str) -> bool:
    """Whether a path exists, without following a link at its end."""
    name, _, rest = path.partition("/")
    if not isinstance(group, h5py.Group) or not name or not group.id.links.exists(name.encode()):
        return False
    return not rest or has(item(group, name), rest)


def item(group: h5py.Group, path: str) -> h5py.HLObject:
    """A group or an array that is stored in the file itself."""
    name, _, rest = path.partition("/")
    if not has(group, name):
        raise InputError(f"it has no {_full_name(group, name)!r}. Save it again with every array.")
    found = _open_stored(group, name.encode())
    if found is None:
        raise InputError(
            f"{_full_name(group, name)!r} is a link. Store the array in the file itself."
        )
    return item(found, rest) if rest else found


def _open_stored(group: h5py.Group, name: bytes) -> h5py.HLObject | None:
    """Like `group[name]`, but None for a link or for an array whose data is in another file.

    Minari has several arrays for each episode, and h5py's low-level calls open them much sooner.
    """
    if group.id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
        return None
    identifier = h5py.h5o.open(group.id, name)
    if isinstance(identifier, h5py.h5g.GroupID):
        return h5py.Group(identifier)
    if not isinstance(identifier, h5py.h5d.DatasetID):
        return h5py.Datatype(identifier)
    creation = identifier.get_create_plist()
    if creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count():
        return None
    return h5py.Dataset(identifier, readonly=True)


def _full_name(group: h5py.Group, name: str) -> str:
    return f"{group.name}/{name}".lstrip("/")


def numbers(found: h5py.HLObject) -> h5py.Dataset:
    """The same item, once it is known to be an array of numbers that the file really stores."""
    if not isinstance(found, h5py.Dataset) or found.shape is None or found.dtype.kind not in "biuf":
        held = getattr(found, "dtype", "a group")
        raise InputError(f"{found.name.lstrip('/')!r} holds {held}. Store plain numbers.")
    # What was never written reads as zeros, however large it is declared to be.
    large = found.nbytes > limits.EXPANSION_FLOOR
    if large and found.nbytes > limits.ARRAY_EXPANSION * (stored := found.id.get_storage_size()):
        raise InputError(
            f"{found.name.lstrip('/')!r} needs {memory.readable(found.nbytes)}, and the file "
            f"stores only {memory.readable(stored)} of it. Save it again with every row written."
        )
    return found


def array(group: h5py.Group, path: str) -> np.ndarray:
    """Reads the array of numbers at this path."""
    found = numbers(item(group, path))
    return storage.joined([found]) if found.shape else np.asarray(found[()])


def info_arrays(parent: h5py.Group) -> dict[str, h5py.Dataset | None]:
    """The arrays in the group `infos`, not yet read. A nested key is named as in `goal/x`.

    None stands for one that cannot be used, since no fault in these makes a file unreadable.
    """
    found: dict[str, h5py.Dataset | None] = {}

    def visit(group: h5py.Group, prefix: str) -> None:
        for name in group:
            key = f"{prefix}{name}"
            try:
                value = item(group, name)
                if not isinstance(value, h5py.Group):
                    found[key] = numbers(value)
                elif prefix:
                    # Groups can form a cycle, so only one level of them is entered.
                    found[key] = None
                else:
                    visit(value, f"{key}/")
            except UNREADABLE:
                found[key] = None

    with contextlib.suppress(*UNREADABLE):
        if isinstance(infos := item(parent, "infos"), h5py.Group):
            visit(infos, "")
    return found


def nested(group: h5py.Group, path: str, depth: int = 0) -> Any:
    """An array, or for a group, a dict of what is in it."""
    limits.require_shallow(depth)
    found = item(group, path)
    if isinstance(found, h5py.Group):
        return {name: nested(found, name, depth + 1) for name in found}
    return array(group, path)
