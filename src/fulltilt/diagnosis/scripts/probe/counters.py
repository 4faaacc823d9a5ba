"""Counting the script's environment steps and its updates."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

_steps = 0
_is_stepping = False
# The steps of each of PyTorch's optimisers, by its id.
_updates: collections.Counter[int] = collections.Counter()
_counted_classes: set[type] = set()
# A model that counts its own updates, for a library that does not use PyTorch's optimisers.
self_counting: list[Any] = []
# Each is called after every step, and with the optimiser after every update.
listeners: list[Callable[..., None]] = []


def totals() -> tuple[int, int]:
    """The steps so far, and the updates of the optimiser that has taken the most."""
    if _updates or not self_counting:
        return _steps, max(_updates.values(), default=0)
    return _steps, int(self_counting[-1]._n_updates)


def clear() -> None:
    global _steps, _is_stepping
    _steps, _is_stepping = 0, False
    _updates.clear()
    self_counting.clear()


def count_update(optimiser: object, *_: object) -> None:
    _updates[id(optimiser)] += 1
    for listener in listeners:
        listener(optimiser)


def count_steps_of(env: Any) -> None:
    """Wraps the `step` of an outermost environment's class. Inner steps are not counted."""
    kind = type(env)
    if kind in _counted_classes:
        return
    _counted_classes.add(kind)
    usual = kind.step

    @functools.wraps(usual)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _steps, _is_stepping
        if _is_stepping:
            return usual(self, *args, **kwargs)
        _is_stepping = True
        try:
            result = usual(self, *args, **kwargs)
        finally:
            _is_stepping = False
        _steps += _copies_in(result)
        for listener in listeners:
            listener()
        return result

    with contextlib.suppress(TypeError, AttributeError):
        kind.step = step


def _copies_in(result: Any) -> int:
    """A vector environment gives a flag for each copy that it stepped."""
    shape = getattr(result[2], "shape", ()) if type(result) is tuple and len(result) > 3 else ()
    return int(shape[0]) if shape else 1
