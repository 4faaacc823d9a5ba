"""Running a sweep in this process, with runs that are alike in one vectorised program."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fulltilt.core.errors import counted
from fulltilt.core.schedule import Schedule
from fulltilt.profiling.clock import Clock
from fulltilt.runs.progress import Note
from fulltilt.sweeps.executors.vmap_batch import VmapBatch, VmappedLoop
from fulltilt.sweeps.job import Failure, Job, Outcomes, recording_failure
from fulltilt.system import backend, memory
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.trainer import Trainer

_DEFAULT_PARALLEL = 32


class _OpenRun(NamedTuple):
    name: str
    trainer: Trainer
    failures: list[Failure]


def run(
    jobs: Sequence[Job], max_parallel: int | None, interrupts: Interrupts, note: Note
) -> Outcomes:
    size = max_parallel or _DEFAULT_PARALLEL
    for start in range(0, len(jobs), size):
        if not interrupts.received:
            yield from _run_together(jobs[start : start + size], interrupts, note)


def _run_together(jobs: Sequence[Job], interrupts: Interrupts, note: Note) -> Outcomes:
    failures = {job.name: list[Failure]() for job in jobs}
    with contextlib.ExitStack() as stack:
        contexts = [stack.enter_context(job.context()) for job in jobs]
        clocks, runs = [context.clock for context in contexts], list[_OpenRun]()
        for job, context in zip(jobs, contexts, strict=True):
            with (
                recording_failure(failures[job.name], before_training=True),
                _charged_to_all(context.clock, clocks),
            ):
                trainer = _on_one_device(job).trainer(context, VmappedLoop)
                runs.append(_OpenRun(job.name, trainer, failures[job.name]))
        clock = Clock()
        with _charged_to_all(clock, clocks), clock.phase("compile"):
            programs = _compile_batches(runs)
        note(f"{counted(len(jobs), 'run')}, vectorised in {counted(programs, 'program')}.")
        yield {name: found[0] for name, found in failures.items() if found}
        yield from _train([run for run in runs if not run.failures], interrupts, clocks)


def _on_one_device(job: Job) -> Job:
    """Uses any accelerator. A network too small for one alone is not, beside many others."""
    on_cpu = backend.find_devices(job.request.options.device)[0].platform == "cpu"
    request = job.request.changed(devices=1, device="cpu" if on_cpu else "gpu")
    return dataclasses.replace(job, request=request)


def _train(runs: Sequence[_OpenRun], interrupts: Interrupts, clocks: Sequence[Clock]) -> Outcomes:
    """Gives each run one block in turn, until all have ended."""
    training = {run.name: (run, run.trainer.blocks(interrupts)) for run in runs}
    while training:
        ended: dict[str, Failure | None] = {}
        for name, (run, blocks) in list(training.items()):
            finished = True
            with recording_failure(run.failures), _charged_to_all(run.trainer.clock, clocks):
                finished = next(blocks, "finished") == "finished"
            if finished:
                del training[name]
                ended[name] = run.failures[0] if run.failures else None
        yield ended


def _compile_batches(runs: Sequence[_OpenRun]) -> int:
    """Puts runs that can share a program in one `VmapBatch`. Returns the number of programs."""
    vmapped = [(run, run.trainer.loop) for run in runs if isinstance(run.trainer.loop, VmappedLoop)]
    traced = _traced_settings([loop for _, loop in vmapped])
    alike: dict[str, list[tuple[_OpenRun, VmappedLoop]]] = {}
    for run, loop in vmapped:
        config = run.trainer.config
        static = {name: x for name, x in vars(loop.program.algo).items() if name not in traced}
        lengths = (loop.iteration, config.steps, config.task.steps)
        key = repr((static, config.options, config.source, lengths, loop.dataset_checksum()))
        alike.setdefault(key, []).append((run, loop))
    for members in alike.values():
        failures = list[Failure]()
        with (
            recording_failure(failures, before_training=True),
            memory.advising("Lower max_parallel."),
        ):
            VmapBatch([loop for _, loop in members], traced)
        for run, _ in members:
            run.failures.extend(failures)
    return len(alike)


def _traced_settings(loops: Sequence[VmappedLoop]) -> list[str]:
    """The settings that differ between the runs, and that one program can take as inputs."""
    if not loops:
        return []
    traced = []
    for name in vars(loops[0].program.algo):
        values = [getattr(loop.program.algo, name) for loop in loops]
        differs = None not in values and any(value != values[0] for value in values)
        # A schedule is part of the program, and so is a 0, which may turn a term or a stage off.
        is_number = not any(isinstance(value, Schedule) or value == 0 for value in values)
        if differs and is_number and loops[0].can_trace(name):
            traced.append(name)
    return traced


@contextlib.contextmanager
def _charged_to_all(working: Clock, clocks: Sequence[Clock]) -> Iterator[None]:
    """Adds the time that one clock records meanwhile to the others, since every run waits."""
    before = dict(working.seconds)
    try:
        yield
    finally:
        for clock in clocks:
            if clock is not working:
                for name in before:
                    clock.seconds[name] += working.seconds[name] - before[name]
