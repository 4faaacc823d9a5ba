"""`doctor`."""

import os
from typing import Any

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, checked
from fulltilt.diagnosis import diagnose, from_folder
from fulltilt.diagnosis.result import Diagnosis
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.progress import Display
from fulltilt.training.request import Request


def doctor(
    algo: Algorithm | str | os.PathLike[str],
    source: Any = None,
    *,
    seconds: float = 60,
    quiet: bool = False,
    **keywords: Any,
) -> Diagnosis:
    """Find what limits the run that `train` would make of these arguments, and try remedies.

    That takes about `seconds`, and writes no run. Given a run's folder alone, it reads the records.
    """
    if isinstance(algo, str | os.PathLike):
        if source is not None or keywords:
            raise InputError(
                "Give a run's folder alone, or an algorithm such as ft.SAC() and its source."
            )
        return from_folder.diagnose(RunFolder(algo))
    # These decide where a run is kept and when it is cut short, not what it costs.
    for name in ("out", "callback", "stop_at_return", "max_seconds"):
        keywords.pop(name, None)
    seconds = checked("seconds", seconds, float, Setting("", low=1))
    return diagnose.diagnose(Request.of(algo, source, keywords), seconds, Display(quiet=quiet).note)
