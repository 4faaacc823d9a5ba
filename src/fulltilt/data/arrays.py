"""Checks and conversions for the arrays of a log, and the spaces that they imply."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ActionSpec, ObservationSpec, Parts


def numeric(name: str, values: Any, rows: int | None = None) -> np.ndarray:
    """`values` as an array of numbers that are finite in float32."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Give one flat array.") from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(
            f"{name} holds {array.dtype} of shape {array.shape}. Give numbers, a row for each step."
        )
    if rows is not None and len(array) != rows:
        raise InputError(
            f"{name} has {len(array):,} rows, but rewards has {rows:,}. Give one row for each step."
        )
    if array.size == 0:
        raise InputError(f"{name} is empty. Give at least one step.")
    if array.dtype.kind == "f":
        limit = np.finfo(np.float32).max
        refuse_rows(name, array, ~((array >= -limit) & (array <= limit)), "not finite in float32")
    return array


def refuse_rows(name: str, array: np.ndarray, bad: np.ndarray, reason: str) -> None:
    if bad.any():
        place = np.unravel_index(np.argmax(bad), bad.shape)
        raise InputError(
            f"{name} holds {array[place]} in row {place[0]:,} (counting from 0), which is "
            f"{reason}. Correct that row, or remove its episode."
        )


def column(name: str, values: Any, rows: int | None = None) -> np.ndarray:
    array = numeric(name, values, rows)
    if array.size != len(array):
        raise InputError(f"{name} has shape {array.shape}. Give one value for each step.")
    return array.reshape(-1)


def flags(name: str, values: Any, rows: int) -> np.ndarray:
    array = column(name, values, rows)
    refuse_rows(name, array, (array != 0) & (array != 1), "neither 0 nor 1")
    return array.astype(bool)


def observation_space_of(observations: Any) -> spaces.Space:
    if isinstance(observations, Mapping):
        return spaces.Dict({key: observation_space_of(v) for key, v in observations.items()})
    if isinstance(observations, tuple):
        return spaces.Tuple(map(observation_space_of, observations))
    array = numeric("observations", observations)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, array.shape[1:], np.float32)


def action_space_of(actions: np.ndarray) -> spaces.Space:
    """Integers are discrete and floats continuous, within the range that the log covers."""
    if actions.dtype.kind == "f":
        rows = actions.astype(np.float32).reshape(len(actions), *actions.shape[1:] or (1,))
        return spaces.Box(rows.min(0), rows.max(0), dtype=np.float32)
    low = np.minimum(actions.min(0).astype(np.int64), 0)
    counts = actions.max(0).astype(np.int64) - low + 1
    if counts.size == 1:
        return spaces.Discrete(counts.item(), start=low.item())
    return spaces.MultiDiscrete(counts, start=low)


def observation_parts(name: str, values: Any, spec: ObservationSpec, rows: int) -> Parts:
    try:
        given = spec.split(values)
    except (LookupError, TypeError) as error:
        raise InputError(f"{name} lacks {error}. Give every part of its space: {spec}.") from None
    parts = []
    for part, value in zip(spec.parts, given, strict=True):
        label = part.name.replace("observation", name, 1)
        array = _shaped(label, numeric(label, value, rows), part.shape)
        refuse_rows(label, array, ~part.valid(array), "outside its space")
        parts.append(array.astype(part.dtype, copy=False))
    return tuple(parts)


def actions_within(actions: np.ndarray, spec: ActionSpec) -> np.ndarray:
    actions = _shaped("actions", actions, spec.shape)
    low, high = (bound.reshape(spec.shape) for bound in spec.bounds)
    # Bounds and logs are often rounded to float32 in different places.
    slack = 1e-5 * (high - low) if spec.kind == "continuous" else 0
    outside = (actions < low - slack) | (actions > high + slack)
    if spec.kind != "continuous":
        outside |= actions % 1 != 0
    refuse_rows("actions", actions, outside, "outside the action space")
    return actions.astype(np.float32 if spec.kind == "continuous" else np.int64, copy=False)


def _shaped(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise InputError(
            f"Each row of {name} has shape {array.shape[1:]}, but its space has shape {shape}. "
            "Correct one of the two."
        )
    return array.reshape(len(array), *shape)
