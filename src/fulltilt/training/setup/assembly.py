"""From a settled configuration to a compiled loop."""

import dataclasses

from fulltilt.core.errors import counted
from fulltilt.data.dataset import Dataset
from fulltilt.data.statistics import statistics
from fulltilt.engine import dataset_buffer
from fulltilt.engine.loops.base import Loop
from fulltilt.engine.loops.fused import FusedLoop, SplitLoop
from fulltilt.engine.loops.host import HostLoop
from fulltilt.engine.loops.host_frames import CompressedHostLoop
from fulltilt.engine.loops.streamed import StreamedLoop
from fulltilt.engine.program import Program
from fulltilt.envs.workers.pool import Pool
from fulltilt.kernels.library import Native
from fulltilt.profiling.clock import Clock
from fulltilt.runs.config import Config
from fulltilt.system import backend
from fulltilt.training.autotune import kernel_choice, placement
from fulltilt.training.setup import collectors, memory_budget
from fulltilt.training.setup.configuration import schedule_of
from fulltilt.training.setup.sources import Source


def build(
    config: Config,
    source: Source,
    clock: Clock,
    mixed: Dataset | None = None,
    pool: Pool | None = None,
    fused: type[FusedLoop] | None = None,
) -> Loop:
    """`mixed` is the dataset that shares each batch with an environment's replay."""
    options, task, plan = config.options, config.task, config.algo.plan()
    data = source if isinstance(source, Dataset) else mixed
    if data is not None:
        task = dataclasses.replace(task, statistics=statistics(data), offline=data is source)
    if config.start:
        plan = dataclasses.replace(plan, random_steps=0)
    schedule, placed = schedule_of(plan, config.loop), placement.place(options)
    share, compress = options.offline_share if mixed else 0, bool(options.compress and not mixed)
    program = Program(
        config.algo,
        task,
        schedule,
        options.precision,
        share,
        compress,
        placed.mesh,
        _kernels(config, placed),
    )
    with clock.phase("compile"):
        threads = kernel_choice.threads_for_xla(program, options.threads or 1)
    placed = placement.place(dataclasses.replace(options, threads=threads))
    device, available = placed.home, backend.available_bytes(placed.learners[0])
    fused = fused or (SplitLoop if plan.expensive_acting else FusedLoop)
    with clock.phase("replay"):
        buffer = None if data is None else dataset_buffer.buffer_of(data, program)
    with clock.phase("compile"):
        if buffer and options.stream and schedule.offline:
            memory_budget.require_memory(program, None, available)
            return StreamedLoop(program, device, clock, buffer, config.seed)
        memory_budget.require_memory(program, buffer, available)
        if isinstance(source, Dataset):
            return fused(program, device, clock, buffer, None)
        if compiled := collectors.compiled(source, program, use_port=options.twin):
            return fused(program, device, clock, buffer, compiled)
    acts_on = None
    if options.act_on == "learner" or (plan.expensive_acting and options.act_on == "auto"):
        acts_on = device if plan.expensive_acting else placed.learners[0]
    collector = collectors.on_host(
        source, program, pool, config.seed, clock, acts_on, placed.inference
    )
    with clock.phase("compile"):
        kind = CompressedHostLoop if compress else HostLoop
        return kind(program, device, clock, buffer, collector, options.lag or 0)


def _kernels(config: Config, placed: placement.Placement) -> Native | None:
    options, platform = config.options, placed.learners[0].platform
    return None if placed.mesh else kernel_choice.of(options.kernels, platform, options.threads)


def describe(config: Config, source: Source) -> str:
    """What the engine chose, in a sentence."""
    options, placed = config.options, placement.place(config.options)
    if isinstance(source, Dataset):
        how = f"{'streamed' if options.stream else 'fused'} loop over {len(source):,} transitions"
    elif config.loop == "compiled":
        how = "fused loop on its compiled twin (--no-twin: off)" if source.id else "fused loop"
    elif config.loop == "actors":
        how = "actors loop (--lag N: in lockstep)"
    elif options.lag:
        lag = counted(options.lag, "update")
        how = f"stepped loop, acting at most {lag} behind (--lag 0: in order)"
    else:
        how = "stepped loop, in strict order"
    if options.workers:
        how += f", with {counted(options.workers, 'worker')}{' on Ray' * bool(options.cluster)}"
    if options.compress:
        how += ", with compressed frames"
    if config.offline_data:
        how += f", with {options.offline_share:.0%} of each batch from {config.offline_data.name}"
    place = placed.learners[0].device_kind
    if placed.mesh:
        place = f"each batch shared by {len(placed.learners)} devices ({place})"
    elif placed.learners[0].platform == "cpu":
        place = counted(options.threads or 1, "CPU thread")
    if kernels := _kernels(config, placed):
        place += f" with {kernels.instructions} kernels"
    place += ", for acting too" * (options.act_on == "learner" and not placed.inference)
    place += ", and a device for inference" * bool(placed.inference)
    place += ", large products in bfloat16" * (options.precision == "bfloat16")
    return f"{type(config.algo).__name__} on {config.source.name}: {how}; {place}."
