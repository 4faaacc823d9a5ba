"""A short run, and what it measured."""

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fulltilt.diagnosis import machine, probes
from fulltilt.diagnosis.reduction import Reduction
from fulltilt.engine import starting
from fulltilt.engine.call import Call
from fulltilt.engine.configuration import schedule_of
from fulltilt.engine.fused import FusedLoop
from fulltilt.engine.interrupts import Interrupts
from fulltilt.engine.program import Program
from fulltilt.engine.request import Request
from fulltilt.engine.schedule import Schedule
from fulltilt.engine.session import Session
from fulltilt.runs.config import Config
from fulltilt.runs.options import STEPS, Limits
from fulltilt.runs.progress import Notes

# The share of a trial that is let pass first, while blocks grow and caches fill.
_SETTLING = 0.2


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
    # These are measured only if asked for.
    fused_parts: dict[str, float]
    sampling: float
    evaluating: probes.Evaluating | None


def run(
    request: Request,
    reduction: Reduction,
    seconds: float,
    evaluated_in: probes.Simulator | None = None,
    *,
    thorough: bool = False,
) -> Trial:
    """The request has its steps, and an algorithm that is fitted to its source."""
    changes = reduction.changes(request.algo)
    with Call(None, Notes(quiet=True), Limits()) as call:
        session = starting.begin(call, request.changed(**changes), total=int(STEPS.high))
        evaluator, loop = session.evaluator, session.loop
        session.evaluator = session.validator = None
        # Ctrl-C has nothing to save here, so it is not put off.
        blocks, start = session.blocks(Interrupts()), _so_far(session)
        while loop.iteration < loop.program.schedule.first_replay_iteration:
            next(blocks)
        for _ in _lasting(blocks, _SETTLING * seconds):
            pass
        with machine.Meter() as meter:
            settled = _so_far(session)
            for _ in _lasting(blocks, seconds):
                meter.sample()
            steady, load = _so_far(session).since(settled), meter.load()
        resident, length = machine.resident_bytes(), session.episode_length
        parts = probes.fused_parts(loop) if thorough and isinstance(loop, FusedLoop) else {}
        evaluating = None
        if evaluator and evaluated_in:
            evaluating = probes.evaluation(session, evaluator, evaluated_in, length)
        whole = {name: getattr(request.algo, name) for name in changes}
        algo = dataclasses.replace(session.config.algo, **whole)
        schedule = schedule_of(algo.plan(), session.config.loop)
        return Trial(
            dataclasses.replace(session.config, algo=algo, steps=session.config.task.steps),
            dataclasses.replace(loop.program.plain, algo=algo, schedule=schedule),
            loop.program.schedule,
            start,
            steady,
            load,
            resident,
            loop.replay_bytes(),
            length,
            parts,
            probes.sampling(loop) if thorough else 0,
            evaluating,
        )


def _so_far(session: Session) -> Span:
    return Span(0, session.loop.iteration, session.clock.phases() | session.clock.details)


def _lasting(blocks: Iterator[None], seconds: float) -> Iterator[None]:
    """At least one block."""
    end = time.perf_counter() + seconds
    for _ in blocks:
        yield
        if time.perf_counter() >= end:
            return
