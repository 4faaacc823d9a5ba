"""Timing an environment, and choosing the number of workers from that."""

import contextlib
import math
import statistics
import time
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import InfoPart
from fulltilt.envs.batch import EnvBatch

_MOST_STEPS, _FEWEST_STEPS, _PROBE_SECONDS = 100, 3, 0.1
# Rough costs in seconds: of waking workers, of each one's messages, and of starting them.
_WAKING, _MESSAGES, _STARTING = 100e-6, 30e-6, 1.0
# Workers must promise to cut the time of stepping to this fraction.
_WORTHWHILE = 0.7
# Trying every count for millions of environments would itself take seconds.
_MOST_WORKERS = 100_000


class StepTime(NamedTuple):
    """The seconds of one environment's step, of the CPU time within that, and of a reset."""

    wall: float
    busy: float
    reset: float = 0.0


def time_and_close(batch: EnvBatch) -> StepTime:
    """Times a spare copy, so that the run's own environments are untouched."""
    with contextlib.closing(batch):
        return time_batch(batch, batch.spec.actions)


def may_be_action_mask(part: InfoPart, actions: ActionSpec) -> bool:
    """Whether a declared key of `info` has one value for each discrete action."""
    return actions.kind == "discrete" and part.shape == actions.counts


def _random_actions(batch: EnvBatch, space: spaces.Space, reported: Parts) -> np.ndarray:
    """An action for each copy. Timing must not send one that a declared mask rules out."""
    spec = batch.spec
    pairs = zip(spec.info, reported[len(spec.observations.parts) :], strict=True)
    masks = [array != 0 for part, array in pairs if may_be_action_mask(part, spec.actions)]
    allowed = np.all(masks, axis=0).astype(np.int8) if masks else [None] * batch.count
    return np.asarray([space.sample(mask) for mask in allowed], spec.actions.dtype)


def time_batch(batch: EnvBatch, actions: ActionSpec) -> StepTime:
    """Times random actions for a tenth of a second, or for a few steps if those take longer."""
    space, everyone = actions.space(), dict.fromkeys(range(batch.count), 0)
    space.seed(0)
    walls, resets, busy, ended = list[float](), list[float](), 0.0, True
    while len(walls) < _FEWEST_STEPS or (
        len(walls) < _MOST_STEPS and sum(walls) + sum(resets[1:]) < _PROBE_SECONDS
    ):
        if ended:
            started = time.perf_counter()
            reported = batch.reset(everyone)
            resets.append(time.perf_counter() - started)
        action = _random_actions(batch, space, reported)
        # Of all threads, since an emulator steps on one of its own.
        started, used = time.perf_counter(), time.process_time()
        result = batch.step(action)
        busy += time.process_time() - used
        walls.append(time.perf_counter() - started)
        reported, ended = result.observation, result.any_ended
    wall = statistics.median(walls)
    seconds = (wall, min(wall, busy / len(walls)), min(resets))
    return StepTime(*(x / batch.count for x in seconds))


def best_count(step: StepTime, envs: int, cores: int, steps: int, *, least: int = 0) -> int:
    """The number of workers that steps every environment soonest. 0 means this process."""

    def seconds(workers: int) -> float:
        if not workers:
            return _WORTHWHILE * envs * step.wall
        stepping = max(math.ceil(envs / workers) * step.wall, envs * step.busy / cores)
        return stepping + _WAKING + _MESSAGES * workers + _STARTING * envs / steps

    return min(range(least, min(envs, _MOST_WORKERS) + 1), key=seconds)
