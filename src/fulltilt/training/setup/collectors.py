"""Connecting a program to its environments, through the collector that suits them."""

from collections.abc import Callable, Sequence

import jax

from fulltilt.engine.collectors.agents import SharedEpisodes
from fulltilt.engine.collectors.asynchronous import AsynchronousCollector
from fulltilt.engine.collectors.base import Collector
from fulltilt.engine.collectors.compiled import CompiledCollector
from fulltilt.engine.collectors.compiled_self_play import SelfPlayCollector
from fulltilt.engine.collectors.synchronous import SynchronousCollector
from fulltilt.engine.program import Program
from fulltilt.envs.ecosystems.pgx_duel import Duel
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EpisodeTracker
from fulltilt.envs.workers.asynchronous import AsynchronousWorkers
from fulltilt.envs.workers.pool import Pool
from fulltilt.envs.workers.synchronous import SynchronousWorkers
from fulltilt.profiling.clock import Clock
from fulltilt.runs.options import Options


def compiled(source: Environment, program: Program, options: Options) -> CompiledCollector | None:
    """The collector of an environment that runs inside the compiled program, if this one can."""
    env = source.compiled(options.twin)
    if env is None:
        return None
    if isinstance(env, Duel):
        share = options.self_play or 0
        return SelfPlayCollector(source.name, env, program, source.reading, source.warn_once, share)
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


def for_agents(
    source: Environment,
    programs: Sequence[Program],
    pool: Pool | None,
    seed: int,
    clock: Clock,
    acting_device: jax.Device | None,
    self_play: float,
) -> SharedEpisodes:
    """Opens an environment with several agents. There is a program for each group."""
    assert source.agents is not None
    copies = programs[0].schedule.plan.num_envs // source.rows_per_copy
    with clock.phase("environment"):
        batch = SynchronousWorkers(pool) if pool else source.open_batch(copies)
    episodes = EpisodeTracker(source.name, batch, seed)
    with clock.phase("compile"):
        return SharedEpisodes(
            programs, episodes, source.agents.layout, clock, acting_device, self_play
        )
