"""From a source and options to a compiled loop."""

import dataclasses
from typing import Any

from fulltilt.core import memory
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.data import storage
from fulltilt.data.dataset import Dataset
from fulltilt.data.statistics import statistics
from fulltilt.engine import backend, compressed, logged, sources
from fulltilt.engine.compiled_world import CompiledWorld
from fulltilt.engine.fused import FusedLoop
from fulltilt.engine.loop import Loop
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import Schedule
from fulltilt.engine.sources import Source
from fulltilt.engine.stepped import SteppedLoop
from fulltilt.engine.streamed import StreamedLoop
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import Episodes
from fulltilt.replay.images import Images
from fulltilt.replay.ring import Ring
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
    task: Task,
    seed: int,
    options: Options,
) -> Config:
    """Settle every option that was left open, so that a resumed run keeps the same ones."""
    loop, steps = loop_name(source, options.twin), task.steps
    schedule = Schedule(algo.plan(), loop == "dataset")
    small = _is_small(Program(algo, task, schedule, "float32"))
    threads = options.threads or (1 if small else backend.cores())
    device = backend.find_device(options.device, threads)
    if (
        env is None
        and isinstance(source, Environment)
        and (source.has_copies or options.eval_every)
    ):
        env = source
    _require_something_to_judge(algo, source, env, options)
    lag = schedule.default_lag() if options.lag is None else options.lag
    # An on-policy ratio compares what the learner computes with what the actor did, so the two
    # keep one precision.
    reduced = backend.has_fast_bfloat16(device) and not small and not schedule.plan.on_policy
    automatic: dict[str, Any] = {
        "precision": "bfloat16" if reduced else "float32",
        "threads": threads,
        "eval_every": -(-steps // 20) if options.validation else -(-steps // 10) * bool(env),
        "stream": isinstance(source, Dataset) and _is_large(source, device),
        "compress": loop == "stepped" and compressed.suits(schedule.plan, task.observations),
        "log_every": -(-steps // 100),
    }
    if options.compress and not automatic["compress"]:
        raise InputError(
            "compress is for a replay of images from a Gymnasium environment. Leave it out here."
        )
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


def build(config: Config, source: Source, clock: Clock, mixed: Dataset | None = None) -> Loop:
    """`mixed` is the dataset that shares each batch with an environment's replay."""
    options, task, plan = config.options, config.task, config.algo.plan()
    data = source if isinstance(source, Dataset) else mixed
    if data is not None:
        task = dataclasses.replace(task, statistics=statistics(data))
    if config.start:
        plan = dataclasses.replace(plan, random_steps=0)
    schedule = Schedule(plan, isinstance(source, Dataset))
    share, compress = options.offline_share if mixed else 0, bool(options.compress and not mixed)
    program = Program(config.algo, task, schedule, options.precision, share, compress)
    device = backend.find_device(options.device, options.threads or 1)
    with clock.phase("replay"):
        ring = None if data is None else logged.ring_of(data, program)
    with clock.phase("compile"):
        if ring and options.stream and schedule.offline:
            _require_memory(program, None, backend.available_bytes(device))
            return StreamedLoop(program, device, clock, ring, config.seed)
        _require_memory(program, ring, backend.available_bytes(device))
        if isinstance(source, Dataset):
            return FusedLoop(program, device, clock, ring, None)
        if (compiled := source.compiled(options.twin)) is not None:
            world = CompiledWorld(source.name, compiled, program)
            return FusedLoop(program, device, clock, ring, world)
    with clock.phase("environment"):
        simulators = source.simulators(plan.num_envs)
    episodes = Episodes(source.name, simulators, task.observations, task.actions, config.seed)
    with clock.phase("compile"):
        kind = compressed.CompressedLoop if compress else SteppedLoop
        return kind(program, device, clock, ring, episodes, options.lag or 0)


def describe(config: Config, source: Source, device: Any) -> str:
    """What the engine chose, in a sentence."""
    options = config.options
    if isinstance(source, Dataset):
        how = f"{'streamed' if options.stream else 'fused'} loop over {len(source):,} transitions"
    elif config.loop == "compiled":
        how = "fused loop on its compiled twin (--no-twin: off)" if source.id else "fused loop"
    elif options.lag:
        how = f"stepped loop, acting at most {options.lag} updates behind (--lag 0: in order)"
    else:
        how = "stepped loop, in strict order"
    if options.compress and not config.offline_data:
        how += ", with compressed frames"
    if config.offline_data:
        how += f", with {options.offline_share:.0%} of each batch from {config.offline_data.name}"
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


def _is_large(data: Dataset, device: Any) -> bool:
    parts = data.observation_spec.split(data.observations)
    size = 2 * sum(part.nbytes for part in parts) + data.actions.nbytes
    return any(map(storage.on_disk, parts)) or size > backend.available_bytes(device) / 3


def _require_something_to_judge(
    algo: Algorithm, source: Source, env: Environment | None, options: Options
) -> None:
    if options.validation and not (isinstance(source, Dataset) and algo.validation_metric):
        raise InputError("validation holds out episodes of a dataset. Leave it out here.")
    if options.validation and options.eval_every == 0:
        raise InputError("validation is done every eval_every steps. Make that more than 0.")
    if options.patience and not options.validation:
        raise InputError("patience counts validations. Set validation too, such as to 0.1.")
    if options.eval_every and env is None and not options.validation:
        raise InputError(
            "A dataset has no episodes to evaluate in. Name an environment with --env, or hold "
            "episodes out with --validation."
        )


def _require_memory(program: Program, data: Ring | None, available: int) -> None:
    plan, row = program.schedule.plan, trees.size_in_bytes(program.rows())
    offline = program.schedule.offline
    remedy = "Use --stream." if offline else "Mix in fewer episodes, or set offline_share to 0."
    memory.require(trees.size_in_bytes(data), available, "The dataset", remedy)
    if not offline:
        rollout = row * plan.num_envs * plan.rollout_length
        memory.require(rollout, available, "A rollout", "Lower num_envs or rollout_length.")
        if program.compress:
            images, available = Images(program.task.observations, 1), memory.available_bytes()
            row = trees.size_in_bytes(images.referring(program.rows())) + images.planned_step_bytes
        if plan.uses_replay:
            what = f"A replay of {plan.buffer_size:,} transitions"
            remedy = f"Lower buffer_size to {available // row // 2:,} or less."
            memory.require(row * plan.buffer_size, available, what, remedy)
    state = trees.size_in_bytes(program.state_shapes)
    memory.require(state, available, "The networks' state", "Lower hidden.")
