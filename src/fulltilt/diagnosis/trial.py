"""A short run, and what it measured."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fulltilt.diagnosis import machine, probes
from fulltilt.diagnosis.downscale import Reduction
from fulltilt.engine.loops.fused import FusedLoop
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import Schedule
from fulltilt.runs.config import Config
from fulltilt.runs.options import STEPS, Limits
from fulltilt.runs.progress import Notes
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.request import Request
from fulltilt.training.setup import starting
from fulltilt.training.setup.call import Call
from fulltilt.training.setup.configuration import schedule_of
from fulltilt.training.trainer import Session

# The share of a trial that is let pass first, while blocks grow and caches fill.
_SETTLING = 0.2
_TURN_SECONDS = 0.5
# Sampling is dearer inside a block than alone. From this share on, the updates are timed alone too.
_NOTABLE = 0.2


class Span(NamedTuple):
    """A stretch of a run: its iterations, and its clock's phases and details."""

    first: int
    last: int
    seconds: dict[str, float]

    def since(self, earlier: "Span") -> "Span":
        seconds = {name: x - earlier.seconds[name] for name, x in self.seconds.items()}
        return Span(earlier.last, self.last, seconds)


@dataclass(frozen=True)
class Trial:
    config: Config
    # At the size that was asked for, and the schedule that was tried.
    program: Program
    tried: Schedule
    start: Span
    steady: Span
    load: machine.Load
    resident_bytes: int
    replay_bytes: int
    episode_length: float | None
    # These are measured only for the run as it was asked for.
    fused_parts: dict[str, float] = field(default_factory=dict)
    sampling: float = 0
    updating: float = 0
    evaluating: probes.Evaluating | None = None


class _Running:
    """A run at its reduced size, which has settled and then goes on in turns.

    The request has its steps, and an algorithm that is fitted to its source.
    """

    def __init__(self, call: Call, request: Request, reduction: Reduction, seconds: float) -> None:
        changes = reduction.changes(request.algo)
        self._whole = {name: getattr(request.algo, name) for name in changes}
        self.session = session = starting.begin(call, request.changed(**changes), int(STEPS.high))
        self.evaluator, loop = session.evaluator, session.loop
        session.evaluator = session.validator = None
        # Ctrl-C has nothing to save here, so it is not put off.
        self._blocks, self._start = session.blocks(Interrupts()), _so_far(session)
        while loop.iteration < loop.program.schedule.first_replay_iteration:
            next(self._blocks)
        for _ in _lasting(self._blocks, _SETTLING * seconds):
            pass
        self._turns: list[Span] = []

    def turn(self, seconds: float) -> None:
        with machine.Meter() as meter:
            before = _so_far(self.session)
            for _ in _lasting(self._blocks, seconds):
                meter.sample()
            self._turns.append(_so_far(self.session).since(before))
            self._load = meter.load()

    def trial(self) -> Trial:
        config, loop, turns = self.session.config, self.session.loop, self._turns
        algo = dataclasses.replace(config.algo, **self._whole)
        schedule = schedule_of(algo.plan(), config.loop)
        seconds = {name: sum(x.seconds[name] for x in turns) for name in turns[0].seconds}
        return Trial(
            dataclasses.replace(config, algo=algo, steps=config.task.steps),
            dataclasses.replace(loop.program.plain, algo=algo, schedule=schedule),
            loop.program.schedule,
            self._start,
            Span(turns[0].first, turns[-1].last, seconds),
            self._load,
            machine.resident_bytes(),
            loop.replay_bytes(),
            self.session.episode_length,
        )


def run(
    request: Request, reduction: Reduction, seconds: float, evaluated_in: probes.Simulator | None
) -> Trial:
    """With its parts timed alone too."""
    with _call() as call:
        running = _Running(call, request, reduction, seconds)
        running.turn(seconds)
        found, session, evaluating = running.trial(), running.session, None
        parts = probes.fused_parts(session.loop) if isinstance(session.loop, FusedLoop) else {}
        if running.evaluator and evaluated_in:
            length = found.episode_length
            evaluating = probes.evaluation(session, running.evaluator, evaluated_in, length)
        sampling = probes.sampling(session.loop)
        iteration = found.steady.seconds["block_seconds"] / (found.steady.last - found.steady.first)
        updating = probes.updating(session.loop) if sampling > _NOTABLE * iteration else 0
    return dataclasses.replace(
        found, fused_parts=parts, sampling=sampling, updating=updating, evaluating=evaluating
    )


def in_turns(
    requests: list[Request], reduction: Reduction, seconds: float, deadline: float
) -> list[Trial]:
    """Each for at least `seconds`. Short turns give them all the same swings of the machine."""
    with contextlib.ExitStack() as stack:
        runs = [_Running(stack.enter_context(_call()), x, reduction, seconds) for x in requests]
        end = max(deadline, time.perf_counter() + len(runs) * seconds)
        while True:
            for running in runs:
                running.turn(_TURN_SECONDS if runs[1:] else end - time.perf_counter())
            if time.perf_counter() >= end:
                return [running.trial() for running in runs]


def _call() -> Call:
    return Call(None, Notes(quiet=True), Limits())


def _so_far(session: Session) -> Span:
    return Span(0, session.loop.iteration, session.clock.phases() | session.clock.details)


def _lasting(blocks: Iterator[None], seconds: float) -> Iterator[None]:
    """At least one block."""
    end = time.perf_counter() + seconds
    for _ in blocks:
        yield
        if time.perf_counter() >= end:
            return
