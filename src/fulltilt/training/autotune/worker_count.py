"""How many workers a run has, and starting them."""

import dataclasses
import os
from collections.abc import Callable

import cloudpickle

from fulltilt.core.errors import InputError
from fulltilt.core.plan import Plan
from fulltilt.envs.environment import Environment
from fulltilt.envs.workers import sizing
from fulltilt.envs.workers.cluster import Cluster
from fulltilt.envs.workers.pool import Pool, Terms
from fulltilt.envs.workers.processes import Processes
from fulltilt.envs.workers.worker import Recipe
from fulltilt.runs.options import Options
from fulltilt.training.setup.sources import Source

Note = Callable[[str], None]


def count(source: Source, plan: Plan, steps: int, options: Options, cores: int, note: Note) -> int:
    """`cores` are those that workers can have: this machine's, or the cluster's."""
    if options.cluster and options.workers == 0:
        raise InputError("A cluster is where workers run, and workers is 0. Leave one of them out.")
    if options.workers or options.cluster:
        recipe = _recipe(source, options)
        if options.workers is None:
            step = sizing.time_steps(recipe)
            return sizing.best_count(step, plan.num_envs, max(cores, 1), steps, least=1)
        if options.workers > plan.num_envs:
            note(f"num_envs is {plan.num_envs}, so that is the most workers. Raise it to use more.")
        return min(options.workers, plan.num_envs)
    if options.workers == 0 or plan.num_envs == 1 or not isinstance(source, Environment):
        return 0
    # In lockstep, ale-py's own threads already do what workers would.
    if source.compiled(options.twin) or (source.game and not plan.unrolls):
        return 0
    try:
        recipe = _recipe(source, options)
    except InputError:
        return 0
    # The copy that is timed opens beside the first, which some environments do not allow.
    timed = recipe if source.game else dataclasses.replace(recipe, make=source.another_copy)
    step = sizing.time_steps(timed)
    if workers := sizing.best_count(step, plan.num_envs, cores, steps):
        note(
            f"A step takes {1000 * step.wall:.2g} ms, so workers is {workers} (--workers 0: none)."
        )
    return workers


def start(source: Environment, envs: int, options: Options, warn: Note) -> Pool:
    terms = Terms(envs, options.workers or 1, options.worker_timeout, options.worker_restarts, warn)
    return (Cluster if options.cluster else Processes)(_recipe(source, options), terms)


def _recipe(source: Source, options: Options) -> Recipe:
    if os.name != "posix" and not options.cluster:
        raise InputError("Workers need Linux or macOS. Use --cluster local, or --workers 0.")
    recipe = source.recipe() if isinstance(source, Environment) else None
    if recipe is None:
        raise InputError(
            "Workers make environments of their own, so the source must be an id, or a function "
            "that makes one Gymnasium environment. Give it so, or leave workers and cluster out."
        )
    try:
        cloudpickle.dumps(recipe)
    except Exception as error:
        raise InputError(
            f"The function that makes the environment cannot be sent to a worker ({error}). Let it "
            "open its files, locks and connections itself, or set workers to 0."
        ) from error
    return recipe
