"""Timing an environment, and choosing the number of workers from that."""

import contextlib
import math
import statistics
import time
from typing import NamedTuple

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import InfoPart, MaskPart
from fulltilt.envs.batch import EnvBatch
from fulltilt.system import processor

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
    # The part of a step in which it was ready to run, and had no core.
    queued: float = 0.0


def time_and_close(batch: EnvBatch) -> StepTime:
    """Times a spare copy, so that the run's own environments are untouched."""
    with contextlib.closing(batch):
        return time_batch(batch, batch.spec.actions)


def may_be_action_mask(part: InfoPart, actions: ActionSpec) -> bool:
    """Whether it is the mask, or a declared key with one value for each discrete action."""
    return isinstance(part, MaskPart) or (
        actions.kind == "discrete" and part.shape == actions.counts
    )


def random_actions(batch: EnvBatch, random: np.random.Generator, reported: Parts) -> np.ndarray:
    """An action for each copy. Timing must not send one that a mask rules out."""
    spec, actions = batch.spec, batch.spec.actions
    action, discrete = actions.empty(batch.count), actions.discrete_size
    values, uniform = action.reshape(batch.count, -1), random.random((batch.count, actions.size))
    values[:, discrete:] = 2 * uniform[:, discrete:] - 1
    if discrete:
        pairs = zip(spec.info, reported[len(spec.observations.parts) :], strict=True)
        masks = [array != 0 for part, array in pairs if may_be_action_mask(part, actions)]
        allowed = np.all([np.ones((batch.count, actions.mask_size), bool), *masks], axis=0)
        chosen = actions.random_allowed(uniform[:, :discrete], allowed)
        values[:, :discrete] = chosen.reshape(batch.count, -1)
    return actions.to_env(action)


def time_batch(batch: EnvBatch, actions: ActionSpec) -> StepTime:
    """Times random actions for a tenth of a second, or for a few steps if those take longer."""
    random, everyone = np.random.default_rng(0), dict.fromkeys(range(batch.count), 0)
    queued_before = processor.queued_seconds()
    walls, resets, busy, ended = list[float](), list[float](), 0.0, True
    while len(walls) < _FEWEST_STEPS or (
        len(walls) < _MOST_STEPS and sum(walls) + sum(resets[1:]) < _PROBE_SECONDS
    ):
        if ended:
            started = time.perf_counter()
            reported = batch.reset(everyone)
            resets.append(time.perf_counter() - started)
        action = random_actions(batch, random, reported)
        # Of all threads, since an emulator steps on one of its own.
        started, used = time.perf_counter(), time.process_time()
        result = batch.step(action)
        busy += time.process_time() - used
        walls.append(time.perf_counter() - started)
        reported, ended = result.observation, result.any_ended
    wall = statistics.median(walls)
    queued = (processor.queued_seconds() - queued_before) / (sum(walls) + sum(resets)) * wall
    seconds = (wall, min(wall, busy / len(walls)), min(resets), min(wall, queued))
    return StepTime(*(x / batch.count for x in seconds))


def play_at_random(batch: EnvBatch, actions: ActionSpec, seconds: float) -> None:
    """Steps for so long, and resets as often as a run would."""
    random, everyone = np.random.default_rng(0), dict.fromkeys(range(batch.count), 0)
    end, ended = time.perf_counter() + seconds, True
    while time.perf_counter() < end:
        if ended:
            reported = batch.reset(everyone)
        result = batch.step(random_actions(batch, random, reported))
        reported, ended = result.observation, result.any_ended


def best_count(step: StepTime, envs: int, cores: int, steps: int, *, least: int = 0) -> int:
    """The number of workers that steps every environment soonest. 0 means this process."""

    def seconds(workers: int) -> float:
        if not workers:
            return _WORTHWHILE * envs * step.wall
        stepping = max(math.ceil(envs / workers) * step.wall, envs * step.busy / cores)
        return stepping + _WAKING + _MESSAGES * workers + _STARTING * envs / steps

    return min(range(least, min(envs, _MOST_WORKERS) + 1), key=seconds)
