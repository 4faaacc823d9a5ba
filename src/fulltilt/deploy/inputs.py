"""Reading what a caller gives a trained policy."""

import reprlib
from collections.abc import Mapping, Sequence

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.core.step_spec import Info, InfoPart
from fulltilt.data import frames
from fulltilt.deploy import raw_inputs
from fulltilt.envs import info as env_info


def observations(
    spec: ObservationSpec, given: object, history: int = 1, last: list[np.ndarray] | None = None
) -> tuple[Parts, bool]:
    """An observation or a batch of them, split and checked.

    Returns its arrays with leading axes (batch, history), and whether it was a single one. An
    actor gives `last`, which holds its observations of the step before, if there was one.
    """
    steps = (history,) if history > 1 else ()

    def refusal(problem: str) -> InputError:
        if not steps:
            return InputError(f"The policy takes a {spec}, or a batch of them, {problem}")
        return InputError(
            f"The policy takes its last {history} observations at once (run.actor() keeps them "
            f"for you), each a {spec}, {problem}"
        )

    try:
        if spec.raw:
            before = last[0] if last else None
            given = raw_inputs.features(spec.raw, given, history, before, warn=last is None)
        elif spec.columns:
            given = _by_name(spec.columns, given)
        arrays = [
            # float32 holds whole numbers exactly only up to 2**24.
            frames.plain_array(x).astype(float if part.kind == "discrete" else "f", copy=False)
            for part, x in zip(spec.parts, spec.split(given), strict=True)
        ]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise refusal(f"and cannot read this one ({error!r}).") from error
    single = arrays[0].shape == (*steps, *spec.parts[0].shape)
    batch = () if single else arrays[0].shape[:1]
    for part, array in zip(spec.parts, arrays, strict=True):
        if array.shape != (*batch, *steps, *part.shape):
            raise refusal(f"but the {part.name} has shape {array.shape}.")
        if not part.valid(array).all():
            raise refusal(f"but the {part.name} is NaN, infinite or out of range.")
        if not part.survives_cast(array):
            raise refusal(
                f"but the {part.name} has values that {part.dtype} cannot hold. Give "
                "whole numbers in the space's own units, such as pixels from 0 to 255."
            )
    parts, leading = zip(spec.parts, arrays, strict=True), (*(batch or [1]), history)
    return tuple(a.astype(p.dtype).reshape(*leading, *p.shape) for p, a in parts), single


def info(
    required: Sequence[InfoPart], given: object, count: int, *, after_reset: bool = False
) -> Info:
    """The `required` keys of `given`, checked, with a row for each of `count` observations.

    With `after_reset`, a key that is missing takes its default, as it does in training.
    """
    if not required:
        return None
    if not isinstance(given, Mapping):
        raise InputError(
            f"The policy reads {' and '.join(part.name for part in required)}. Pass the dict that "
            "came with the observation as info=, to run.policy or to an actor's step."
        )
    arrays = {}
    for part in required:
        if part.key not in given and not after_reset:
            raise InputError(
                f"The policy reads {part.name}, and the info that it was given has only the keys "
                f"{list(given)}. Add that key."
            )
        value = given.get(part.key, np.broadcast_to(part.default, (count, *part.shape)))
        try:
            arrays[part.key] = array = env_info.checked("The caller", part, value, count)
        except InputError as error:
            raise InputError(
                f"The policy takes a {part} for each of the {count} observations, and cannot read "
                f"{reprlib.repr(value)}."
            ) from error
        if not part.valid(array).all():
            raise InputError(f"The policy takes a {part}, but it is NaN, infinite or out of range.")
    return arrays


def _by_name(columns: frames.Columns, given: object) -> object:
    """The policy's columns from a frame, a row or a list of rows. A bare array is unchanged."""
    if (present := frames.names(given)) is None:
        if isinstance(given, list | tuple) and not all(map(np.isscalar, given)):
            return [_by_name(columns, row) for row in given]
        return given
    found = frames.matched([name for name, _ in columns], present, "observation")
    arrays = []
    for name, (_, width) in zip(found, columns, strict=True):
        try:
            values = frames.column(given, name).astype(np.float32)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The observation's {name!r} is missing or is not a number ({error}). Give "
                "numbers, with 1 for true and 0 for false."
            ) from error
        arrays.append(values if width > 1 else values[..., None])
    return np.concatenate(arrays, axis=-1)


def actions(spec: ActionSpec, given: object, count: int) -> np.ndarray:
    """`count` actions, from the dataset's or the environment's own units to an algorithm's."""
    expected = f"Give one action for each observation. The policy has {spec}"
    if spec.parts and isinstance(given, Mapping | tuple):
        try:
            given = spec.flattened(given)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{expected}, and cannot read these ({error!r}).") from error
    present = frames.names(given) if len(spec.columns) == spec.size else None
    # A pandas Series of single actions has the labels of its rows for keys.
    if present and (spec.size > 1 or spec.columns[0] in present):
        found = frames.matched(spec.columns, present, "action")
        given = np.stack([frames.column(given, name).astype(object) for name in found], axis=-1)
    try:
        flat = np.asarray(given, object if spec.has_text else np.float64).reshape(count, spec.size)
        if spec.continuous_size:
            return spec.from_env(flat)
        choices = spec.labels or [values.tolist() for values in spec.values]
        columns = zip(choices, flat.T, strict=True)
        indices = [[list(known).index(value) for value in column] for known, column in columns]
    except (TypeError, ValueError) as error:
        raise InputError(f"{expected}, and cannot read these ({error}).") from error
    return np.array(indices, np.int32).T.reshape(spec.empty(count).shape)
