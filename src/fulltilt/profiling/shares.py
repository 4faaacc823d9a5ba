"""Giving each second of a run to the phase that the run was waiting for."""

from collections.abc import Mapping

from fulltilt.profiling.clock import PHASES

ALL = (*PHASES, "overhead")
_ON_HOST = ("environment", "inference", "replay", "transfer")


def on_critical_path(seconds: Mapping[str, float]) -> dict[str, float]:
    """A clock's phases and details, with overlapping time charged to the slower side.

    The clock follows the host. If the concurrent learner is the slower, the host's work cost
    nothing. `hidden_seconds` is added: the work of whichever side was the faster.
    """
    found, concurrent = dict(seconds), seconds["learner_beside_seconds"]
    host = sum(seconds[name] for name in _ON_HOST)
    found["hidden_seconds"] = hidden = max(0, min(host, concurrent - seconds["learner"]))
    if concurrent > host and hidden:
        found["learner"] += hidden
        for name in (*_ON_HOST, "reset_seconds"):
            found[name] *= 1 - hidden / host
    return found


def of(seconds: Mapping[str, float]) -> dict[str, float]:
    """Each phase's fraction of the wall time."""
    wall = total(seconds)
    return {name: max(0, seconds[name]) / wall for name in ALL}


def total(seconds: Mapping[str, float]) -> float:
    return sum(max(0, seconds[name]) for name in ALL)
