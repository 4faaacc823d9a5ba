"""From names on the command line to a run."""

from typing import Any

import fulltilt as ft
from fulltilt.core.errors import InputError
from fulltilt.runs.algorithm_names import algorithm_named


def opened(path: str, given: dict[str, Any]) -> "ft.Run":
    """The run that the flags of `add_run` ask for."""
    run = ft.load(path, algo=algorithm_named(given["algo"]) if "algo" in given else None)
    if "at_step" not in given:
        return run.best() if "best" in given else run
    if "best" in given:
        raise InputError("--best and --at-step both choose a policy. Leave one out.")
    if given["at_step"] not in (kept := run.checkpoints()):
        steps = ", ".join(map(str, kept))
        raise InputError(f"{path} kept no policy at step {given['at_step']}. Use one of: {steps}.")
    return kept[given["at_step"]]


def taken_run(given: dict[str, Any]) -> "ft.Run":
    """Loads the run at `given["path"]`, and removes that and the flags of `add_run`."""
    flags: dict[str, Any] = {
        name: given.pop(name) for name in ("algo", "best", "at_step") if name in given
    }
    return opened(given.pop("path"), flags)
