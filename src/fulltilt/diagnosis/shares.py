"""Giving each second of a run to the phase that the run was waiting for."""

from collections.abc import Mapping

from fulltilt.profiling.clock import PHASES

ALL = (*PHASES, "overhead")
_ON_HOST = ("environment", "inference", "replay", "transfer")


def on_critical_path(seconds: Mapping[str, float]) -> dict[str, float]:
    """The clock follows the host. If the learner beside it is the slower, it hides the host's work.

    `hidden_seconds` is added: the work of whichever side ran beside the other and cost nothing.
    """
    found, beside = dict(seconds), seconds["learner_beside_seconds"]
    host = sum(seconds[name] for name in _ON_HOST)
    found["hidden_seconds"] = hidden = max(0, min(host, beside - seconds["learner"]))
    if beside > host and hidden:
        found["learner"] += hidden
        for name in (*_ON_HOST, "reset_seconds"):
            found[name] *= 1 - hidden / host
    return found


def of(seconds: Mapping[str, float]) -> dict[str, float]:
    wall = total(seconds)
    return {name: max(0, seconds[name]) / wall for name in ALL}


def total(seconds: Mapping[str, float]) -> float:
    return sum(max(0, seconds[name]) for name in ALL)
