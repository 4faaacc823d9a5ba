"""`train` and `resume`."""

import os
from typing import Any

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.keywords import checking_keywords
from fulltilt.core.settings import fields
from fulltilt.runs.config import GivenAlgorithm
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Device, Kernels, Limits, Options, Precision, Side
from fulltilt.runs.progress import Display
from fulltilt.runs.run import Run
from fulltilt.system import watchdog
from fulltilt.training.request import Request, Resumption
from fulltilt.training.setup import starting
from fulltilt.training.setup.call import Call
from fulltilt.training.trainer import Callback


@checking_keywords(**{field.name: field.setting.aliases for field in fields(Options)})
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
    kernels: Kernels = Options.kernels,
    threads: int | None = Options.threads,
    act_on: Side = Options.act_on,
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

    Ctrl-C, SIGTERM, SIGHUP and a closed pipe save the run and then raise KeyboardInterrupt. An
    error in `callback` or in an environment saves it too.
    """
    options = Options(
        device=device,
        precision=precision,
        kernels=kernels,
        threads=threads,
        act_on=act_on,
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
    request = Request(algo, source, options, steps, seed, env, start_from, offline_data)
    limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
    folder = None if out is None else RunFolder(out)
    with watchdog.watching(), Call(folder, Display(quiet=quiet), limits, callback) as call:
        return starting.begin(call, request).run()


@checking_keywords()
def resume(
    path: str | os.PathLike[str],
    *,
    steps: int | None = None,
    source: Any = None,
    env: Any = None,
    algo: GivenAlgorithm = None,
    offline_data: Any = None,
    callback: Callback | None = None,
    quiet: bool = False,
    stop_at_return: float | None = None,
    max_seconds: float | None = None,
    device: Device | None = None,
    cluster: str | None = None,
    kernels: Kernels | None = None,
) -> Run:
    """Continue a run from its latest checkpoint, to `steps` in all (default: as last asked).

    A folder cannot name code, so give `source`, `env` and `algo` again if they were functions,
    objects, `module:Id` or a class of your own, and `offline_data` if it was not from a file.
    For the same reason, give the address of a `cluster` again. A class is given the recorded
    settings, and an instance keeps its own.
    """
    given = Resumption(steps, source, env, algo, offline_data, device, cluster, kernels)
    limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
    with watchdog.watching(), Call(RunFolder(path), Display(quiet=quiet), limits, callback) as call:
        return starting.reopen(call, given).run()
