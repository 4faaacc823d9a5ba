"""From a trial to the time and the memory of the whole run."""

import tempfile
import time
from pathlib import Path

import numpy as np

from fulltilt.diagnosis import shares
from fulltilt.diagnosis.probes import Evaluating
from fulltilt.diagnosis.trial import Trial
from fulltilt.engine.schedule import Schedule
from fulltilt.profiling.clock import PHASES
from fulltilt.system import files, trees
from fulltilt.training.setup import memory_budget

_ACTING = ("environment", "inference", "compile", "recompile_seconds", "reset_seconds")
_BYTES_TIMED = 20_000_000


def seconds(trial: Trial, evaluating: Evaluating | None, disk_rate: float) -> dict[str, float]:
    """By phase, as the run's clock would have them, with its details."""
    schedule, steps = trial.program.schedule, trial.config.steps
    iterations, steady = schedule.iterations_for(steps), trial.steady
    steps = iterations * schedule.steps_per_iteration
    tried_steps = (steady.last - steady.first) * trial.tried.steps_per_iteration
    warming = min(steps, schedule.first_replay_iteration * schedule.steps_per_iteration)
    # Stages that learn from rollouts do not wait.
    warming *= not schedule.plan.on_policy
    rows = _rows(trial.tried, steady.last) - _rows(trial.tried, steady.first)
    learning, split = _rows(schedule, iterations) / rows if rows else 0, _split(trial)
    total = {
        name: value * (learning if name.startswith("learner") else (steps - warming) / tried_steps)
        for name, value in split.items()
    }
    total = shares.on_critical_path(total)
    # Drawing batches is part of the learner's block, and is timed alone.
    if busy := max(split["learner"], split["learner_beside_seconds"]):
        both = (
            trial.sampling + trial.updating
            if trial.updating
            else busy / (steady.last - steady.first)
        )
        drawing = total["learner"] * min(1, trial.sampling / both)
        total["learner"], total["replay"] = total["learner"] - drawing, total["replay"] + drawing
    for name in _ACTING:
        total[name] += split[name] * warming / tried_steps
    if schedule.plan.expensive_acting:
        # It acts at random until its first fit.
        total["inference"] *= 1 - 1 / iterations
    for name in (*PHASES, "overhead"):
        total[name] += trial.start.seconds[name]
    if evaluating and (every := trial.config.options.eval_every):
        count = min(-(-steps // every), iterations)
        total["evaluation"] += evaluating.once + count * evaluating.each
    wall = sum(total[name] for name in PHASES)
    saves = 1 + wall // max(trial.config.options.checkpoint_seconds, 1)
    # Compressed frames are written once, and other replay at each save.
    copies = 1 if trial.program.compress else (saves + 1) / 2
    state = 2 * trees.size_in_bytes(trial.program.state_shapes)
    total["checkpoint"] += ((saves + 1) * state + copies * _filled_bytes(trial)) / disk_rate
    return total


def memory_bytes(trial: Trial) -> int:
    """Replay on the device is taken whole at the start, and compressed frames as they come."""
    program = trial.program
    if program.schedule.offline or not program.schedule.plan.uses_replay:
        return trial.resident_bytes
    if program.compress:
        return trial.resident_bytes + _filled_bytes(trial)
    on_host = trial.config.options.device == "cpu"
    grown = memory_budget.replay_bytes(program) - trial.replay_bytes
    return trial.resident_bytes + (grown if on_host else _filled_bytes(trial))


def disk_rate() -> float:
    """Bytes a second into a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        arrays, started = {"timed": np.ones(_BYTES_TIMED, np.uint8)}, time.perf_counter()
        files.write_arrays(Path(folder, "timed.safetensors"), arrays, {})
        return _BYTES_TIMED / (time.perf_counter() - started)


def _filled_bytes(trial: Trial) -> int:
    schedule = trial.program.schedule
    if schedule.offline or not schedule.plan.uses_replay:
        return 0
    share = min(1, trial.config.steps / schedule.plan.buffer_size)
    return int(share * memory_budget.replay_bytes(trial.program))


def _rows(schedule: Schedule, iterations: int) -> int:
    """That are learned from in the first `iterations`."""
    return sum(schedule.updates_by(x, iterations) * schedule.rows(x) for x in schedule.stages)


def _split(trial: Trial) -> dict[str, float]:
    """A fused block is one call, which the clock gives to the learner, or else to a planner."""
    found, count = dict(trial.steady.seconds), trial.steady.last - trial.steady.first
    whole = "inference" if trial.tried.plan.expensive_acting else "learner"
    if alone := count * sum(trial.fused_parts.values()):
        scale = min(1, found[whole] / alone)
        found[whole] -= scale * alone
        for name, part in trial.fused_parts.items():
            found[name] += scale * count * part
    return found
