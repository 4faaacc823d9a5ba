"""From one process's samples to its time by phase, over the part of the run that is typical."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fulltilt.diagnosis.scripts import blocks, phases
from fulltilt.diagnosis.scripts.records import Frame, Function, Record, Sample, Stack

# This fraction of the time after the first update is left out, while code warms up.
_SETTLING = 0.1
_LEAST_SECONDS = 1.0


@dataclass(frozen=True)
class Timeline:
    """A stretch of one process's run."""

    record: Record
    start: float
    end: float
    # For each phase, its seconds at each line that is to blame.
    lines: dict[str, Counter[Frame]]
    # The part of the environment's seconds that went to resets.
    reset_seconds: float
    # In training: an evaluation's steps are not counted.
    steps: int
    updates: int
    # Whether the stretch is whole cycles of collecting and learning, or has only one of the two.
    is_whole: bool

    @functools.cached_property
    def seconds(self) -> dict[str, float]:
        return {phase: float(self.lines[phase].total()) for phase in phases.ALL}

    @property
    def wall(self) -> float:
        return sum(self.seconds.values())

    @property
    def shares(self) -> dict[str, float]:
        return {phase: seconds / (self.wall or 1) for phase, seconds in self.seconds.items()}

    @functools.cached_property
    def functions(self) -> set[Function]:
        """All that were running in the process, other than during its imports."""
        running = itertools.filterfalse(phases.is_importing, self.record.stacks)
        return {frame.function for stack in running for frame in stack}

    def clock_share(self, name: str) -> float | None:
        """One of the probe's `clocks`, as a fraction of the wall time."""
        readings = [x for x in self.record.series("clocks", self.start, self.end) if name in x[1]]
        if len(readings) < 2:
            return None
        (start, first), (end, last) = readings[0], readings[-1]
        return (last[name] - first[name]) / (end - start)


def of_script(records: list[Record]) -> tuple[Timeline, list[Timeline]]:
    """The timeline of the process that trains, and those of the others over the same stretch."""
    blocks.forget_files()
    placed = [(record, _placed(record)) for record in records]

    def rank(pair: tuple[Record, list[tuple[str, Frame | None]]]) -> tuple[float, ...]:
        record, places = pair
        seconds = Counter[str]()
        for sample in record.samples:
            seconds[places[sample.stack][0]] += sample.seconds  # type: ignore[assignment]
        updates, steps = (record.samples[-1][i] if record.samples else 0 for i in (4, 3))
        return updates, seconds["learner"], steps, seconds.total() - seconds[phases.UNEXPLAINED]

    main, places = max(placed, key=rank)
    samples, is_whole = _typical(main, [phase for phase, _ in places])
    training = _timeline(main, places, samples, is_whole=is_whole)
    others = [
        _timeline(x, own, [s for s in x.samples if training.start <= s.time <= training.end])
        for x, own in placed
        if x is not main
    ]
    return training, others


def _placed(record: Record) -> list[tuple[str, Frame | None]]:
    """For each of the record's stacks, its phase and the line to blame."""
    mark = functools.cache(phases.of_function)
    marks = [[mark(frame.function) for frame in stack] for stack in record.stacks]
    by_library = list(map(phases.of_marks, marks))
    own_lines = blocks.Blocks(uses_gpu=record.facts.get("torch", {}).get("uses_gpu", False))
    for stack, own_marks, phase in zip(record.stacks, marks, by_library, strict=True):
        is_reset = phase == "environment" and _is_reset(stack)
        if phase in own_marks and phase and not is_reset:
            for frame in stack[: own_marks.index(phase)]:
                own_lines.note(frame, phase)
    announced, phase_of = functools.cache(own_lines.announced), functools.cache(own_lines.phase_of)

    def place(stack: Stack, marks: list[str | None], phase: str | None) -> tuple[str, Frame | None]:
        own = [frame for frame in stack if frame.function.is_own]
        claimed_at = marks.index(phase) if phase and phase in marks else len(stack)
        outer = (frame for frame in stack[:claimed_at] if frame.function.is_own)
        phase = next(filter(None, map(announced, outer)), phase)
        if phase in (None, phases.NETWORK):
            found = (phase_of(frame, is_network=phase is not None) for frame in reversed(own))
            phase = next(filter(None, found), None)
        phase = phase or phases.UNEXPLAINED
        return phase, phases.frame_to_blame(stack, marks, phase) if stack else None

    return list(itertools.starmap(place, zip(record.stacks, marks, by_library, strict=True)))


