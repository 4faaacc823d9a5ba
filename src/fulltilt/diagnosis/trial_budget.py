"""Sharing the doctor's time between a run and its remedies."""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from fulltilt.core.errors import InputError, WorkerError
from fulltilt.diagnosis.remedies import Remedy
from fulltilt.training.autotune.worker_count import Note

AS_IT_IS = Remedy({}, changes_learning=False)


class Forecast(NamedTuple):
    seconds: float
    fits: bool


class Entrant(NamedTuple):
    remedy: Remedy
    gain: float
    fits: bool


class Outcome(NamedTuple):
    # Of the run as it is.
    seconds: float
    # The best first.
    tried: list[Entrant]
    untried: list[Remedy]


# Tries remedies in turns, briefly or until a time.
Attempt = Callable[[list[Remedy], float], list[Forecast]]


def hold(
    seconds: float, remedies: list[Remedy], attempt: Attempt, deadline: float, note: Note
) -> Outcome:
    """One remedy is tried in any case. With time left, the best then meets the run as it is."""
    tried, untried, cost = list[Entrant](), list[Remedy](), 0.0
    for remedy in remedies:
        if (started := time.perf_counter()) + cost > deadline and tried:
            untried.append(remedy)
            continue
        note(f"Trying {' '.join(remedy.flags)}")
        with contextlib.suppress(InputError, WorkerError):
            (found,) = attempt([remedy], 0)
            tried.append(Entrant(remedy, seconds / found.seconds, found.fits))
            cost = time.perf_counter() - started
    tried.sort(key=_rank)
    if tried and tried[0].fits and time.perf_counter() + 2 * cost < deadline:
        note("Timing the best of those and the run as it is, in turns.")
        with contextlib.suppress(InputError, WorkerError):
            plain, best = attempt([AS_IT_IS, tried[0].remedy], deadline)
            seconds, tried[0] = plain.seconds, tried[0]._replace(gain=plain.seconds / best.seconds)
    return Outcome(seconds, sorted(tried, key=_rank), untried)


def _rank(entrant: Entrant) -> tuple[bool, float]:
    return not entrant.fits, -entrant.gain
