"""From what a user asks for to a session that is ready for its first block."""

import dataclasses
import os
from typing import Any

from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.core.settings import checked
from fulltilt.envs.workers.cluster import LOCAL
from fulltilt.runs.config import Config, Origin, algorithm_to_json
from fulltilt.runs.options import STEPS
from fulltilt.runs.progress import Display
from fulltilt.runs.run import read_config, recorded_id
from fulltilt.training import fine_tuning
from fulltilt.training.autotune import kernel_choice
from fulltilt.training.request import Request, Resumption
from fulltilt.training.setup import configuration, memory_budget, sources
from fulltilt.training.setup.call import Call
from fulltilt.training.setup.sources import Source
from fulltilt.training.trainer import Session


def begin(call: Call, request: Request, total: int | None = None) -> Session:
    """With a `total`, the run is planned for the request's steps, and goes on to that."""
    options = request.options
    if request.algo.plan().raw_rewards:
        options = dataclasses.replace(options, life_loss=False, clip_rewards=False)
    if call.folder:
        call.folder.require_unused()
    source, env = call.open(request.source, request.env, options.atari)
    algo = sources.fit(request.algo, source, call.display.note)
    steps = request.steps or algo.plan().steps
    if steps > STEPS.high:
        remedy = memory_budget.lower(algo, ("iterations", "num_envs", "rollout_length"))
        raise InputError(f"That is {steps:,} steps, and a run has at most {STEPS.high:,}. {remedy}")
    task, earlier, mixed = Task(*sources.spaces_of(source), steps), None, None
    planning = sources.planning_for(algo, source)
    if request.start_from is not None:
        earlier = fine_tuning.earlier_run(request.start_from, algo)
        task = fine_tuning.task_of(earlier, source, steps)
        source = fine_tuning.fitted(source, task)
        if warning := fine_tuning.unused_actions(source, task):
            call.display.warn(warning)
    task = dataclasses.replace(task, planning=planning)
    configuration.require_room_to_act(algo, source, task, options)
    with memory_budget.advising(algo):
        config = call.configure(algo, source, env, task, request.seed, options)
        config = dataclasses.replace(config, steps=total or steps)
        if earlier:
            config, mixed = fine_tuning.configured(config, earlier, request.offline_data)
        return call.session(config, source, env, resuming=False, earlier=earlier, mixed=mixed)


def reopen(call: Call, given: Resumption) -> Session:
    assert call.folder is not None
    record = call.folder.read_config()
    call.enter_context(call.folder.locked())
    config, source, env = read_config(call.folder, given.algo), given.source, given.env
    for name, now in algorithm_to_json(config.algo)["settings"].items() if given.algo else ():
        if (then := record["settings"].get(name, now)) != now:
            call.display.warn(f"{name} was {then} and is now {now}, as the algorithm given has it.")
    if given.steps is not None:
        config = dataclasses.replace(config, steps=checked("steps", given.steps, int, STEPS))
    with call.clock.phase("compile"):
        config = _moved(config, given, call.display)
    config = _with_cluster(config, given.cluster)
    if source is None:
        source = recorded("source", config.source)
    if config.source.path and isinstance(source, str | os.PathLike):
        source = config.source.load(source, config.task.observations)
    elsewhere = config.evaluation != config.source
    if env is None and config.options.eval_every and elsewhere and config.evaluation:
        env = recorded("env", config.evaluation)
    source, env = call.open(source, env, config.options.atari)
    if config.start:
        source = fine_tuning.fitted(source, config.task)
    config = _with_same_source(config, source, call.display)
    mixed = fine_tuning.same_data(config, given.offline_data)
    configuration.require_room_to_act(config.algo, source, config.task, config.options)
    call.join(config.options.cluster)
    with memory_budget.advising(config.algo):
        return call.session(config, source, env, resuming=True, mixed=mixed)


def recorded(argument: str, origin: Origin) -> str:
    if (value := origin.path or recorded_id(origin)) is None:
        raise InputError(
            f"The run cannot make {origin.name} by itself. Give it again with "
            f"--{argument}, or with {argument}= in Python."
        )
    return value


def _moved(config: Config, given: Resumption, display: Display) -> Config:
    """To the device and the kernels that are asked for, or that this machine has."""
    asked = {k: v for k in ("device", "kernels") if (v := getattr(given, k)) is not None}
    options = dataclasses.replace(config.options, **asked)
    kernels: Any = kernel_choice.on_resuming(config.options.kernels, given.kernels, display.note)
    return dataclasses.replace(config, options=dataclasses.replace(options, kernels=kernels))


def _with_cluster(config: Config, given: str | None) -> Config:
    """A cluster can run code in this process, so only the user may name one."""
    recorded = config.options.cluster
    if given and not config.options.workers:
        raise InputError("A cluster is where workers run, and this run has none. Leave it out.")
    if given is None and recorded not in (None, LOCAL):
        raise InputError(
            f"The run's workers were on the cluster at {recorded}. Give that or another with "
            "--cluster, or with cluster= in Python."
        )
    options = dataclasses.replace(config.options, cluster=given or recorded)
    return dataclasses.replace(config, options=options)


def _with_same_source(config: Config, source: Source, display: Display) -> Config:
    origin = sources.origin_of(source)
    spaces = (config.task.observations, config.task.actions)
    same = (
        (config.start or sources.spaces_of(source) == spaces)
        and origin.checksum == config.source.checksum
        and configuration.loop_name(source, config.algo.plan(), config.options) == config.loop
    )
    if not same:
        misread = (
            " If the file has not changed, an earlier version misread it: train on it again, with "
            "--start-from to keep the weights."
        )
        raise InputError(
            f"The run learned from {config.source.name}, and this source differs in its spaces, "
            "its data or the loop that it needs. Give the source as it was first given."
            + (misread if origin.path else "")
        )
    if origin.path:
        config = dataclasses.replace(config, source=origin)
    algo = sources.fit(config.algo, source, display.note)
    task = dataclasses.replace(config.task, planning=sources.planning_for(algo, source))
    return dataclasses.replace(config, algo=algo, task=task)
