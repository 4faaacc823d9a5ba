"""Settling every option that was left open, so that a resumed run keeps the same ones."""

import dataclasses
from typing import Any

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.plan import Plan
from fulltilt.data import storage
from fulltilt.data.dataset import Dataset
from fulltilt.engine import unroll_batching
from fulltilt.engine.loops import host_frames
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import Schedule
from fulltilt.envs.environment import Environment
from fulltilt.runs.config import Config
from fulltilt.runs.options import Options
from fulltilt.system import backend
from fulltilt.training.autotune import kernel_choice, placement, tuning
from fulltilt.training.autotune.worker_count import Note
from fulltilt.training.setup import memory_budget, sources
from fulltilt.training.setup.sources import Source


def loop_name(source: Source, plan: Plan, options: Options) -> str:
    if isinstance(source, Dataset):
        return "dataset"
    if options.workers and plan.unrolls and options.lag is None:
        return "actors"
    twin = options.twin and not options.workers
    return "stepped" if source.compiled(twin) is None else "compiled"


def schedule_of(plan: Plan, loop: str) -> Schedule:
    if loop == "actors":
        return Schedule(plan, offline=False, actors=True)
    return Schedule(unroll_batching.for_synchronous_envs(plan), offline=loop == "dataset")


def require_room_to_act(algo: Algorithm, source: Source, task: Task, options: Options) -> None:
    """Refuse rollouts, environments and workers that cannot fit, before any of them is made."""
    twin = options.twin and not options.cluster
    loop = loop_name(source, algo.plan(), dataclasses.replace(options, twin=twin))
    schedule = schedule_of(algo.plan(), loop)
    on_host = loop in ("stepped", "actors")
    atari = isinstance(source, Environment) and source.game is not None
    memory_budget.require_room_to_act(algo, task, schedule, options, on_host=on_host, atari=atari)


def configure(
    algo: Algorithm,
    source: Source,
    env: Environment | None,
    task: Task,
    seed: int,
    options: Options,
    note: Note,
) -> Config:
    """The number of workers is settled already."""
    # Workers step the real environment.
    options = dataclasses.replace(options, twin=options.twin and not options.workers)
    loop, steps = loop_name(source, algo.plan(), options), task.steps
    schedule = schedule_of(algo.plan(), loop)
    if (
        env is None
        and isinstance(source, Environment)
        and (source.has_copies or options.eval_every)
    ):
        env = source
    _require_something_to_judge(algo, source, env, options)
    lag = schedule.default_lag() if options.lag is None else options.lag
    on_host = loop in ("stepped", "actors")
    compress = on_host and host_frames.is_chosen(options.compress, schedule.plan, task.observations)
    program = Program(algo, task, schedule, "float32")
    # Before the kernels are built and the placement is timed, which can take a minute.
    memory_budget.require_memory(
        program, None, memory_budget.most_available(options), compress=compress
    )
    kernels: Any = kernel_choice.choose(options.kernels, program, note)
    options = dataclasses.replace(options, kernels=kernels)
    place = tuning.for_learning(program, options, note)
    # A run from a GPU keeps "auto", so that it also resumes where there is none.
    options = dataclasses.replace(options, device="cpu") if place.platform == "cpu" else options
    # Each step of a planner is dear, and its training return already is that of its policy.
    evaluations = 1 if schedule.plan.expensive_acting else 20 if options.validation else 10
    automatic, idle = placement.choose(options, schedule, small=tuning.is_small(program))
    if place.platform != "cpu" or automatic["devices"] > 1:
        options = dataclasses.replace(options, kernels="plain")
    program = dataclasses.replace(program, kernels=kernel_choice.of(options.kernels, *place))
    automatic |= {
        "precision": tuning.precision_at(place, program, options),
        "threads": place.threads,
        "eval_every": -(-steps // evaluations) * bool(env or options.validation),
        "stream": isinstance(source, Dataset) and _is_large(source, place.device),
        "compress": compress,
        "log_every": -(-steps // 100),
    }
    if options.compress and not automatic["compress"]:
        raise InputError(
            "compress is for a replay of images from a Gymnasium environment. Leave it out here."
        )
    automatic["act_on"] = "cpu"
    if on_host and options.act_on == "auto":
        overlaps = bool(lag) or schedule.actors
        if tuning.acts_with_learner(program, place, overlaps=overlaps, note=note):
            automatic["act_on"] = "learner"
    if idle:
        note(idle)
    settled = {k: v for k, v in automatic.items() if getattr(options, k) in (None, "auto")}
    settled["lag"] = {"stepped": lag, "actors": None}.get(loop, 0)
    evaluation = sources.origin_of(env) if env else None
    options = dataclasses.replace(options, **settled)
    return Config(algo, task, sources.origin_of(source), evaluation, loop, seed, steps, options)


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
