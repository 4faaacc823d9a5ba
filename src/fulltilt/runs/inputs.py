"""Reading what a caller gives a trained policy."""

from typing import Any

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Parts


def observations(spec: ObservationSpec, given: Any, history: int = 1) -> tuple[Parts, bool]:
    """Arrays with leading axes (batch, step), and whether there was one item and no batch."""
    steps = (history,) * (history > 1)
    expected = f"The policy takes a {spec}, or a batch of them"
    if steps:
        expected = (
            f"The policy takes its last {history} observations at once (run.actor() keeps them "
            f"for you), each a {spec}"
        )
    try:
        if spec.columns and hasattr(given, "keys"):
            given = _from_columns(spec, given)
        arrays = [np.asarray(value, np.float32) for value in spec.split(given)]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{expected}, and cannot read this one ({error!r}).") from error
    single = arrays[0].shape == (*steps, *spec.parts[0].shape)
    batch = () if single else arrays[0].shape[:1]
    for part, array in zip(spec.parts, arrays, strict=True):
        if array.shape != (*batch, *steps, *part.shape):
            raise InputError(f"{expected}, but the {part.name} has shape {array.shape}.")
        if not part.valid(array).all():
            raise InputError(f"{expected}, but the {part.name} is NaN, infinite or out of range.")
    parts = zip(spec.parts, arrays, strict=True)
    return tuple(a.astype(p.dtype).reshape(-1, history, *p.shape) for p, a in parts), single


def _from_columns(spec: ObservationSpec, table: Any) -> np.ndarray:
    """From anything that is indexed by name, such as a dict or a data frame."""
    keys = list(table.keys())
    known = {str(key).strip().casefold(): key for key in keys}
    columns = []
    for name, width in spec.columns:
        if name not in keys and name.casefold() not in known:
            needed = ", ".join(name for name, _ in spec.columns)
            raise InputError(f"The observation has no {name!r}. The policy takes: {needed}.")
        value = table[name if name in keys else known[name.casefold()]]
        column = np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.float32)
        columns.append(column if width > 1 else column[..., None])
    return np.concatenate(columns, axis=-1)


def actions(spec: ActionSpec, given: Any, count: int) -> np.ndarray:
    """From the log's or the environment's own terms to an algorithm's."""
    expected = f"Give one action for each observation. The policy has {spec}"
    try:
        flat = np.asarray(given, object if spec.has_text else np.float64).reshape(count, spec.size)
        if spec.kind == "continuous":
            return spec.from_env(flat)
        choices = spec.labels or [values.tolist() for values in spec.values]
        indices = [
            [list(known).index(x) for x in xs] for known, xs in zip(choices, flat.T, strict=True)
        ]
    except (TypeError, ValueError) as error:
        raise InputError(f"{expected}, and cannot read these ({error}).") from error
    return np.array(indices, np.int32).T.reshape(spec.empty(count).shape)
