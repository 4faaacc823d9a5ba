"""Sharing the doctor's time between a run and its remedies."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from fulltilt.core.errors import InputError, WorkerError
from fulltilt.diagnosis.remedies import Remedy
from fulltilt.engine.staffing import Note

_MOST_REPEATS = 6


@dataclass
class Entrant:
    remedy: Remedy
    # The forecast of the whole run from each trial, and the seconds that the last trial took.
    forecasts: list[float]
    cost: float
    fits: bool

    @property
    def seconds(self) -> float:
        return statistics.mean(self.forecasts)


# From a remedy to a forecast, and whether the run would fit in memory.
Attempt = Callable[[Remedy], tuple[float, bool]]


def hold(
    plain: Entrant, remedies: list[Remedy], attempt: Attempt, deadline: float, note: Note
) -> tuple[list[Entrant], list[Remedy]]:
    """Those that were tried, and those that there was no time for. One is tried in any case.

    A machine's speed wanders, so any time that is left goes to the best and the plain run in turn.
    """
    tried, untried = list[Entrant](), list[Remedy]()
    for remedy in remedies:
        if tried and time.perf_counter() + tried[-1].cost > deadline:
            untried.append(remedy)
            continue
        note(f"Trying {' '.join(remedy.flags)}")
        with contextlib.suppress(InputError, WorkerError):
            tried.append(_again(Entrant(remedy, [], 0, fits=True), attempt))
    leaders = sorted((x for x in tried if x.fits), key=lambda x: x.seconds)[:1]
    for turn, entrant in zip(range(_MOST_REPEATS), itertools.cycle([*leaders, plain])):
        if time.perf_counter() + entrant.cost > deadline:
            break
        if not turn:
            note("Timing again, to be surer.")
        _again(entrant, attempt)
    return tried, untried


def _again(entrant: Entrant, attempt: Attempt) -> Entrant:
    started = time.perf_counter()
    forecast, entrant.fits = attempt(entrant.remedy)
    entrant.forecasts.append(forecast)
    entrant.cost = time.perf_counter() - started
    return entrant
