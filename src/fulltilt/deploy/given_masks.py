"""Reading the action masks that a caller gives a trained policy."""

import contextlib
from collections.abc import Mapping

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import ACTION_MASK
from fulltilt.data import column_mapping, frames, masks


def parts_with_mask(task: Task) -> list[int]:
    """The positions of the observation's parts that make up its mask, in the mask's order."""
    parts = task.observations.parts
    found = [i for i, part in enumerate(parts) if part.path[:1] == (ACTION_MASK,)]
    flags = sum(int(np.prod(parts[i].shape)) for i in found)
    return found if flags == task.actions.mask_size else []


def found(task: Task, observation: object, window: Parts, info: object) -> object:
    """The masks that came with a batch: in its observations, or else in `info`. None if neither.

    `observation` is what the caller gave, and `window` is that split, with axes (batch, history).
    """
    if positions := parts_with_mask(task):
        latest = (window[i][:, -1] for i in positions)
        return np.concatenate(
            [x.reshape(len(x), np.prod(x.shape[1:], dtype=int)) for x in latest], 1
        )
    if isinstance(info, Mapping) and ACTION_MASK in info:
        return info[ACTION_MASK]
    if task.observations.columns:
        return _in_columns(observation, task.actions)
    return None


def checked(spec: ActionSpec, given: object, count: int) -> np.ndarray:
    """A mask for each of `count` observations, from any of the usual forms."""
    try:
        joined = _joined(spec, given, count)
    except ValueError as error:
        wanted = "one" if count == 1 else f"one for each of the {count} observations"
        raise InputError(
            f"The policy cannot read the action mask: {error}. Give {wanted}, with True for each "
            "action that is allowed."
        ) from error
    if not (usable := spec.allows_any(joined)).all():
        row = f" in row {usable.argmin()}" if count > 1 else ""
        value = " for one of the action's values" if spec.discrete_size > 1 else ""
        raise InputError(
            f"The action mask{row} allows nothing{value}. Set True for each action that is "
            "allowed, and do not ask for an action once an episode has ended."
        )
    return joined


def _joined(spec: ActionSpec, given: object, count: int) -> np.ndarray:
    if count != 1:
        return masks.joined(spec, given, count)
    with contextlib.suppress(ValueError):
        return masks.joined(spec, given, 1)
    return spec.joined_mask(given)[None]


def _in_columns(rows: object, spec: ActionSpec) -> np.ndarray | None:
    """The masks in a frame or a row whose columns are named as those of the policy's log were."""
    names = column_mapping.mask_columns([x for x in frames.names(rows) or () if isinstance(x, str)])
    if spec.has_text:
        names = [names[i] for i in column_mapping.by_label(names, spec.labels) or ()]
    columns = [frames.column(rows, name) for name in names]
    if len(columns) > 1:
        return np.stack(columns, axis=-1)
    return columns[0] if columns else None
