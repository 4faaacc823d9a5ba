"""Text that stands for a program, by which its traces are found again in a later run."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fulltilt.core.schedule import Schedule

if TYPE_CHECKING:
    from fulltilt.engine.program import Program


class _UsersCodeError(Exception):
    """The program holds something that no text here can stand for."""


def identity_of(program: "Program") -> str | None:
    """All that the program is traced from, or None if any of that is not fulltilt's own code."""
    if program.mesh or program.goals or program.task.planning:
        return None
    # The coefficients are arguments, so their values decide nothing.
    ones = {name: np.ones_like(value) for name, value in program.coefficients.items()}
    try:
        return repr(_described(program.with_coefficients(ones)))
    except _UsersCodeError:
        return None


def _described(value: object) -> object:
    if isinstance(value, Schedule):
        return _described(vars(value))
    if value is None or isinstance(value, str | int | float | np.generic | np.dtype):
        return value
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple | list):
        return [_described(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _described(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("fulltilt."):
        # A stage's functions follow from the algorithm and its settings, which are described too.
        names = {field.name for field in dataclasses.fields(value)} - {
            "update",
            "gradient_steps_for",
        }
        return type(value).__name__, {x: _described(getattr(value, x)) for x in sorted(names)}
    raise _UsersCodeError
