"""Compiling a block of iterations, and running any number of them.

On a CPU, the number is an argument of one program. On a GPU that would make every pass of every
loop wait for the host. But the schedule is known in advance, so there each program has fixed trip
counts, and the host queues as many as a block needs without waiting for any: a long one while it
fits, and otherwise one for a single iteration.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree

from fulltilt.control_flow.loops import packed_scan
from fulltilt.control_flow.packing import Packed, Packing
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import Calls, StageCalls, UpdateSchedule
from fulltilt.system import backend, target

Carried = TypeVar("Carried")

# The most iterations in a long program. Up to so many single ones finish a block.
LONGEST = 64
# An iteration with this many steps in sequence keeps a GPU busy while the host queues the next.
_STEPS_THAT_HIDE_A_CALL = 16
# So does one update with this `Program.update_cost`, which is six times that of SAC's default.
_COST_THAT_HIDES_A_CALL = 5_000_000_000
# Each stretch of like iterations is compiled separately.
_MOST_STRETCHES = 5
# So many iterations after each change of the schedule are looked at, to compile ahead of time.
_LOOKED_AHEAD = 4 * LONGEST


@dataclass(frozen=True)
class FixedLength:
    """A number of iterations whose every trip count is known."""

    # The calls of each stage, in each of some consecutive iterations.
    cycle: tuple[Calls, ...]
    repeats: int = 1

    @property
    def iterations(self) -> int:
        return len(self.cycle) * self.repeats

    def calls_of(self, stage: int, delay: int) -> StageCalls:
        """All the calls of the stage with this index."""
        number = phase = 0
        for own in (calls[stage] for calls in self.cycle):
            if own.phase + own.number >= delay:
                phase = (own.phase - number) % delay
            number += own.number
        return StageCalls(self.repeats * number, phase)

    @property
    def stretches(self) -> list[tuple[Calls, int]]:
        """The cycle as runs of like iterations."""
        return [(calls, len(list(run))) for calls, run in itertools.groupby(self.cycle)]


Length = Array | FixedLength


def calls_of_one(length: Length) -> Calls | None:
    """For a block that is always one iteration: the calls of its stages, if those are fixed."""
    return length.cycle[0] if isinstance(length, FixedLength) else None


def repeat(
    length: Length,
    iteration: Callable[[Carried, Calls | None], Carried],
    carried: Carried,
    *,
    writes_replay: bool = False,
) -> Carried:
    """Runs the iterations. Each is told the calls of its stages, if those are fixed."""
    if not isinstance(length, FixedLength):
        return jax.lax.fori_loop(0, length, lambda _, x: iteration(x, None), carried)

    def times(count: int, step: Callable[[Carried], Carried], carried: Carried) -> Carried:
        return packed_scan(lambda x, _: (step(x), None), carried, length=count, as_bits=True)[0]

    def one(calls: Calls, carried: Carried) -> Carried:
        carried = iteration(carried, calls)
        return _in_order(carried) if writes_replay and len(length.cycle) > 1 else carried

    def cycle(carried: Carried) -> Carried:
        for calls, count in length.stretches:
            carried = times(count, functools.partial(one, calls), carried)
        return carried

    return times(length.repeats, cycle, carried)


def _in_order(carried: Carried) -> Carried:
    """Keeps the next write to replay after this update, or XLA would copy replay to allow both."""
    packing = Packing(carried, as_bits=True)
    joined, whole = packing.pack(carried)
    stacked, whole = jax.lax.optimization_barrier((joined.stacked, whole))
    return packing.unpack((joined._replace(stacked=stacked), whole))


class Block(Protocol):
    """A compiled `function(carried, *given, length)`, which gives `(carried, report)`."""

    def __call__(self, carried: PyTree, *given: PyTree, first: int, count: int) -> tuple[Any, Any]:
        """Queues `count` iterations, from the one numbered `first`. Gives the last report."""


def compile_block(
    program: Program,
    device: jax.Device | Sharding,
    function: Callable,
    *examples: PyTree,
    longest: int = LONGEST,
    identity: str | None = None,
    report_like: PyTree = None,
) -> Block:
    """Compiles a block in the form that suits the device.

    Args:
        program: Gives the schedule, and how to compile.
        device: Where it runs.
        function: As `Block` describes. What it carries is written in place.
        *examples: The shapes of `carried` and of `given`.
        longest: The most iterations that are ever asked for at once.
        identity: Stands for `function` in the cache of traces.
        report_like: A pytree with the structure of the report.
    """
    if target.takes_gpu_form(backend.platform_of(device)):
        return FixedLengths(program, device, function, examples, longest, identity, report_like)
    like = (examples[0], report_like)
    compiled = backend.compile_for(
        device, function, *examples, np.int32(0), donate=True, identity=identity, like=like
    )
    return AnyLength(compiled, device)


class AnyLength:
    """A CPU's block."""

    def __init__(self, compiled: jax.stages.Compiled, device: jax.Device | Sharding) -> None:
        self.compiled = compiled
        # Lengths recur, so they stay on the device.
        self._length = functools.lru_cache(256)(lambda n: jax.device_put(np.int32(n), device))

    def __call__(self, carried: PyTree, *given: PyTree, first: int, count: int) -> tuple[Any, Any]:
        return self.compiled(carried, *given, self._length(count))


