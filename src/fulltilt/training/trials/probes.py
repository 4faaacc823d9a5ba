"""Timing parts of a run alone, where the run's own clock cannot tell them apart."""

import dataclasses
import functools
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from fulltilt.core.algorithm import Algorithm, Task, step_spec
from fulltilt.core.step_spec import ACTION_MASK
from fulltilt.deploy.actor import Actor
from fulltilt.engine.loops.base import Loop
from fulltilt.engine.loops.fused import FusedLoop
from fulltilt.engine.rng import Stream, key_for
from fulltilt.envs.environment import Environment
from fulltilt.envs.workers import sizing
from fulltilt.evaluation.evaluator import Evaluator
from fulltilt.profiling import accounting, hot_lines
from fulltilt.profiling.hot_lines import HotLine
from fulltilt.profiling.profile import EnvTiming
from fulltilt.training.autotune import timings
from fulltilt.training.trainer import Trainer

_LINES_SECONDS = 0.4
_USUAL_EPISODE_LENGTH = 1_000
# The seconds of checks and sums around each step of an evaluation.
_BOOKKEEPING_SECONDS = 30e-6
# A policy whose call takes more seconds than this is timed only once.
_LONGEST_CALL_REPEATED = 3.0

_in_a_loop = functools.partial(timings.in_a_loop, timer=timings.typical)


def environment(env: Environment, algo: Algorithm) -> EnvTiming:
    """Times the steps and resets of one copy, under its action masks if it has any."""
    task = Task(env.observations, env.actions, algo.plan().steps)
    if env.use_masks and ACTION_MASK not in algo.info_spaces(task):
        task = dataclasses.replace(task, masked=env.has_action_masks())
    declared = step_spec(algo, task).info
    env.info = tuple(part for part in declared if sizing.may_be_action_mask(part, env.actions))
    if adapter := env.agents:
        adapter.layout = adapter.layout_for(adapter.find_agents((), use_masks=env.use_masks), ())
    batch = env.open_batch(1)
    # The first steps may compile or load something, once.
    first = sizing.time_batch(batch, batch.spec.actions)
    with accounting.compiling() as compiled:
        started = time.perf_counter()
        step = sizing.time_batch(batch, batch.spec.actions)
        compiling = compiled.seconds / (time.perf_counter() - started)
    working = min(1, (step.busy + step.queued) / step.wall)
    reset = min(first.reset, step.reset)
    return EnvTiming(step.wall, reset, working, compiling, step.queued / step.wall)


def environment_lines(env: Environment) -> list[HotLine]:
    """The hottest lines of `step` and `reset`, under random actions. `environment` comes first."""
    batch = env.open_batch(1)
    return hot_lines.of_call(
        lambda: sizing.play_at_random(batch, batch.spec.actions, _LINES_SECONDS)
    )


def fused_parts(loop: FusedLoop) -> dict[str, float]:
    """The seconds in an iteration of stepping and of acting."""
    program, learner, plan = loop.program, loop.learner, loop.program.schedule.plan
    parts = dict.fromkeys(("environment", "inference"), 0.0)
    if loop.source and loop.world:
        source, world = loop.source, loop.world

        def step(envs: PyTree, action: Array, tick: Array) -> PyTree:
            keys = jax.random.split(key_for(np.uint32(0), Stream.STEP, tick), plan.num_envs)
            return source.batched.step(envs, program.task.actions.to_env(action), keys)[0]

        def collect(carried: PyTree, learner: PyTree, index: Array) -> PyTree:
            return source.collect(carried[0], learner._replace(iteration=learner.iteration + index))

        stepping = _in_a_loop(loop.device, step, world.envs, world.seen.last_action)
        parts["environment"] = plan.rollout_length * stepping
        if not plan.expensive_acting:
            rollout = timings.zeros(program.rollout_shapes(plan.rollout_length, plan.num_envs))
            acting = learner._replace(replay=None, data=None)
            both = _in_a_loop(loop.device, collect, (world, rollout), acting)
            parts["inference"] = max(0, both - parts["environment"])
    return parts


def sampling(loop: Loop) -> float:
    """The seconds in an iteration of sampling batches, where the learner's own block does that."""
    program, total = loop.program, 0.0
    buffers = (loop.learner.replay, loop.learner.data)
    if program.compress or all(buffer is None for buffer in buffers):
        return total
    for index, stage in enumerate(program.schedule.stages):
        if stage.sampler.draws_batches:

            def sample(_: PyTree, buffers: PyTree, counter: Array, index: int = index) -> PyTree:
                return program.sample(index, buffers[0], buffers[1], np.uint32(0), counter)[0]

            batch = timings.zeros(jax.eval_shape(sample, None, buffers, jnp.int32(0)))
            seconds = _in_a_loop(loop.device, sample, batch, buffers)
            total += float(program.schedule.rate(stage) / stage.every) * seconds
    return total


def updating(loop: Loop) -> float:
    """The seconds in an iteration of updates on given batches, or 0 if not all are from replay."""
    program, total = loop.program, 0.0
    for index, stage in enumerate(program.schedule.stages):
        if not stage.sampler.draws_batches:
            return 0.0
        state = loop.learner.state
        seconds = timings.of_update(loop.device, program, index, state, timings.typical)
        total += float(program.schedule.rate(stage) / stage.every) * seconds
    return total


class EvaluationCost(NamedTuple):
    """The seconds of each evaluation, and the extra seconds of the first, which compiles."""

    each: float
    once: float


def evaluation(trainer: Trainer, evaluator: Evaluator, env: EnvTiming) -> EvaluationCost:
    """Estimates an evaluation from the cost of one step, since whole episodes may take minutes."""
    length, time_limit = trainer.episode_length, evaluator.env.time_limit
    # Episodes that end early mostly grow, or shrink, as the agent learns.
    if length and time_limit:
        length = min((length + time_limit) / 2, max(2 * length, _USUAL_EPISODE_LENGTH))
    length = length or time_limit or _USUAL_EPISODE_LENGTH

    actor, copies = Actor(trainer.recorder.policy_with(trainer.loop.policy())), evaluator.copies
    parts = trainer.config.task.observations.parts
    observation = tuple(np.zeros((copies, *part.shape), part.dtype) for part in parts)
    everyone, started = np.ones(copies, bool), time.perf_counter()
    with accounting.compiling() as compiled:
        actor._next(observation, 0.0, only=everyone)
    first_call = time.perf_counter() - started
    if (call := first_call - compiled.seconds) < _LONGEST_CALL_REPEATED:
        call = timings.of_call(lambda: actor._next(observation, 0.0, only=everyone), turns=1)

    step = call + _BOOKKEEPING_SECONDS + copies * env.step_seconds
    rounds = math.ceil(trainer.config.options.eval_episodes / copies)
    each = rounds * (length * step + copies * env.reset_seconds)
    return EvaluationCost(each, max(0, first_call - call))
