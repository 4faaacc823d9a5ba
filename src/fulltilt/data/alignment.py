"""Converts a dataset's arrays to the spaces of a policy that was trained on other data."""

import reprlib
from typing import Any

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec
from fulltilt.data import arrays


def observations(values: Any, have: ObservationSpec, want: ObservationSpec) -> Any:
    """Observations of the space `have` in the space `want`, with columns matched by name."""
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
    """Actions of the space `have` in the space `want`, with columns and labels matched by name.

    Continuous actions may lie beyond the policy's bounds, which only came from another log's range.
    """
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
            if isinstance(known[0], str):
                flat[:, i] = _relabelled(flat[:, i], have.labels[source], known)
    flat = flat.reshape(-1, *want.shape)
    try:
        return flat if want.kind == "continuous" else arrays.actions_within(flat, want)
    except InputError as error:
        choices = " x ".join(reprlib.repr(x.tolist()) for x in want.values)
        raise _beyond_the_policy("actions", f"only the actions {choices}") from error


def _relabelled(indices: np.ndarray, have: tuple, want: tuple) -> list[int]:
    """Indices into the labels `have`, as indices into `want`."""
    position = {str(label).casefold(): n for n, label in enumerate(want)}
    converted = {n: position.get(str(label).casefold(), label) for n, label in enumerate(have)}
    for n in np.unique(indices):
        if isinstance(converted[n], str):
            raise InputError(
                f"The data has the action {converted[n]!r}, and the policy knows only "
                f"{', '.join(map(str, want))}. Train on a log that has them all."
            )
    return [converted[n] for n in indices.tolist()]


def _beyond_the_policy(name: str, known: str) -> InputError:
    """The error for values that the policy never met. The data is not at fault."""
    return InputError(
        f"The data has {name} outside the policy's space: it takes {known}. Train a new run on a "
        "log that has them all."
    )


def _order(have: list[str], want: list[str]) -> list[int]:
    """The position in `have` of each name of `want`."""
    places = {name.casefold(): place for place, name in enumerate(have)}
    for name in want:
        if name.casefold() not in places:
            raise InputError(
                f"The policy was trained with a column {name!r}, which this data lacks. Give the "
                "columns the names that they had."
            )
    return [places[name.casefold()] for name in want]
