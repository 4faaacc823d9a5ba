"""`sweep`, and running all of its runs to their end."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.errors import InputError, Interrupted
from fulltilt.core.keywords import checking_keywords
from fulltilt.core.settings import checked
from fulltilt.envs.adapters.selection import EnvLike
from fulltilt.envs.workers import cluster
from fulltilt.runs.config import needs_own_code
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Limits
from fulltilt.runs.progress import Display
from fulltilt.sweeps.executors import processes, ray_tasks, vectorised
from fulltilt.sweeps.folder import latest_summary
from fulltilt.sweeps.grid import MAX_PARALLEL
from fulltilt.sweeps.group import Group
from fulltilt.sweeps.job import Failure, Job, stop_file
from fulltilt.sweeps.progress import SweepProgress
from fulltilt.sweeps.specification import SweepSpec
from fulltilt.system import files, watchdog
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.request import DataLike, ResumeRequest, RunRequest


@checking_keywords(at_once=MAX_PARALLEL.aliases)
def sweep(
    algo: Algorithm,
    source: EnvLike | DataLike,
    *,
    out: str | os.PathLike[str],
    seeds: int = 1,
    over: Mapping[str, Sequence[object]] | None = None,
    at_once: int | None = None,
    vectorise: bool | None = None,
    quiet: bool = False,
    stop_at_return: float | None = None,
    max_seconds: float | None = None,
    **keywords: Any,
) -> Group:
    """Trains several seeds for every combination of some settings, many at once.

    Args:
        algo: The algorithm, with the settings that are not swept.
        source: The environment or dataset, as for `train`.
        out: The sweep's folder, which gets a run folder for each run.
        seeds: Runs for each combination, with seeds that count up from `seed`.
        over: The values to try, by the name of a setting or an option.
        at_once: Also `max_parallel`. Runs that train at one time. The default is one for each core.
        vectorise: Train the runs in one vmapped program, not in processes. The default is to do so
            on a GPU, with a dataset or a JAX environment.
        quiet: Show warnings only, with no progress or notes.
        stop_at_return: Stop each run once an evaluation's mean return reaches this.
        max_seconds: Stop each run after this many seconds.
        keywords: Any other keywords of `train` but `callback`. With `cluster`, each run is a task
            on Ray.

    Returns:
        The runs. One that fails is listed in `failures`, and does not stop the others.

    Example:
        >>> over = {"learning_rate": [1e-4, 1e-3]}
        >>> runs = ft.sweep(ft.PPO(), "CartPole-v1", out="runs/rates", seeds=5, over=over)
        >>> runs.ranking()[0].settings
    """
    folder, request = RunFolder(out), RunRequest.of(algo, source, keywords)
    limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
    at_once = at_once if at_once is None else checked("max_parallel", at_once, int, MAX_PARALLEL)
    folder.require_unused()
    spec = SweepSpec.of(request, seeds, {} if over is None else over, vectorise)
    for member in spec.grid.members:
        RunFolder(folder.path / member.name).require_unused()
    given = ResumeRequest(algo=algo, cluster=request.options.cluster)
    with folder.locked():
        folder.require_unused()
        folder.config.unlink(missing_ok=True)
        try:
            _run_all(folder, spec, spec.to_json(), given, limits, at_once, quiet=quiet)
        except InputError:
            if not any(RunFolder(folder.path / x.name).has_begun for x in spec.grid.members):
                folder.group.unlink(missing_ok=True)
            raise
    return Group(folder.path, algo=algo if needs_own_code(algo) else None)


def resume(
    folder: RunFolder, given: ResumeRequest, limits: Limits, at_once: int | None, *, quiet: bool
) -> Group:
    """Continues a saved sweep, as `Group.resume` describes."""
    at_once = at_once if at_once is None else checked("max_parallel", at_once, int, MAX_PARALLEL)
    with folder.locked():
        record = files.read_json(folder.group)
        with files.reading(folder.group):
            spec, total = SweepSpec.from_json(record, given), record["steps"]
        record["steps"] = given.steps or total
        try:
            _run_all(folder, spec, record, given, limits, at_once, quiet=quiet)
        except InputError:
            files.write_json(folder.group, record | {"steps": total})
            raise
    return Group(folder.path, algo=given.algo)


def _run_all(
    folder: RunFolder,
    spec: SweepSpec,
    record: dict[str, Any],
    given: ResumeRequest,
    limits: Limits,
    at_once: int | None,
    *,
    quiet: bool,
) -> None:
    path, total, display = folder.path.resolve(), record["steps"], Display(quiet=quiet)
    members = [x for x in spec.grid.members if not _is_done(RunFolder(path / x.name), total)]
    if not members:
        display.note("Every run is already complete. To extend them, give a larger total of steps.")
        return
    jobs = [
        Job(
            group=path,
            name=member.name,
            request=spec.request_of(member),
            files=spec.files,
            total=total,
            device=given.device,
            kernels=given.kernels,
            brings_algo=given.algo is not None,
            limits=limits,
            shows_notes=member is members[0] and not quiet,
        )
        for member in members
    ]
    progress, failures = SweepProgress(jobs, display), dict[str, Failure]()
    with contextlib.ExitStack() as stack:
        stack.enter_context(watchdog.watching())
        stack.callback(display.close)
        cores = stack.enter_context(cluster.connected(given.cluster)) if given.cluster else 0
        interrupts = stack.enter_context(Interrupts())
        files.write_json(folder.group, record | {"failures": {}})
        stop_file(path).unlink(missing_ok=True)
        stack.callback(stop_file(path).unlink, missing_ok=True)
        if given.cluster:
            outcomes = ray_tasks.run(jobs, cores, at_once, display.note)
        elif spec.vectorised:
            outcomes = vectorised.run(jobs, at_once, interrupts, display.note)
        else:
            outcomes = processes.run(jobs, at_once, display.note)
        for ended in stack.enter_context(contextlib.closing(outcomes)):
            interrupts.received |= display.lost_its_reader
            if interrupts.received:
                with files.writing(stop_file(path)):
                    stop_file(path).touch()
            if failed := {name: failure for name, failure in ended.items() if failure}:
                failures |= failed
                messages = {name: failure.message for name, failure in failures.items()}
                files.write_json(folder.group, record | {"failures": messages})
            progress.update(ended)
    if interrupts.received:
        raise Interrupted(f"The sweep was interrupted. It is saved in {folder.path}.")
    refused = [x for x in failures.values() if x.before_training]
    if len(refused) == len(jobs):
        raise InputError(refused[0].message)


def _is_done(folder: RunFolder, total: int | None) -> bool:
    if latest_summary(folder).get("status") != "finished":
        return False
    return total in (None, folder.read_config().get("steps"))
