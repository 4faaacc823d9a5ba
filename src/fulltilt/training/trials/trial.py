"""A short run at a reduced size, and what it measured."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fulltilt.core.errors import InputError
from fulltilt.engine.loops import host_frames
from fulltilt.engine.loops.fused import FusedLoop
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.profiling.load import Load, LoadMeter, resident_bytes
from fulltilt.profiling.profile import EnvTiming
from fulltilt.runs.config import Config
from fulltilt.runs.options import STEPS
from fulltilt.runs.progress import NotesOnly
from fulltilt.training.autotune.placement import Placement
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.request import RunRequest
from fulltilt.training.setup import memory_budget
from fulltilt.training.setup.build import build
from fulltilt.training.setup.context import RunContext
from fulltilt.training.setup.describe import describe
from fulltilt.training.setup.loop_choice import schedule_of
from fulltilt.training.setup.resolve import resolve
from fulltilt.training.trials import probes
from fulltilt.training.trials.downscale import Downscaling

# The fraction of a trial's time that passes untimed first, while blocks grow and caches fill.
_WARM_UP = 0.2
_TURN_SECONDS = 0.5
# Sampling costs more inside a block than alone. If it is over this fraction of an iteration, the
# updates are timed alone too, and the block is divided in proportion.
_NOTABLE_SAMPLING = 0.2


class Span(NamedTuple):
    """A stretch of a run: its first and last iterations, and its clock's phases and details."""

    first: int
    last: int
    seconds: dict[str, float]

    @property
    def iterations(self) -> int:
        return self.last - self.first

    def since(self, earlier: "Span") -> "Span":
        seconds = {name: x - earlier.seconds[name] for name, x in self.seconds.items()}
        return Span(earlier.last, self.last, seconds)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The measurements of a downscaled run, with the full-sized run that they stand for."""

    description: str
    # These two are at the size that was asked for.
    config: Config
    program: Program
    placement: Placement
    tried_schedule: UpdateSchedule
    # Setting up, and the timed part.
    start: Span
    steady: Span
    load: Load
    resident_bytes: int
    replay_bytes: int
    episode_length: float | None
    # Only `run` measures the rest. The first three are in seconds an iteration.
    fused_parts: dict[str, float] = field(default_factory=dict)
    sampling: float = 0
    updating: float = 0
    evaluation: probes.EvaluationCost | None = None

    def why_refused(self) -> str | None:
        """Why the full-sized run would not fit in memory, if it would not."""
        try:
            options = self.config.options
            memory_budget.require_memory(
                self.program,
                None,
                self.placement.available_bytes(),
                spilled=options.spill_to is not None,
                has_servers=bool(options.servers),
            )
        except InputError as error:
            return str(error)
        return None

    def buffer_that_fits(self) -> int:
        return memory_budget.buffer_that_fits(self.program, self.placement.available_bytes())

    @property
    def could_compress(self) -> bool:
        """Whether replay holds images that are not compressed and could be."""
        suits = host_frames.suits(self.program.schedule.plan, self.program.task.observations)
        return suits and not self.program.compress


class _TrialRun:
    """A downscaled run that has warmed up, and then trains whenever it is given a turn."""

    def __init__(
        self, context: RunContext, request: RunRequest, downscaling: Downscaling, seconds: float
    ) -> None:
        changes = downscaling.changes(request.algo)
        self._full_size = {name: getattr(request.algo, name) for name in changes}
        self._resolved = resolve(context, request.changed(**changes), total=int(STEPS.high))
        self.trainer = build(context, dataclasses.replace(self._resolved, all_stages_at_once=True))
        # Ctrl-C has nothing to save here, so no handler is installed for it.
        self._blocks = self.trainer.blocks(Interrupts(), evaluating=False)
        self._start, self._turns = self._so_far(), list[Span]()
        while self.trainer.loop.iteration < self.trainer.schedule.first_replay_iteration:
            next(self._blocks)
        for _ in self._blocks_for(_WARM_UP * seconds):
            pass

    def take_turn(self, seconds: float) -> None:
        with LoadMeter() as meter:
            before = self._so_far()
            for _ in self._blocks_for(seconds):
                meter.sample()
            self._turns.append(self._so_far().since(before))
            self._load = _with_array_bytes(meter.load(), self._resolved.placement)

    def result(self) -> Trial:
        config, loop, turns = self.trainer.config, self.trainer.loop, self._turns
        algo = dataclasses.replace(config.algo, **self._full_size)
        schedule = schedule_of(algo.plan(), config.loop)
        seconds = {name: sum(x.seconds[name] for x in turns) for name in turns[0].seconds}
        return Trial(
            description=describe(self._resolved),
            config=dataclasses.replace(config, algo=algo, steps=config.task.steps),
            program=dataclasses.replace(loop.program.plain, algo=algo, schedule=schedule),
            placement=self._resolved.placement,
            tried_schedule=loop.program.schedule,
            start=self._start,
            steady=Span(turns[0].first, turns[-1].last, seconds),
            load=self._load,
            resident_bytes=resident_bytes(),
            replay_bytes=loop.replay_bytes(),
            episode_length=self.trainer.episode_length,
        )

    def _so_far(self) -> Span:
        clock = self.trainer.clock
        return Span(0, self.trainer.loop.iteration, clock.phases() | clock.details)

    def _blocks_for(self, seconds: float) -> Iterator[None]:
        """Yields after each block until the time is up, and at least once."""
        end = time.perf_counter() + seconds
        for _ in self._blocks:
            yield
            if time.perf_counter() >= end:
                return


def run(
    request: RunRequest, downscaling: Downscaling, seconds: float, eval_env: EnvTiming | None
) -> Trial:
    """Tries one run for `seconds`, and then times its parts alone.

    The request must have its steps, and an algorithm that is already fitted to its source.
    """
    with _silent_context() as context:
        running = _TrialRun(context, request, downscaling, seconds)
        running.take_turn(seconds)
        found, trainer, evaluation = running.result(), running.trainer, None
        parts = probes.fused_parts(trainer.loop) if isinstance(trainer.loop, FusedLoop) else {}
        if trainer.evaluator and eval_env:
            evaluation = probes.evaluation(trainer, trainer.evaluator, eval_env)
        sampling = probes.sampling(trainer.loop)
        iteration = found.steady.seconds["block_seconds"] / found.steady.iterations
        updating = probes.updating(trainer.loop) if sampling > _NOTABLE_SAMPLING * iteration else 0
    return dataclasses.replace(
        found, fused_parts=parts, sampling=sampling, updating=updating, evaluation=evaluation
    )


def interleaved(
    requests: list[RunRequest], downscaling: Downscaling, seconds: float, deadline: float
) -> list[Trial]:
    """Tries several runs until `deadline`, and each for at least `seconds`.

    They take short turns, so that changes in the machine's load fall on all of them alike.
    """
    with contextlib.ExitStack() as stack:
        runs = [
            _TrialRun(stack.enter_context(_silent_context()), request, downscaling, seconds)
            for request in requests
        ]
        end = max(deadline, time.perf_counter() + len(runs) * seconds)
        while True:
            for running in runs:
                running.take_turn(_TURN_SECONDS if len(runs) > 1 else end - time.perf_counter())
            if time.perf_counter() >= end:
                return [running.result() for running in runs]


def _silent_context() -> RunContext:
    return RunContext(None, NotesOnly(quiet=True))


def _with_array_bytes(load: Load, placement: Placement) -> Load:
    """NVML counts JAX's whole pool as taken, and only JAX knows how much of that is in use."""
    gpus = list(load.gpus)
    for device in placement.learners:
        # The GPUs are listed in the order in which CUDA numbers them.
        if device.platform == "gpu" and (index := device.local_hardware_id) < len(gpus):
            peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
            gpus[index] = dataclasses.replace(gpus[index], array_bytes=peak)
    return dataclasses.replace(load, gpus=gpus)