class FixedLengths:
    """A GPU's block. What it carries stays packed from its first program to its last."""

    def __init__(
        self,
        program: Program,
        device: jax.Device | Sharding,
        function: Callable,
        examples: tuple[PyTree, ...],
        longest: int,
        identity: str | None,
        report_like: PyTree,
    ) -> None:
        self._is_large = program.update_cost >= _COST_THAT_HIDES_A_CALL
        self._schedule, self._device, self._function = program.schedule, device, function
        self._identity, self._report_like = identity, report_like
        self._compile = functools.partial(backend.compile_for, device, gpu=program.gpu)
        carried = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), examples[0])
        self._packing = Packing(carried, as_bits=True)
        self._shapes = (jax.eval_shape(self._packing.pack, carried), *examples[1:])
        self.join = self._compile(self._packing.join, self._packing.split(carried)[0])
        self.cut = self._compile(self._packing.cut, self._shapes[0][0])
        self.programs: dict[FixedLength, jax.stages.Compiled] = {}
        # Two programs may round differently, so with both, a result depends on where blocks end.
        self._longest = 1 if program.gpu.reproducible else min(longest, LONGEST)
        self._long = functools.cache(self._long_from)
        planned = self._schedule.iterations_for(program.task.steps)
        edges = [change for change in self._schedule.changes if change < planned]
        for change, end in itertools.pairwise([*edges, planned]):
            self._compile_ahead(change, min(end - change, _LOOKED_AHEAD))

    def __call__(self, carried: PyTree, *given: PyTree, first: int, count: int) -> tuple[Any, Any]:
        given = jax.device_put(given, self._device)
        pieces, whole = self._packing.split(carried)
        packed = (self.join(pieces), whole)
        for length in self.lengths(first, count):
            packed, report = self._program(length)(packed, *given)
        return self._packing.merge(self.cut(packed[0]), packed[1]), report

    def lengths(self, first: int, count: int) -> Iterator[FixedLength]:
        """The programs that a GPU runs for these iterations."""
        end = first + count
        while first < end:
            since = max(change for change in self._schedule.changes if change <= first)
            until = min(change for change in (*self._schedule.changes, end) if change > first)
            length = self._long(since)
            if length is None or first % len(length.cycle) or first + length.iterations > until:
                length = FixedLength((self._schedule.calls_in(first),))
            yield length
            first += length.iterations

    def _long_from(self, change: int) -> FixedLength | None:
        """The long program for the iterations after a change of the schedule, if one would help."""
        schedule = self._schedule
        period = schedule.period
        if period > self._longest or self._longest == 1 or self._is_large:
            return None
        # Cycles begin at multiples of the period, so that one program serves them all.
        first = math.ceil(change / period) * period
        cycle = tuple(schedule.calls_in(first + offset) for offset in range(period))
        length = FixedLength(cycle, self._longest // period)
        only_collects = not any(own.number for calls in cycle for own in calls)
        if only_collects or len(length.stretches) > _MOST_STRETCHES or _is_slow(schedule, cycle):
            return None
        return length

    def _compile_ahead(self, change: int, count: int) -> None:
        """Any other program, as for a run that is extended, is compiled when it is first needed."""
        singles = (FixedLength((self._schedule.calls_in(change + n),)) for n in range(count))
        for length in (*singles, *self.lengths(change, count)):
            self._program(length)

    def _program(self, length: FixedLength) -> jax.stages.Compiled:
        if length not in self.programs:

            def block(packed: Packed, *given: PyTree) -> tuple[Packed, Any]:
                carried, report = self._function(self._packing.unpack(packed), *given, length)
                return self._packing.pack(carried), report

            self.programs[length] = self._compile(
                block,
                *self._shapes,
                donate=True,
                identity=self._identity and repr((self._identity, length)),
                like=(self._shapes[0], self._report_like),
            )
        return self.programs[length]


def _is_slow(schedule: UpdateSchedule, cycle: tuple[Calls, ...]) -> bool:
    """Whether an iteration takes far longer than queueing it does."""
    stages = schedule.stages
    updates = max(
        sum(own.number * stage.gradient_steps for own, stage in zip(calls, stages, strict=True))
        for calls in cycle
    )
    steps = 0 if schedule.offline else schedule.plan.rollout_length
    return schedule.plan.expensive_acting or steps + updates >= _STEPS_THAT_HIDE_A_CALL
