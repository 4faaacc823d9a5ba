"""Logged actions of a Dict or Tuple space, which come as an array for each part."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fulltilt.core.actions import ActionSpec, Path
from fulltilt.core.errors import InputError
from fulltilt.data import action_specs, arrays
from fulltilt.data.io.options import ReadOptions


def is_nested(actions: object, spec: ActionSpec | None, rows: int) -> bool:
    """Whether these are the parts of the actions. A tuple may instead have an item for each row."""
    if not isinstance(actions, tuple):
        return isinstance(actions, Mapping)
    if spec is not None:
        return bool(spec.parts)
    return len(actions) != rows and not all(map(np.isscalar, actions))


def flattened(actions: Any, spec: ActionSpec | None, rows: int) -> tuple[np.ndarray, ActionSpec]:
    """The checked actions as one array, and their space, which is inferred if it is None."""
    spec = spec or ActionSpec.of(_space_of(actions, (), rows))
    if not spec.parts:
        raise InputError(f"actions has named parts, but its space has {spec}. Give one array.")
    columns = []
    for part in spec.parts:
        name = name_of(part.path)
        try:
            values = part.of(actions)
        except (LookupError, TypeError):
            raise InputError(f"{name} is missing. Give every part of {spec.space()}.") from None
        checked = arrays.actions_within(arrays.numeric(name, values, rows), part.spec, name)
        columns.append(checked.reshape(rows, -1))
    return np.concatenate(columns, axis=1), spec


def _space_of(actions: object, path: Path, rows: int) -> spaces.Space:
    if isinstance(actions, Mapping):
        return spaces.Dict({key: _space_of(x, (*path, key), rows) for key, x in actions.items()})
    if isinstance(actions, tuple):
        return spaces.Tuple(_space_of(x, (*path, i), rows) for i, x in enumerate(actions))
    return action_specs.by_type(arrays.numeric(name_of(path), actions, rows), ReadOptions()).space()


def name_of(path: Path, whole: str = "actions") -> str:
    """What a message calls a part, such as `actions['gear']`."""
    return whole + "".join(f"[{key!r}]" for key in path)
