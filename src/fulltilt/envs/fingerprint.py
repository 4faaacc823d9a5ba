"""Noticing that something which an environment depends on has changed in this process.

A callback may change a class attribute, a global, or an object that a factory has kept. Workers and
compiled programs hold copies of those, which do not follow.
"""

import collections
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Sequence

import numpy as np

# This bounds the time that a fingerprint takes to a few milliseconds.
_MOST_VALUES, _MOST_ITEMS, _MOST_ARRAY_VALUES = 3_000, 100, 10_000
# The state of these packages' own code is not what a user changes.
_LIBRARIES = frozenset(
    {"fulltilt", "gymnasium", "jax", "jaxlib", "numpy", *sys.stdlib_module_names}
)

Named = tuple[str, object]


def of(roots: Sequence[Named]) -> dict[str, object]:
    """The plain values that can be reached from some objects, nearest first, each by its path.

    It follows attributes, items, classes, and the variables that the user's functions name.
    """
    values, seen, waiting = dict[str, object](), dict[int, object](), collections.deque(roots)
    for _ in range(_MOST_VALUES):
        if not waiting:
            break
        path, value = waiting.popleft()
        if value is None or isinstance(value, str | bytes | int | float | np.generic):
            # NaN differs from itself, and its text does not.
            values[path] = repr(value) if isinstance(value, float | np.generic) else value
        elif isinstance(value, np.ndarray):
            values[path] = value.flat[:_MOST_ARRAY_VALUES].tobytes()
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, dict | list | set | collections.deque):
                values[path] = len(value)
            waiting += _inside(path, value)
    return values


def first_change(before: dict[str, object], after: dict[str, object]) -> str | None:
    """The path of a value that two fingerprints both have, and that differs."""
    return next((path for path in before if after.get(path, before[path]) != before[path]), None)


def _inside(path: str, value: object) -> Iterator[Named]:
    if isinstance(value, dict):
        items = itertools.islice(value.items(), _MOST_ITEMS)
        yield from ((f"{path}[{key!r}]", item) for key, item in items)
    elif isinstance(value, list | tuple | collections.deque):
        yield from ((f"{path}[{i}]", x) for i, x in enumerate(itertools.islice(value, _MOST_ITEMS)))
    elif isinstance(value, functools.partial):
        yield from ((path, value.func), (f"{path}.args", value.args), (path, value.keywords))
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif isinstance(value, types.MethodType):
        yield from ((path, value.__func__), (path, value.__self__))
    elif isinstance(value, classmethod | staticmethod):
        yield path, value.__func__
    elif isinstance(value, property):
        yield path, value.fget
    elif isinstance(value, type):
        for owner in filter(_is_users, value.__mro__):
            yield from ((f"{owner.__name__}.{name}", x) for name, x in list(vars(owner).items()))
    elif (
        _is_users(type(value))
        or hasattr(type(value), "step")
        or type(value) is types.SimpleNamespace
    ):
        yield path, type(value)
        yield from ((f"{path}.{name}", x) for name, x in getattr(value, "__dict__", {}).items())


def _variables(function: types.FunctionType) -> Iterator[Named]:
    """The globals and the enclosing variables that a function names, and its defaults."""
    if not _is_users(function):
        return
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A variable of the enclosing scope may not have been assigned yet.
        if cell != types.CellType():
            yield name, cell.cell_contents
    for name in code.co_names:
        value = function.__globals__.get(name)
        if inspect.ismodule(value) and not _is_library(value.__name__):
            named = (x for x in code.co_names if x in vars(value))
            yield from ((f"{name}.{x}", vars(value)[x]) for x in named)
        elif name in function.__globals__:
            yield name, value
    yield f"the defaults of {function.__name__}", function.__defaults__


def _is_users(code: type | types.FunctionType) -> bool:
    return not _is_library(str(code.__module__))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
