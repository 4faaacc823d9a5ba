"""What the phases of a training block do not show: CPU time, and unexpected compiling."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax.monitoring

from fulltilt.profiling.clock import Clock
from fulltilt.system import processor

_ANY_STAGE, _LAST_STAGE = "/jax/core/compile/", "backend_compile_duration"


@dataclass
class Compiling:
    """How many programs JAX compiled, and the start and end of each stretch of that work."""

    programs: int = 0
    spans: list[tuple[float, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.spans)


@contextlib.contextmanager
def compiling() -> Iterator[Compiling]:
    """Records what JAX traces and compiles in this thread during the `with` block."""
    found, thread = Compiling(), threading.get_ident()

    def listen(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith(_ANY_STAGE) and threading.get_ident() == thread:
            found.programs += event.endswith(_LAST_STAGE)
            # A function that is traced inside another ends first, and is part of that one's span.
            while found.spans and found.spans[-1][0] >= start_time:
                found.spans.pop()
            found.spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


@contextlib.contextmanager
def block(clock: Clock) -> Iterator[None]:
    """Times a training block, and moves any compiling in it from "environment" to "compile".

    The engine compiles ahead of time, so whatever compiles in a block is the environment's.
    """
    stepping, used = clock.seconds["environment"], time.process_time()
    queued = processor.queued_seconds()
    with compiling() as compiled, clock.detail("block_seconds"):
        yield
    seconds = min(compiled.seconds, clock.seconds["environment"] - stepping)
    clock.seconds["environment"] -= seconds
    clock.seconds["compile"] += seconds
    clock.details["recompile_seconds"] += seconds
    clock.details["recompiles"] += compiled.programs
    clock.details["block_cpu_seconds"] += time.process_time() - used
    clock.details["block_queued_seconds"] += processor.queued_seconds() - queued
