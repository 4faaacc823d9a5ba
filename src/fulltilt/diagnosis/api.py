"""`doctor`."""

import os
from typing import Any

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, checked
from fulltilt.diagnosis import from_folder, from_trials
from fulltilt.diagnosis.result import Diagnosis
from fulltilt.diagnosis.scripts import report as script_report
from fulltilt.envs.adapters.selection import EnvLike
from fulltilt.runs.experiments.keywords import taking_config
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.progress import Display
from fulltilt.training.request import DataLike, RunRequest


@taking_config
def doctor(
    algo: Algorithm | str | os.PathLike[str] | list[str] | None = None,
    source: EnvLike | DataLike | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    seconds: float = 60,
    try_: bool = False,
    quiet: bool = False,
    **keywords: Any,
) -> Diagnosis:
    """Finds the bottleneck of the run that `train` would make, and tries remedies for it.

    It writes no run. Given only a run's folder, it reads that run's records and tries nothing.
    Given a command, it runs that script for a while, with all that the script itself writes.

    Args:
        algo: The algorithm, or the folder of a run or a sweep, or a script's command as a list.
        source: The environment or dataset, as for `train`.
        config: A TOML file of the experiment, as for `train`.
        seconds: About how long the trials may take in all, or each run of a script. From 180, the
            remedies that change what is learned are raced to a return.
        try_: For a script: run it again with each remedy, and time the matching fulltilt command.
        quiet: Do not say what is being tried.
        keywords: Any other keywords of `train`.

    Example:
        >>> found = ft.doctor(ft.PPO(), "CartPole-v1", seconds=20)
        >>> found.bottleneck, [change.flags for change in found.advice]
        >>> ft.doctor(["python", "train.py"], seconds=20).shares
    """
    seconds = checked("seconds", seconds, float, Setting("", low=1))
    if isinstance(algo, list | tuple):
        if not algo or source is not None or keywords:
            raise InputError("Give a script's whole command alone, such as: python train.py")
        command, display = list(map(os.fspath, algo)), Display(quiet=quiet)
        return script_report.diagnose(
            command, seconds, display.note, display.warn, tries_remedies=try_
        )
    if try_:
        raise InputError("--try is for a script, after --. A run's remedies are always tried.")
    if isinstance(algo, str | os.PathLike):
        if source is not None or keywords:
            raise InputError(
                "Give a run's folder alone, or an algorithm such as ft.SAC() and its source."
            )
        return from_folder.diagnose(RunFolder(algo))
    assert algo is not None and source is not None
    # These decide where a run is kept and when it is cut short, not what it costs.
    for name in ("out", "overwrite", "callback", "stop_at_return", "max_seconds"):
        keywords.pop(name, None)
    request = RunRequest.of(algo, source, keywords)
    return from_trials.diagnose(request, seconds, Display(quiet=quiet).note)
