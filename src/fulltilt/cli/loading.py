"""From names on the command line to a run."""

from typing import Any

import fulltilt as ft
from fulltilt.runs.algorithm_names import algorithm_named


def opened(path: str, given: dict[str, Any]) -> "ft.Run":
    """The run that the flags of `add_run` ask for."""
    run = ft.load(path, algo=algorithm_named(given["algo"]) if "algo" in given else None)
    return run.best() if "best" in given else run


def taken_run(given: dict[str, Any]) -> "ft.Run":
    """Loads the run at `given["path"]`, and removes that and the flags of `add_run`."""
    flags: dict[str, Any] = {name: given.pop(name) for name in ("algo", "best") if name in given}
    return opened(given.pop("path"), flags)
