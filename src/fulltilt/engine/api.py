"""`train` and `resume`."""

import dataclasses
import os
from typing import Any

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.settings import checked
from fulltilt.engine import configuration, fine_tuning, sources
from fulltilt.engine.call import Call
from fulltilt.engine.session import Callback
from fulltilt.engine.sources import Source
from fulltilt.envs.workers.cluster import LOCAL
from fulltilt.runs.config import Config
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import SEED, STEPS, Device, Limits, Options, Precision
from fulltilt.runs.progress import Display
from fulltilt.runs.run import Run, read_config, recorded_id


def train(
    algo: Algorithm,
    source: Any,
    *,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    env: Any = None,
    start_from: Run | str | os.PathLike[str] | None = None,
    offline_data: Any = None,
    callback: Callback | None = None,
    quiet: bool = False,
    stop_at_return: float | None = None,
    max_seconds: float | None = None,
    device: Device = Options.device,
    precision: Precision = Options.precision,
    threads: int | None = Options.threads,
    devices: int | None = Options.devices,
    inference_device: bool | None = Options.inference_device,
    workers: int | None = Options.workers,
    cluster: str | None = Options.cluster,
    worker_timeout: float = Options.worker_timeout,
    worker_restarts: int = Options.worker_restarts,
    twin: bool = Options.twin,
    lag: int | None = Options.lag,
    eval_every: int | None = Options.eval_every,
    eval_episodes: int = Options.eval_episodes,
    log_every: int | None = Options.log_every,
    validation: float = Options.validation,
    patience: int | None = Options.patience,
    stream: bool | None = Options.stream,
    offline_share: float = Options.offline_share,
    checkpoint_seconds: float = Options.checkpoint_seconds,
    compress: bool | None = Options.compress,
    sticky_actions: float = Options.sticky_actions,
    noops: int = Options.noops,
    life_loss: bool = Options.life_loss,
    clip_rewards: bool = Options.clip_rewards,
) -> Run:
    """Train `algo` on an environment or a dataset.

    `source` is an environment id, a Gymnasium environment or vector environment, a `JaxEnv`, a
    function that makes one of those, a path, or a `Dataset`. `steps` counts environment steps,
    rounded up to a whole rollout, or updates on a dataset. It defaults to 100,000, or to a
    planner's `iterations`. `env` is where to evaluate, if not in the source. Without `out`, no run
    folder is written. `callback` is given each row of metrics as a dict, and stops the run by
    returning True. `fulltilt train ALGO --help` explains the rest.

    `start_from` fine-tunes an earlier run. In an environment, `offline_share` of each batch then
    comes from the dataset that the run learned from, or from `offline_data`.

    Ctrl-C and SIGTERM save the run and then raise KeyboardInterrupt.
    """
    steps = None if steps is None else checked("steps", steps, int, STEPS)
    seed = checked("seed", seed, int, SEED)
    options = Options(
        device=device,
        precision=precision,
        threads=threads,
        devices=devices,
        inference_device=inference_device,
        workers=workers,
        cluster=cluster,
        worker_timeout=worker_timeout,
        worker_restarts=worker_restarts,
        twin=twin,
        lag=lag,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        log_every=log_every,
        validation=validation,
        patience=patience,
        stream=stream,
        offline_share=offline_share,
        checkpoint_seconds=checkpoint_seconds,
        compress=compress,
        sticky_actions=sticky_actions,
        noops=noops,
        life_loss=life_loss,
        clip_rewards=clip_rewards,
    )
    if isinstance(algo, Algorithm) and algo.plan().raw_games:
        options = dataclasses.replace(options, life_loss=False, clip_rewards=False)
    folder = None if out is None else RunFolder(out)
    if folder:
        folder.require_unused()
    with Call(
        folder, quiet, Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
    ) as call:
        opened, evaluation = call.open(source, env, options.atari)
        algo = sources.fit(algo, opened, call.display.note)
        steps = steps or checked("steps", algo.plan().steps, int, STEPS)
        planning = sources.planning_for(algo, opened)
        if start_from is None:
            if offline_data is not None:
                raise InputError("offline_data is for fine-tuning. Give start_from too.")
            task = Task(*sources.spaces_of(opened), steps, planning=planning)
            config = call.configure(algo, opened, evaluation, task, seed, options)
            return call.train(config, opened, evaluation, callback, resuming=False)
        earlier = fine_tuning.earlier_run(start_from, algo)
        task = dataclasses.replace(fine_tuning.task_of(earlier, opened, steps), planning=planning)
        opened = fine_tuning.fitted(opened, task)
        config = call.configure(algo, opened, evaluation, task, seed, options)
        config, mixed = fine_tuning.configured(config, earlier, offline_data)
        return call.train(
            config, opened, evaluation, callback, resuming=False, earlier=earlier, mixed=mixed
        )


def resume(
    path: str | os.PathLike[str],
    *,
    steps: int | None = None,
    source: Any = None,
    env: Any = None,
    algo: Algorithm | None = None,
    offline_data: Any = None,
    callback: Callback | None = None,
    quiet: bool = False,
    stop_at_return: float | None = None,
    max_seconds: float | None = None,
    device: Device | None = None,
    cluster: str | None = None,
) -> Run:
    """Continue a run from its latest checkpoint, to `steps` in all (default: as last asked).

    A folder cannot name code, so give `source`, `env` and `algo` again if they were functions,
    objects, `module:Id` or a class of your own, and `offline_data` if it was not from a file.
    For the same reason, give the address of a `cluster` again.
    """
    folder = RunFolder(path)
    with Call(
        folder, quiet, Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
    ) as call:
        folder.read_config()
        call.enter_context(folder.locked())
        config = read_config(folder, algo)
        if steps is not None:
            config = dataclasses.replace(config, steps=checked("steps", steps, int, STEPS))
        if device is not None:
            options = dataclasses.replace(config.options, device=device)
            config = dataclasses.replace(config, options=options)
        config = _with_cluster(config, cluster)
        if source is None:
            source = _recorded("source", config.source.path or recorded_id(config.source), config)
        if config.source.path and isinstance(source, str | os.PathLike):
            source = config.source.load(source)
        elsewhere = config.evaluation not in (None, config.source)
        if env is None and config.options.eval_every and elsewhere:
            env = _recorded("env", recorded_id(config.evaluation), config)
        opened, evaluation = call.open(source, env, config.options.atari)
        if config.start:
            opened = fine_tuning.fitted(opened, config.task)
        config = _with_same_source(config, opened, call.display)
        mixed = fine_tuning.same_data(config, offline_data)
        call.join(config.options.cluster)
        return call.train(config, opened, evaluation, callback, resuming=True, mixed=mixed)


def _recorded(argument: str, value: str | None, config: Config) -> str:
    if value is None:
        origin = config.source if argument == "source" else config.evaluation
        raise InputError(
            f"The run cannot make {origin and origin.name} by itself. Give it again with "
            f"--{argument}, or with {argument}= in Python."
        )
    return value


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
        raise InputError(
            f"The run learned from {config.source.name}, and this source differs in its spaces, "
            "its data or the loop that it needs. Give the source as it was first given."
        )
    if origin.path:
        config = dataclasses.replace(config, source=origin)
    algo = sources.fit(config.algo, source, display.note)
    task = dataclasses.replace(config.task, planning=sources.planning_for(algo, source))
    return dataclasses.replace(config, algo=algo, task=task)