def _is_reset(stack: Stack) -> bool:
    return any(x.function.is_of_environment and x.function.name == "reset" for x in stack)


def _typical(record: Record, phase_of: list[str]) -> tuple[list[Sample], bool]:
    """The samples after the start-up and any warm-up, and whether they are whole cycles."""
    importing = list(map(phases.is_importing, record.stacks))
    samples = [sample for sample in record.samples if not importing[sample.stack]]
    compiled = [
        index for index, sample in enumerate(samples) if phase_of[sample.stack] == "compile"
    ]
    # Compiling that goes on to the end is no warm-up, and stays in.
    if compiled and samples[-1].time - samples[compiled[-1]].time >= _LEAST_SECONDS:
        samples = samples[compiled[-1] + 1 :]
    acting = _from_first(samples, lambda x: x.steps > 0 or phase_of[x.stack] == "environment")
    learning = _from_first(samples, lambda x: x.updates > 0)
    learning = learning or _from_first(samples, lambda x: phase_of[x.stack] == "learner")
    if not (acting and learning and samples[-1].steps and samples[-1].updates):
        only = learning or acting or samples
        return _from_first(only, lambda x: x.time >= _settled(only)), True

    # A cycle ends where the updates do, and the steps begin again.
    ends, has_learned = [], True
    for index, (before, after) in enumerate(itertools.pairwise(learning)):
        if after.steps > before.steps and has_learned:
            ends.append(index)
            has_learned = False
        has_learned |= after.updates > before.updates
    # With few cycles, none can be spared for settling.
    late = [index for index in ends if learning[index].time >= _settled(learning)]
    if len(ends := late if len(late) > 2 else ends) > 1:
        return learning[ends[0] : ends[-1] + 1], True
    # There is at most the first cycle, which began with the first step.
    return [x for x in acting if not ends or x.time <= learning[ends[0]].time], bool(ends)


def _from_first(samples: list[Sample], has_begun: Callable[[Sample], bool]) -> list[Sample]:
    return list(itertools.dropwhile(lambda sample: not has_begun(sample), samples))


def _settled(samples: list[Sample]) -> float:
    return samples[0].time + _SETTLING * (samples[-1].time - samples[0].time)


def _timeline(
    record: Record,
    places: list[tuple[str, Frame | None]],
    samples: list[Sample],
    *,
    is_whole: bool = True,
) -> Timeline:
    """The first sample only marks the start."""
    lines, resets, steps = {phase: Counter[Frame]() for phase in phases.ALL}, 0.0, 0
    evaluation_plays = any(
        phase == "evaluation" and any(frame.function.is_of_environment for frame in stack)
        for stack, (phase, _) in zip(record.stacks, places, strict=True)
    )
    for before, sample in itertools.pairwise(samples):
        phase, frame = places[sample.stack]
        if frame is not None:
            lines[phase][frame] += sample.seconds  # type: ignore[assignment]
        if phase == "environment" and _is_reset(record.stacks[sample.stack]):
            resets += sample.seconds
        # Only between two samples of an evaluation are the steps sure to be its own.
        if not (evaluation_plays and phase == places[before.stack][0] == "evaluation"):
            steps += sample.steps - before.steps
    if not samples:
        return Timeline(record, 0, 0, lines, 0, 0, 0, is_whole)
    first, last = samples[0], samples[-1]
    return Timeline(
        record, first.time, last.time, lines, resets, steps, last.updates - first.updates, is_whole
    )
