"""Finding the environments inside an object, to tell whether two objects drive the same one."""

import contextlib
import itertools
from collections.abc import Iterator, ValuesView
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv


def layers(holder: Any) -> dict[int, Any]:
    """By `id`: every environment and wrapper that an object, or a list of them, holds.

    `unwrapped` is not enough: a vector environment holds a list, and a wrapper of the user's own
    need not derive from `gym.Wrapper`.
    """
    found: dict[int, Any] = {}
    holders = holder if isinstance(holder, list) else [holder]
    waiting = [*holders, *(value for item in holders for value in vars(item).values())]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            value = value.values()
        items = value if isinstance(value, list | tuple | ValuesView) else [value]
        # This stops at the first item of a long list of data.
        for item in itertools.takewhile(lambda x: isinstance(x, gym.Env | VectorEnv), items):
            if id(item) not in found:
                found[id(item)] = item
                waiting += vars(item).values()
    return found


def normalisers(holder: Any) -> list[Any]:
    """Wrappers such as `NormalizeObservation` and `NormalizeReward`, which learn from each step."""
    return [layer for layer in layers(holder).values() if hasattr(layer, "update_running_mean")]


@contextlib.contextmanager
def frozen_statistics(holder: Any) -> Iterator[None]:
    """Keep the steps that are taken meanwhile out of the normalising wrappers' statistics."""
    wrappers = normalisers(holder)
    # `NormalizeReward` keeps a running return whether or not it updates its statistics.
    saved = [
        (wrapper, name, getattr(wrapper, name))
        for wrapper in wrappers
        for name in ("update_running_mean", "discounted_reward")
        if hasattr(wrapper, name)
    ]
    try:
        for wrapper in wrappers:
            wrapper.update_running_mean = False
        yield
    finally:
        for wrapper, name, value in saved:
            setattr(wrapper, name, value)
