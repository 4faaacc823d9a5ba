"""From a resolved run to its compiled loop."""

import dataclasses
import functools
from collections.abc import Callable

from jax import Device
from jax.sharding import Sharding

from fulltilt.core.algorithm import for_agent_group
from fulltilt.data.dataset import Dataset
from fulltilt.data.statistics import statistics
from fulltilt.engine import dataset_buffer
from fulltilt.engine.collectors.agents import GroupCollector
from fulltilt.engine.collectors.base import Collector
from fulltilt.engine.loops import host_frames
from fulltilt.engine.loops.agent_groups import AgentGroupsLoop
from fulltilt.engine.loops.base import Loop
from fulltilt.engine.loops.fused import FusedLoop, SplitLoop
from fulltilt.engine.loops.host import HostLoop
from fulltilt.engine.loops.host_frames import HostReplayLoop
from fulltilt.engine.loops.host_hindsight import HindsightReplay
from fulltilt.engine.loops.host_replay import HostReplay
from fulltilt.engine.loops.single_frames import SingleFramesLoop
from fulltilt.engine.loops.streamed import StreamedLoop
from fulltilt.engine.program import Program
from fulltilt.envs.workers.pool import Pool
from fulltilt.profiling.clock import Clock
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.samplers.hindsight import Goals
from fulltilt.system import processor, target
from fulltilt.training.autotune import kernel_choice
from fulltilt.training.setup import collectors, hindsight, memory_budget
from fulltilt.training.setup.loop_choice import schedule_of
from fulltilt.training.setup.resolve import ResolvedRun


def build_loop(
    run: ResolvedRun,
    clock: Clock,
    pool: Pool | None = None,
    fused_loop: type[FusedLoop] | None = None,
) -> Loop:
    """Compiles the loop that `run.config.loop` names. It has no state yet.

    Args:
        run: The resolved run, without any episodes that are held out.
        clock: It is charged with the time that this takes, and then times the loop.
        pool: The workers, if the run has any.
        fused_loop: A subclass to use where the loop is fused, as a vectorised sweep does.
    """
    config, options, source = run.config, run.config.options, run.source
    data = source if isinstance(source, Dataset) else run.offline_data
    goals = hindsight.goals_for(config.algo, source, run.offline_data)
    program = program_for(run, data, goals)
    expensive_acting = program.schedule.plan.expensive_acting
    fused_loop = fused_loop or (SplitLoop if expensive_acting else FusedLoop)
    with clock.phase("replay"):
        buffer = None if data is None else dataset_buffer.buffer_of(data, program)

    with clock.phase("compile"):
        placed = run.placement.with_threads(kernel_choice.threads_for_xla(program, options.threads))
        device, streamed = placed.home, config.loop == "dataset" and options.stream
        memory_budget.require_memory(
            program,
            None if streamed else buffer,
            placed.available_bytes(),
            spilled=options.spill_to is not None,
        )
        if isinstance(source, Dataset):
            assert buffer is not None
            if streamed:
                return StreamedLoop(program, device, clock, buffer, config.seed)
            return fused_loop(program, device, clock, buffer, None)
        if config.loop == "compiled":
            compiled = collectors.compiled(source, program, options)
            return fused_loop(program, device, clock, buffer, compiled)

    actor_device = None
    if options.act_on == "learner":
        actor_device = device if expensive_acting else placed.learners[0]
    if source.agents:
        programs = _group_programs(program)
        shared = collectors.for_agents(
            source, programs, pool, config.seed, clock, actor_device, options.self_play or 0
        )
        loops = [
            _host_loop(
                run, own, device, clock, buffer, functools.partial(GroupCollector, shared, index)
            )
            for index, own in enumerate(programs)
        ]
        return AgentGroupsLoop(loops, shared) if len(loops) > 1 else loops[0]
    # A learner that works while the environments step keeps its own cores.
    busy = options.threads if options.lag and placed.platform == "cpu" else 0
    physics_threads = max(1, processor.cores() - busy) if options.twin else 0
    collector = collectors.on_host(
        source, program, pool, config.seed, clock, actor_device, placed.inference, physics_threads
    )
    return _host_loop(run, program, device, clock, buffer, collector, goals)


def _host_loop(
    run: ResolvedRun,
    program: Program,
    device: Device | Sharding,
    clock: Clock,
    data: ReplayBuffer | None,
    collector: Callable[[int, int], Collector],
    goals: Goals | None = None,
) -> HostLoop:
    """With its replay on the device, or on the host."""
    options = run.config.options
    with clock.phase("compile"):
        lag = 0 if options.lag is None else options.lag
        if not program.compress:
            return HostLoop(program, device, clock, data, collector, lag)
        replay: Callable[[Program, int, int], HostReplay]
        replay = functools.partial(HostReplay, spill_to=options.spill_to)
        if goals:
            replay = functools.partial(
                HindsightReplay,
                goals=goals,
                name=run.config.source.name,
                compress=options.compress,
                spill_to=options.spill_to,
            )
        has_frames = options.compress and host_frames.has_frames(program.task.observations)
        # Its frames are decoded by other threads, so a thread that serves workers is spared that.
        sends_frames = target.takes_gpu_form(run.placement.platform) or program.schedule.actors
        kind = SingleFramesLoop if has_frames and sends_frames else HostReplayLoop
        return kind(program, device, clock, replay, collector, lag)


def _group_programs(first: Program) -> list[Program]:
    """One for each group of agents. The run's own is that of the first."""
    assert first.task.agents is not None
    programs = [first]
    for index in range(1, len(first.task.agents.groups)):
        algo, task = for_agent_group(first.algo, first.task, index)
        compress = first.compress and host_frames.suits(algo.plan(), task.observations)
        schedule = schedule_of(algo.plan(), "stepped")
        programs.append(
            dataclasses.replace(first, algo=algo, task=task, schedule=schedule, compress=compress)
        )
    return programs


def program_for(run: ResolvedRun, data: Dataset | None, goals: Goals | None) -> Program:
    """`data` is any dataset that the run learns from."""
    config, options = run.config, run.config.options
    task, plan = config.task, config.algo.plan()
    if data is not None:
        offline = config.loop == "dataset"
        task = dataclasses.replace(task, statistics=statistics(data), offline=offline)
    if config.start:
        # A trained policy needs no random warm-up.
        plan = dataclasses.replace(plan, random_steps=0)
    if run.all_stages_at_once:
        stages = (dataclasses.replace(x.to_stage(), start=0, stop=None) for x in plan.stages)
        plan = dataclasses.replace(plan, stages=tuple(stages))
    relabels_on_host = goals is not None and not goals.in_jax
    return Program(
        config.algo,
        task,
        schedule_of(plan, config.loop),
        options.precision,
        offline_share=0 if run.offline_data is None else options.offline_share,
        compress=options.compress or relabels_on_host,
        goals=None if relabels_on_host else goals,
        mesh=run.placement.mesh,
        kernels=run.placement.kernels(options),
        gpu=options.gpu,
    )
