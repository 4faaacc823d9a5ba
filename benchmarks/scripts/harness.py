"""Explicit timers and planted delays, for the scripts that the doctor is tested on.

With TIMERS set to a file, each phase's seconds so far are appended to it as lines of JSON. PLANT
names a phase to make slow. With neither, a script is as its users would write it.
"""

import collections
import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PLANT, _FILE = os.environ.get("PLANT"), os.environ.get("TIMERS")
_seconds: dict[str, float] = collections.defaultdict(float)
_phase, _since, _written, _ticks = "other", time.monotonic(), 0.0, 0

# A remedy's lines, as its user would add them.
exec(os.environ.get("EDITS", ""))


def lap(phase: str) -> str:
    """Charges the time from here on to a phase. Returns the phase that ends."""
    global _phase, _since, _written, _ticks
    if not _FILE:
        return phase
    now, ended = time.monotonic(), _phase
    _seconds[ended] += now - _since
    _phase, _since, _ticks = phase, now, _ticks + (phase == "learner" != ended)
    if now - _written > 0.05:
        _written = now
        with Path(_FILE).open("a") as file:
            file.write(json.dumps({"time": now, "ticks": _ticks, "seconds": _seconds}) + "\n")
    return ended


def time_method(owner: Any, name: str, phase: str) -> None:
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def timed(*args: Any, **kwargs: Any) -> Any:
        # An update's own passes of the policy are not inference.
        if phase == "inference" and _phase == "learner":
            return usual(*args, **kwargs)
        before = lap(phase)
        try:
            return usual(*args, **kwargs)
        finally:
            lap(before)

    if _FILE:
        setattr(owner, name, timed)


def spin(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def plant(phase: str, seconds: float) -> Callable[[], None]:
    """A function that computes for so long if this is the planted phase, and else does nothing."""
    return functools.partial(spin, seconds) if phase == PLANT else lambda: None
