"""A dataset's arrays in the spaces of a policy that was trained on other data."""

import reprlib
from typing import Any

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec
from fulltilt.data import arrays


def observations(values: Any, have: ObservationSpec, want: ObservationSpec) -> Any:
    if [(p.path, p.shape) for p in have.parts] != [(p.path, p.shape) for p in want.parts]:
        raise InputError(
            f"The policy takes a {want}, but the data has a {have}. Give data like its own."
        )
    if have.columns and want.columns:
        order = _order(have.feature_names, want.feature_names)
        values = values if order == sorted(order) else values[:, order]
    if have == want:
        return values
    try:
        parts = arrays.observation_parts("observations", values, want, len(have.split(values)[0]))
    except InputError as error:
        raise _beyond_the_policy("observations", f"a {want}") from error
    return want.join(tuple(x.astype(p.dtype) for x, p in zip(parts, want.parts, strict=True)))


def actions(values: np.ndarray, have: ActionSpec, want: ActionSpec) -> np.ndarray:
    """Continuous actions may lie beyond the policy's bounds, which only one log has set."""
    same_kind = have.kind == want.kind and have.has_text == want.has_text
    if not same_kind or have.size != want.size:
        raise InputError(
            f"The policy has {want}, but the data has {have}. Give data like its own, or set "
            "--action-kind."
        )
    order = list(range(have.size))
    if len(have.columns) == len(want.columns) == have.size > 1:
        order = _order(list(have.columns), list(want.columns))
    flat = values.reshape(len(values), -1)[:, order]
    if want.has_text:
        for i, (source, known) in enumerate(zip(order, want.labels, strict=True)):
            index = {str(label).casefold(): n for n, label in enumerate(known)}
            places = {n: index.get(str(x).casefold(), x) for n, x in enumerate(have.labels[source])}
            if isinstance(known[0], str):
                for n in np.unique(flat[:, i]):
                    if isinstance(places[n], str):
                        raise InputError(
                            f"The data has the action {places[n]!r}, and the policy knows only "
                            f"{', '.join(map(str, known))}. Train on a log that has them all."
                        )
                flat[:, i] = [places[n] for n in flat[:, i].tolist()]
    flat = flat.reshape(-1, *want.shape)
    try:
        return flat if want.kind == "continuous" else arrays.actions_within(flat, want)
    except InputError as error:
        choices = " x ".join(reprlib.repr(x.tolist()) for x in want.values)
        raise _beyond_the_policy("actions", f"only the actions {choices}") from error


def _beyond_the_policy(name: str, known: str) -> InputError:
    """The data is sound here, so the remedy is not to change its rows."""
    return InputError(
        f"The data has {name} outside the policy's space: it takes {known}. Train a new run on a "
        "log that has them all."
    )


def _order(have: list[str], want: list[str]) -> list[int]:
    places = {name.casefold(): place for place, name in enumerate(have)}
    for name in want:
        if name.casefold() not in places:
            raise InputError(
                f"The policy was trained with a column {name!r}, which this data lacks. Give the "
                "columns the names that they had."
            )
    return [places[name.casefold()] for name in want]
