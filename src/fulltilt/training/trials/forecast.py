"""From a trial to the time and the memory of the whole run."""

import math
import tempfile
import time
from pathlib import Path

import numpy as np

from fulltilt.engine import flops
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.profiling import shares
from fulltilt.profiling.clock import PHASES
from fulltilt.system import files, trees
from fulltilt.training.setup import memory_budget
from fulltilt.training.trials.probes import EvaluationCost
from fulltilt.training.trials.trial import Trial

_ACTING = ("environment", "inference", "compile", "recompile_seconds", "reset_seconds")
# Enough iterations for any fractional rate of updates to even out.
_CYCLE = 1000
_BYTES_TIMED = 20_000_000


def seconds(trial: Trial, evaluation: EvaluationCost | None, disk_rate: float) -> dict[str, float]:
    """The whole run's seconds by phase, with the details that its clock would have."""
    schedule, options = trial.program.schedule, trial.config.options
    iterations = schedule.iterations_for(trial.config.steps)
    total = _training_seconds(trial, iterations)
    for name in shares.ALL:
        total[name] += trial.start.seconds[name]
    if evaluation and options.eval_every:
        steps = iterations * schedule.steps_per_iteration
        count = min(math.ceil(steps / options.eval_every), iterations)
        total["evaluation"] += evaluation.once + count * evaluation.each
    total["checkpoint"] += _checkpoint_bytes(trial, sum(total[x] for x in PHASES)) / disk_rate
    return total


def steps_per_second(trial: Trial) -> float:
    """The full-sized run's rate once its warm-up is over, with no evaluations or checkpoints."""
    schedule = trial.program.schedule
    first, later = (schedule.first_replay_iteration + n for n in (_CYCLE, 2 * _CYCLE))
    seconds = [shares.total(_training_seconds(trial, iterations)) for iterations in (first, later)]
    return _CYCLE * schedule.steps_per_iteration / (seconds[1] - seconds[0])


def _training_seconds(trial: Trial, iterations: int) -> dict[str, float]:
    """Scales the trial up: the learner's time by the rows learned from, and the rest by steps."""
    schedule, tried, steady = trial.program.schedule, trial.tried_schedule, trial.steady
    steps = iterations * schedule.steps_per_iteration
    tried_steps = steady.iterations * tried.steps_per_iteration
    # Until learning starts, only acting takes time. Stages that learn from rollouts do not wait.
    warm_up_steps = min(steps, schedule.first_replay_iteration * schedule.steps_per_iteration)
    if schedule.plan.on_policy:
        warm_up_steps = 0
    costs = _row_costs(trial.program)
    tried_rows = _rows(tried, steady.last, costs) - _rows(tried, steady.first, costs)
    by_rows = _rows(schedule, iterations, costs) / tried_rows if tried_rows else 0
    by_steps = (steps - warm_up_steps) / tried_steps

    measured = _with_fused_parts(trial)
    total = shares.on_critical_path(
        {
            name: value * (by_rows if name.startswith("learner") else by_steps)
            for name, value in measured.items()
        }
    )
    # Sampling is part of the learner's block, so it was timed alone.
    if learner_seconds := max(measured["learner"], measured["learner_beside_seconds"]):
        iteration = learner_seconds / steady.iterations
        if trial.updating:
            iteration = trial.sampling + trial.updating
        sampling = total["learner"] * min(1, trial.sampling / iteration)
        total["learner"] -= sampling
        total["replay"] += sampling
    for name in _ACTING:
        total[name] += measured[name] * warm_up_steps / tried_steps
    if schedule.plan.expensive_acting:
        # Until the first update there is nothing to search with, and actions are random.
        total["inference"] *= 1 - 1 / iterations
    return total


def _checkpoint_bytes(trial: Trial, wall_seconds: float) -> float:
    """All that the run's checkpoints write."""
    saves = 1 + wall_seconds // max(trial.config.options.checkpoint_seconds, 1)
    # Compressed frames are written once, and other replay at each save.
    copies = 1 if trial.program.compress else (saves + 1) / 2
    state = 2 * trees.size_in_bytes(trial.program.state_shapes)
    return (saves + 1) * state + copies * _filled_bytes(trial)


def memory_bytes(trial: Trial) -> int:
    """The whole run's peak memory. Replay is allocated at the start, unless it is compressed."""
    program = trial.program
    if program.schedule.offline or not program.schedule.plan.uses_replay:
        return trial.resident_bytes
    if program.compress:
        return trial.resident_bytes + _filled_bytes(trial)
    on_host = trial.config.options.device == "cpu"
    grown = memory_budget.replay_bytes(program) - trial.replay_bytes
    return trial.resident_bytes + (grown if on_host else _filled_bytes(trial))


def disk_rate() -> float:
    """The bytes a second at which a checkpoint is written."""
    with tempfile.TemporaryDirectory() as folder:
        arrays, started = {"timed": np.ones(_BYTES_TIMED, np.uint8)}, time.perf_counter()
        files.write_arrays(Path(folder, "timed.safetensors"), arrays, {})
        return _BYTES_TIMED / (time.perf_counter() - started)


def _filled_bytes(trial: Trial) -> int:
    """The part of the replay buffer that is in use at the end of the run."""
    schedule = trial.program.schedule
    if schedule.offline or not schedule.plan.uses_replay:
        return 0
    fraction = min(1, trial.config.steps / schedule.plan.buffer_size)
    return int(fraction * memory_budget.replay_bytes(trial.program))


def _row_costs(program: Program) -> list[float]:
    """The relative cost of a row in each stage. It matters if stages run at different times."""
    schedule = program.schedule
    if all(stage.always_runs for stage in schedule.stages):
        return [1.0] * len(schedule.stages)
    return [
        max(1.0, flops.of_stage(program, index) / (stage.gradient_steps * schedule.rows(stage)))
        for index, stage in enumerate(schedule.stages)
    ]


def _rows(schedule: UpdateSchedule, iterations: int, costs: list[float]) -> float:
    """The rows of all batches in the first `iterations`, each weighted by its stage's cost."""
    stages = zip(schedule.stages, costs, strict=True)
    return sum(schedule.updates_by(x, iterations) * schedule.rows(x) * cost for x, cost in stages)


def _with_fused_parts(trial: Trial) -> dict[str, float]:
    """The steady seconds, with a fused call divided among the parts that were timed alone."""
    found, count = dict(trial.steady.seconds), trial.steady.iterations
    whole = "inference" if trial.tried_schedule.plan.expensive_acting else "learner"
    if alone := count * sum(trial.fused_parts.values()):
        scale = min(1, found[whole] / alone)
        found[whole] -= scale * alone
        for name, part in trial.fused_parts.items():
            found[name] += scale * count * part
    return found
