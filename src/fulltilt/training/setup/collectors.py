"""Connecting a program to its environments, through the collector that suits them."""

from collections.abc import Callable

import jax

from fulltilt.engine.collectors.asynchronous import AsynchronousCollector
from fulltilt.engine.collectors.base import Collector
from fulltilt.engine.collectors.compiled import CompiledCollector
from fulltilt.engine.collectors.synchronous import SynchronousCollector
from fulltilt.engine.program import Program
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EpisodeTracker
from fulltilt.envs.workers.asynchronous import AsynchronousWorkers
from fulltilt.envs.workers.pool import Pool
from fulltilt.envs.workers.synchronous import SynchronousWorkers
from fulltilt.profiling.clock import Clock


def compiled(source: Environment, program: Program, *, use_port: bool) -> CompiledCollector | None:
    """The collector of an environment that runs inside the compiled program, if this one can."""
    env = source.compiled(use_port)
    if env is None:
        return None
    return CompiledCollector(source.name, env, program, source.reading, source.warn_once)


def on_host(
    source: Environment,
    program: Program,
    pool: Pool | None,
    seed: int,
    clock: Clock,
    acting_device: jax.Device | None,
    inference_device: jax.Device | None,
    physics_threads: int,
) -> Callable[[int, int], Collector]:
    """Opens the environments. The result makes their collector, as `HostLoop` expects."""
    plan = program.schedule.plan
    with clock.phase("environment"):
        batch = (
            SynchronousWorkers(pool)
            if pool
            else source.open_batch(plan.num_envs, physics_threads=physics_threads)
        )

    def collector(round_length: int, in_flight: int) -> Collector:
        if pool and program.schedule.actors:
            actors = AsynchronousWorkers(source.name, pool, seed, raw_rewards=plan.raw_rewards)
            return AsynchronousCollector(program, actors, clock, inference_device or acting_device)
        episodes = EpisodeTracker(source.name, batch, seed, raw_rewards=plan.raw_rewards)
        return SynchronousCollector(
            program, episodes, clock, round_length, in_flight, acting_device
        )

    return collector
