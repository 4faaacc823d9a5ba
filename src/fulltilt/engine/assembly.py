"""From a source and options to a compiled loop."""

import dataclasses
from typing import Any

from fulltilt.core import memory
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.data.dataset import Dataset
from fulltilt.engine import backend, sources
from fulltilt.engine.compiled_world import CompiledWorld
from fulltilt.engine.fused import FusedLoop
from fulltilt.engine.loop import Loop
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import Schedule
from fulltilt.engine.sources import Source
from fulltilt.engine.stepped import SteppedLoop
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import Episodes
from fulltilt.runs import trees
from fulltilt.runs.clock import Clock
from fulltilt.runs.config import Config
from fulltilt.runs.options import Options

# Rows in a batch times bytes of state. Two layers of 100 at batch 64 come to a third of this.
_SMALL_WORK = 80_000_000


def loop_name(source: Source, twin: bool) -> str:
    if isinstance(source, Dataset):
        return "dataset"
    return "stepped" if source.compiled(twin) is None else "compiled"


def configure(
    algo: Algorithm,
    source: Source,
    env: Environment | None,
    steps: int,
    seed: int,
    options: Options,
) -> Config:
    """Settle every option that was left open, so that a resumed run keeps the same ones."""
    loop = loop_name(source, options.twin)
    task, schedule = (
        Task(*sources.spaces_of(source), steps),
        Schedule(algo.plan(), loop == "dataset"),
    )
    small = _is_small(Program(algo, task, schedule, "float32"))
    threads = options.threads or (1 if small else backend.cores())
    device = backend.find_device(options.device, threads)
    if (
        env is None
        and isinstance(source, Environment)
        and (source.has_copies or options.eval_every)
    ):
        env = source
    if options.eval_every and env is None:
        raise InputError(
            "A dataset has no episodes to evaluate in. Name an environment with --env."
        )
    lag = schedule.default_lag() if options.lag is None else options.lag
    # An on-policy ratio compares what the learner computes with what the actor did, so the two
    # keep one precision.
    reduced = backend.has_fast_bfloat16(device) and not small and not schedule.plan.on_policy
    automatic: dict[str, Any] = {
        "precision": "bfloat16" if reduced else "float32",
        "threads": threads,
        "eval_every": -(-steps // 10) if env else 0,
        "log_every": -(-steps // 100),
    }
    settled = {k: v for k, v in automatic.items() if getattr(options, k) in (None, "auto")}
    options = dataclasses.replace(options, lag=lag if loop == "stepped" else 0, **settled)
    return Config(
        algo,
        task,
        sources.origin_of(source),
        sources.origin_of(env) if env else None,
        loop,
        seed,
        steps,
        options,
    )


def build(config: Config, source: Source, clock: Clock) -> Loop:
    options, offline = config.options, isinstance(source, Dataset)
    task = config.task
    if isinstance(source, Dataset):
        task = dataclasses.replace(task, statistics=source.statistics())
    program = Program(config.algo, task, Schedule(config.algo.plan(), offline), options.precision)
    device = backend.find_device(options.device, options.threads or 1)
    with clock.phase("compile"):
        _require_memory(program, source, backend.available_bytes(device))
        if isinstance(source, Dataset):
            return FusedLoop(program, device, clock, source)
        if (compiled := source.compiled(options.twin)) is not None:
            return FusedLoop(program, device, clock, CompiledWorld(source.name, compiled, program))
    with clock.phase("environment"):
        simulators = source.simulators(program.schedule.plan.num_envs)
    episodes = Episodes(source.name, simulators, task.observations, task.actions, config.seed)
    with clock.phase("compile"):
        return SteppedLoop(program, device, clock, episodes, options.lag or 0)


def describe(config: Config, source: Source, device: Any) -> str:
    """What the engine chose, in a sentence."""
    options = config.options
    if isinstance(source, Dataset):
        how = f"fused loop over {len(source):,} transitions"
    elif config.loop == "compiled":
        how = "fused loop on its compiled twin (--no-twin: off)" if source.id else "fused loop"
    elif options.lag:
        how = f"stepped loop, acting at most {options.lag} updates behind (--lag 0: in order)"
    else:
        how = "stepped loop, in strict order"
    precision = ", large products in bfloat16" if options.precision == "bfloat16" else ""
    name = type(config.algo).__name__
    place = device.device_kind
    if device.platform == "cpu":
        place = f"{options.threads} CPU thread{'' if options.threads == 1 else 's'}"
    return f"{name} on {config.source.name}: {how}; {place}{precision}."


def _is_small(program: Program) -> bool:
    """Whether a second thread, or rounding to bfloat16, would cost an update more than it gains."""
    schedule = program.schedule
    rows = max(stage.batch_size or schedule.steps_per_iteration for stage in schedule.plan.stages)
    return rows * trees.size_in_bytes(program.state_shapes) < _SMALL_WORK


def _require_memory(program: Program, source: Source, available: int) -> None:
    plan, row = program.schedule.plan, trees.size_in_bytes(program.rows())
    if isinstance(source, Dataset):
        memory.require(row * len(source), available, "The dataset", "Train on fewer episodes.")
    else:
        rollout = row * plan.num_envs * plan.rollout_length
        memory.require(rollout, available, "A rollout", "Lower num_envs or rollout_length.")
        if plan.uses_replay:
            what = f"A replay of {plan.buffer_size:,} transitions"
            remedy = f"Lower buffer_size to {available // row // 2:,} or less."
            memory.require(row * plan.buffer_size, available, what, remedy)
    state = trees.size_in_bytes(program.state_shapes)
    memory.require(state, available, "The networks' state", "Lower hidden.")
