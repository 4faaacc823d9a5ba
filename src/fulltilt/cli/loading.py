"""From names on the command line to an algorithm or a run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import fulltilt as ft
from fulltilt import algos
from fulltilt.core.errors import InputError

if TYPE_CHECKING:
    from fulltilt.core.algorithm import Algorithm


def algorithm(name: str) -> "type[Algorithm]":
    """The class for the name of a built-in algorithm, or for `module:Class`."""
    module, _, own = name.rpartition(":")
    if not module:
        return algos.named(name)
    from fulltilt.core.algorithm import Algorithm

    try:
        found = getattr(import_module(module), own, None)
    except ImportError as error:
        raise InputError(
            f"Cannot import {name}: {error}. Install it, or add its folder to PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError(
            f"{module} has no algorithm {own!r}. Name a class that derives from "
            "fulltilt.extend.Algorithm."
        )
    return found


def opened(path: str, given: dict[str, Any]) -> "ft.Run":
    """The run that the flags of `add_run` ask for."""
    run = ft.load(path, algo=algorithm(given["algo"]) if "algo" in given else None)
    return run.best() if "best" in given else run


def taken_run(given: dict[str, Any]) -> "ft.Run":
    """Loads the run at `given["path"]`, and removes that and the flags of `add_run`."""
    flags: dict[str, Any] = {name: given.pop(name) for name in ("algo", "best") if name in given}
    return opened(given.pop("path"), flags)
