"""`train` and `resume`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.errors import InputError
from fulltilt.core.keywords import checking_keywords, require_options
from fulltilt.core.settings import fields, from_keywords, spellings
from fulltilt.envs.adapters.selection import EnvLike
from fulltilt.envs.recipe import WrapperLike
from fulltilt.runs.config import GivenAlgorithm
from fulltilt.runs.experiments.keywords import taking_config
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Device, Kernels, Limits, Options
from fulltilt.runs.progress import Display
from fulltilt.runs.run import Run
from fulltilt.system import watchdog
from fulltilt.training.request import DataLike, PathLike, ResumeRequest, RunRequest
from fulltilt.training.setup import callbacks
from fulltilt.training.setup.build import build
from fulltilt.training.setup.callbacks import UserCallback
from fulltilt.training.setup.context import RunContext
from fulltilt.training.setup.resolve import resolve
from fulltilt.training.setup.resume import resolve_saved
from fulltilt.training.signature import listing_options


@listing_options
@taking_config
def train(
    algo: Algorithm | Literal["auto"] | None = None,
    source: EnvLike | DataLike | None = None,
    *,
    config: PathLike | None = None,
    steps: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    start_from: Run | PathLike | None = None,
    offline_data: DataLike | None = None,
    callback: UserCallback | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Trains an algorithm in an environment or on a dataset.

    Ctrl-C, SIGTERM, SIGHUP and a closed pipe save the run and then raise KeyboardInterrupt. An
    error in `callback` or in an environment saves it too.

    Args:
        algo: The algorithm with its settings, such as `ft.SAC(batch_size=64)`. With "auto", both
            are chosen for the least time to a good policy, and printed.
        source: An environment id, a Gymnasium environment or vector environment, a `JaxEnv`, an
            `EnvAdapter`, a class or function that makes one of those, `file.py:name` or
            `module:name`, the path of a dataset, or a `Dataset`.
        config: A TOML file that gives any of these arguments, such as a run's experiment.toml.
            Those that are given here override it, and so do the algorithm's settings as keywords.
        steps: Environment steps, rounded up to a whole rollout, or updates on a dataset. The
            default is the algorithm's own length, which for most is 100,000.
        seed: The seed of every random number in the run.
        out: The run folder. Without it, nothing is written.
        overwrite: Replace the run that `out` holds, once this one is ready to start.
        env: The environment to evaluate in, if that is not the source.
        env_kwargs: Keywords for the id, the class or the function, in training and in evaluation.
        wrappers: Classes or functions that wrap each environment, innermost first. One with
            arguments is a pair, such as `(TimeLimit, {"max_episode_steps": 50})`.
        start_from: A run, or its folder, to fine-tune.
        offline_data: When fine-tuning online, the dataset that `offline_ratio` of each batch comes
            from. The default is the one that `start_from` learned from.
        callback: Called with each row of metrics, as a dict. Returning True stops the run. One
            with a second parameter, `callback(metrics, envs)`, can change the environments.
        quiet: Show warnings only, with no progress or notes.

    Returns:
        The trained run.

    Example:
        >>> run = ft.train(ft.SAC(), "Pendulum-v1", steps=20_000, out="runs/sac")
        >>> action = run.policy(observation)
    """
    assert algo is not None and algo != "auto" and source is not None
    planned_steps = options.pop("planned_steps", None)
    keywords = [*inspect.signature(train).parameters, *spellings(Options)]
    require_options(options, dict.fromkeys(keywords), algo)
    limits = Limits(**{x.name: options.pop(x.name, x.default) for x in fields(Limits)})
    request = RunRequest(
        algo,
        source,
        from_keywords(Options, options),
        steps=steps,
        seed=seed,
        env=env,
        start_from=start_from,
        offline_data=offline_data,
        env_kwargs={} if env_kwargs is None else env_kwargs,
        wrappers=wrappers or (),
        planned_steps=planned_steps,
    )
    if callbacks.takes_envs(callback):
        # The callback must reach the real environments, and not a JAX port.
        request = request.changed(twin=False)
    if overwrite and out is None:
        raise InputError("overwrite replaces the run in out. Give out too.")
    folder = None if out is None else RunFolder(out, overwrite=overwrite)
    with watchdog.watching(), RunContext(folder, Display(quiet=quiet)) as context:
        return build(context, resolve(context, request), limits, callback).run()


@checking_keywords()
def resume(
    path: PathLike,
    *,
    steps: int | None = None,
    source: EnvLike | DataLike | None = None,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    algo: GivenAlgorithm = None,
    offline_data: DataLike | None = None,
    callback: UserCallback | None = None,
    quiet: bool = False,
    stop_at_return: float | None = None,
    max_seconds: float | None = None,
    device: Device | None = None,
    cluster: str | None = None,
    kernels: Kernels | None = None,
) -> Run:
    """Continues a run from its latest checkpoint, with the options that it recorded.

    For safety, opening a run never imports code or connects to an address that its folder names.
    So whatever was code must be given again.

    Args:
        path: The run folder.
        steps: The new total, counted from the start of the run. The default is the last total.
        source: The source again, if it has moved or was code or an object.
        env: The evaluation environment again, if it was one of those.
        env_kwargs: Keywords that replace the recorded ones of the same names.
        wrappers: The wrappers again, unless they are Gymnasium's or are in the source's file.
        algo: The algorithm again, if it is your own or holds code such as an encoder. A class is
            given the recorded settings, and an instance keeps its own.
        offline_data: The dataset that was mixed in, if it has moved or was not a file.
        callback: As for `train`.
        quiet: Show warnings only, with no progress or notes.
        stop_at_return: Stop once an evaluation's mean return reaches this.
        max_seconds: Stop after this many seconds.
        device: Another device for the learner.
        cluster: The address of the Ray cluster, if the run was on one.
        kernels: Other native kernels, which changes the rounding.

    Returns:
        The trained run.

    Example:
        >>> run = ft.resume("runs/sac", steps=50_000)
    """
    request = ResumeRequest(
        steps=steps,
        source=source,
        env=env,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        algo=algo,
        offline_data=offline_data,
        device=device,
        cluster=cluster,
        kernels=kernels,
    )
    limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
    with watchdog.watching(), RunContext(RunFolder(path), Display(quiet=quiet)) as context:
        return build(context, resolve_saved(context, request), limits, callback).run()
