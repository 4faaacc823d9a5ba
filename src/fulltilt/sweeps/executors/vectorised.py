"""Running a group in this process, with runs that are alike in one program."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fulltilt.core.errors import counted
from fulltilt.profiling.clock import Clock
from fulltilt.sweeps.executors.processes import Outcomes
from fulltilt.sweeps.executors.vmap_batch import Bundle, Lane
from fulltilt.sweeps.job import Failure, Job, noting
from fulltilt.system import backend, memory
from fulltilt.training.autotune.worker_count import Note
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.trainer import Session

_USUAL_LANES = 32


class _Open(NamedTuple):
    name: str
    session: Session
    failures: list[Failure]


def run(jobs: Sequence[Job], at_once: int | None, interrupts: Interrupts, note: Note) -> Outcomes:
    size = at_once or _USUAL_LANES
    for start in range(0, len(jobs), size):
        if not interrupts.received:
            yield from _together(jobs[start : start + size], interrupts, note)


def _together(jobs: Sequence[Job], interrupts: Interrupts, note: Note) -> Outcomes:
    failures = {job.name: list[Failure]() for job in jobs}
    with contextlib.ExitStack() as stack:
        calls = [stack.enter_context(job.call(Lane)) for job in jobs]
        clocks, runs = [call.clock for call in calls], list[_Open]()
        for job, call in zip(jobs, calls, strict=True):
            # A network too small for an accelerator alone is not, side by side with others.
            on_cpu = backend.find_devices(job.request.options.device)[0].platform == "cpu"
            request = job.request.changed(devices=1, device="cpu" if on_cpu else "gpu")
            with noting(failures[job.name], early=True), _counted_for_all(call.clock, clocks):
                session = dataclasses.replace(job, request=request).session(call)
                runs.append(_Open(job.name, session, failures[job.name]))
        clock = Clock()
        with _counted_for_all(clock, clocks), clock.phase("compile"):
            programs = _bundle([run for run in runs if isinstance(run.session.loop, Lane)])
        note(f"{counted(len(jobs), 'run')}, vectorised in {counted(programs, 'program')}.")
        going = {
            run.name: (run, run.session.blocks(interrupts)) for run in runs if not run.failures
        }
        yield {name: found[0] for name, found in failures.items() if found}
        while going:
            ended: dict[str, Failure | None] = {}
            for name, (run, blocks) in list(going.items()):
                with noting(run.failures), _counted_for_all(run.session.clock, clocks):
                    if next(blocks, True) is None:
                        continue
                del going[name]
                ended[name] = run.failures[0] if run.failures else None
            yield ended


def _bundle(runs: Sequence[_Open]) -> int:
    lanes = [loop for run in runs if isinstance(loop := run.session.loop, Lane)]
    algos = [vars(lane.program.algo) for lane in lanes]
    traced = [
        name
        for name in (algos[0] if algos else ())
        if all(algo[name] is not None for algo in algos)
        and any(algo[name] != algos[0][name] for algo in algos)
        and lanes[0].can_trace(name)
    ]
    alike: dict[str, list[int]] = {}
    for index, (run, lane, algo) in enumerate(zip(runs, lanes, algos, strict=True)):
        config, static = run.session.config, {k: v for k, v in algo.items() if k not in traced}
        lengths = (lane.iteration, config.steps, config.task.steps)
        key = repr((static, config.options, lengths, lane.data_checksum()))
        alike.setdefault(key, []).append(index)
    for indices in alike.values():
        failures = list[Failure]()
        with noting(failures, early=True), memory.advising("Lower at_once."):
            Bundle([lanes[index] for index in indices], traced)
        for index in indices:
            runs[index].failures.extend(failures)
    return len(alike)


@contextlib.contextmanager
def _counted_for_all(working: Clock, clocks: Sequence[Clock]) -> Iterator[None]:
    """Every run waits for what one of them does."""
    before = dict(working.seconds)
    try:
        yield
    finally:
        for clock in clocks:
            for name in before if clock is not working else ():
                clock.seconds[name] += working.seconds[name] - before[name]
