"""How many workers an environment is worth."""

import contextlib
import math
import statistics
import time
from typing import NamedTuple

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.envs.simulators import EnvList, Simulators
from fulltilt.envs.workers.worker import Recipe

_MOST_STEPS, _FEWEST_STEPS, _PROBE_SECONDS = 100, 3, 0.1
# Rough costs in seconds: of waking workers, of each one's messages, and of starting them.
_WAKING, _MESSAGES, _STARTING = 100e-6, 30e-6, 1.0
# Workers must promise to cut the time of stepping to this share.
_WORTHWHILE = 0.7
# Trying every count for millions of environments would itself take seconds.
_MOST_WORKERS = 100_000


class StepTime(NamedTuple):
    wall: float
    # The part of it that keeps a core busy.
    busy: float
    # A reset, for comparison.
    reset: float = 0.0


def time_steps(recipe: Recipe) -> StepTime:
    """On a copy that is then closed, so that the run's own environments are untouched."""
    simulator = recipe.simulators(1)
    with contextlib.ExitStack() as stack:
        if isinstance(simulator, EnvList):
            stack.callback(simulator.envs[0].close)
        return time_simulators(simulator, recipe.actions)


def time_simulators(simulators: Simulators, actions: ActionSpec) -> StepTime:
    space, everyone = actions.space(), dict.fromkeys(range(simulators.count), 0)
    space.seed(0)
    walls, resets, busy, ended = list[float](), list[float](), 0.0, True
    while len(walls) < _FEWEST_STEPS or (
        len(walls) < _MOST_STEPS and sum(walls) + sum(resets[1:]) < _PROBE_SECONDS
    ):
        if ended:
            started = time.perf_counter()
            simulators.reset(everyone)
            resets.append(time.perf_counter() - started)
        action = np.asarray([space.sample() for _ in everyone], actions.dtype)
        # Of all threads, since an emulator steps on one of its own.
        started, used = time.perf_counter(), time.process_time()
        ended = simulators.step(action).any_ended
        busy += time.process_time() - used
        walls.append(time.perf_counter() - started)
    wall = statistics.median(walls)
    seconds = (wall, min(wall, busy / len(walls)), min(resets))
    return StepTime(*(x / simulators.count for x in seconds))


def best_count(step: StepTime, envs: int, cores: int, steps: int, *, least: int = 0) -> int:
    """The number that steps every environment soonest. 0 steps them in this process."""

    def seconds(workers: int) -> float:
        if not workers:
            return _WORTHWHILE * envs * step.wall
        stepping = max(math.ceil(envs / workers) * step.wall, envs * step.busy / cores)
        return stepping + _WAKING + _MESSAGES * workers + _STARTING * envs / steps

    return min(range(least, min(envs, _MOST_WORKERS) + 1), key=seconds)
