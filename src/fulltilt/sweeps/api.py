"""`sweep`, and driving a group to its end."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.errors import InputError, Interrupted
from fulltilt.core.keywords import checking_keywords
from fulltilt.core.settings import checked
from fulltilt.envs.workers import cluster
from fulltilt.runs.config import needs_own_code
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import STEPS, Limits
from fulltilt.runs.progress import Display
from fulltilt.sweeps.executors import processes, ray_tasks, vectorised
from fulltilt.sweeps.folder import latest_summary
from fulltilt.sweeps.grid import AT_ONCE
from fulltilt.sweeps.group import Group
from fulltilt.sweeps.job import Failure, Job, stop_sign
from fulltilt.sweeps.progress import Tally
from fulltilt.sweeps.specification import Design
from fulltilt.system import files, watchdog
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.request import Request, Resumption


@checking_keywords(at_once=AT_ONCE.aliases)
def sweep(
    algo: Algorithm,
    source: Any,
    *,
    out: str | os.PathLike[str],
    seeds: int = 1,
    over: Mapping[str, Sequence[Any]] | None = None,
    at_once: int | None = None,
    vectorise: bool | None = None,
    quiet: bool = False,
    stop_at_return: float | None = None,
    max_seconds: float | None = None,
    **keywords: Any,
) -> Group:
    """Train `seeds` runs for every combination of the settings in `over`, many at once.

    The other keywords are those of `train`, but for `callback`, and hold for each run. With
    `cluster`, the runs are Ray's tasks. A run that fails is listed in the group's `failures`.
    """
    folder, request = RunFolder(out), Request.of(algo, source, keywords)
    limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
    at_once = at_once if at_once is None else checked("at_once", at_once, int, AT_ONCE)
    folder.require_unused()
    design = Design.of(request, seeds, {} if over is None else over, vectorise)
    for member in design.grid.members:
        RunFolder(folder.path / member.name).require_unused()
    given = Resumption(algo=algo, cluster=request.options.cluster)
    with folder.locked():
        folder.require_unused()
        folder.config.unlink(missing_ok=True)
        try:
            _drive(folder, design, design.to_json(), given, limits, at_once, quiet=quiet)
        except InputError:
            if not any(RunFolder(folder.path / x.name).has_begun for x in design.grid.members):
                folder.group.unlink(missing_ok=True)
            raise
    return Group(folder.path, algo=algo if needs_own_code(algo) else None)


def resume(
    folder: RunFolder, given: Resumption, limits: Limits, at_once: int | None, *, quiet: bool
) -> Group:
    at_once = at_once if at_once is None else checked("at_once", at_once, int, AT_ONCE)
    with folder.locked():
        record = files.read_json(folder.group)
        with files.reading(folder.group):
            design, total = Design.from_json(record, given), record["steps"]
        record["steps"] = (
            total if given.steps is None else checked("steps", given.steps, int, STEPS)
        )
        try:
            _drive(folder, design, record, given, limits, at_once, quiet=quiet)
        except InputError:
            files.write_json(folder.group, record | {"steps": total})
            raise
    return Group(folder.path, algo=given.algo)


def _drive(
    folder: RunFolder,
    design: Design,
    record: dict[str, Any],
    given: Resumption,
    limits: Limits,
    at_once: int | None,
    *,
    quiet: bool,
) -> None:
    path, total, display = folder.path.resolve(), record["steps"], Display(quiet=quiet)
    members = [x for x in design.grid.members if not _is_done(RunFolder(path / x.name), total)]
    if not members:
        display.note("Every run is already complete. To extend them, give a larger total of steps.")
        return
    changes = (total, given.device, given.kernels, given.algo is not None, limits)
    jobs = [
        Job(path, x.name, design.request_of(x), *changes, speaks=x is members[0] and not quiet)
        for x in members
    ]
    tally, failures = Tally(jobs, display), dict[str, Failure]()
    with contextlib.ExitStack() as stack:
        stack.enter_context(watchdog.watching())
        stack.callback(display.close)
        cores = stack.enter_context(cluster.connected(given.cluster)) if given.cluster else 0
        interrupts = stack.enter_context(Interrupts())
        files.write_json(folder.group, record | {"failures": {}})
        stop_sign(path).unlink(missing_ok=True)
        stack.callback(stop_sign(path).unlink, missing_ok=True)
        if given.cluster:
            outcomes = ray_tasks.run(jobs, cores, at_once, display.note)
        elif design.vectorised:
            outcomes = vectorised.run(jobs, at_once, interrupts, display.note)
        else:
            outcomes = processes.run(jobs, at_once, display.note)
        for ended in stack.enter_context(contextlib.closing(outcomes)):
            interrupts.received |= display.lost_its_reader
            if interrupts.received:
                with files.writing(stop_sign(path)):
                    stop_sign(path).touch()
            if failed := {name: failure for name, failure in ended.items() if failure}:
                failures |= failed
                messages = {name: failure.message for name, failure in failures.items()}
                files.write_json(folder.group, record | {"failures": messages})
            tally.update(ended)
    if interrupts.received:
        raise Interrupted(f"The group was interrupted. It is saved in {folder.path}.")
    refused = [x for x in failures.values() if x.before_training]
    if len(refused) == len(jobs):
        raise InputError(refused[0].message)


def _is_done(folder: RunFolder, total: int | None) -> bool:
    if latest_summary(folder).get("status") != "finished":
        return False
    return total in (None, folder.read_config().get("steps"))
