"""Short timings of compiled work, and the cache that keeps them."""

import hashlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from fulltilt import __version__
from fulltilt.engine.program import Program
from fulltilt.system import backend, cache, processor

Timer = Callable[[Callable[[], Any]], float]

_SECONDS_A_TURN, _TURNS = 0.03, 3


def of_call(call: Callable[[], Any], turns: int = _TURNS) -> float:
    """The best of a few turns, since other work on the machine only ever adds time."""
    jax.block_until_ready(call())
    best = np.inf
    for _ in range(turns):
        calls, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < _SECONDS_A_TURN:
            jax.block_until_ready(call())
            calls += 1
        best = min(best, seconds / calls)
    return best


def typical(call: Callable[[], Any]) -> float:
    """For comparing with a run's clock, which has other work's delays in it too."""
    return statistics.mean(of_call(call, turns=1) for _ in range(2 * _TURNS))


def in_a_loop(
    device: Any,
    body: Callable[[Any, Any, Array], Any],
    start: Any,
    given: Any,
    timer: Timer = of_call,
) -> float:
    """The seconds of `carried = body(carried, given, index)` inside a compiled loop."""

    def repeated(carried: Any, given: Any, count: Array) -> Any:
        return jax.lax.fori_loop(0, count, lambda i, x: body(x, given, i), carried)

    compiled = backend.compile_for(device, repeated, start, given, np.int32(0))
    start, given = jax.device_put((start, given), device)
    once = of_call(lambda: compiled(start, given, np.int32(1)), turns=1)
    count = 1 + int(_SECONDS_A_TURN / once)
    return timer(lambda: compiled(start, given, np.int32(count))) / count


def of_update(
    device: Any, program: Program, index: int, state: Any, timer: Timer = of_call
) -> float:
    """The seconds of one call of a stage, on a given batch."""

    def update(state: Any, batch: Any, counter: Array) -> Any:
        return program.step(index, state, batch, np.uint32(0), counter)[0]

    return in_a_loop(device, update, state, zeros(program.batch_shapes(index)), timer)


def zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def cached(work: object, measure: Callable[[], float]) -> float:
    """`work` says what is timed, by its repr. The machine and the versions are added to it."""
    if (home := cache.private_cache()) is None:
        return measure()
    key = repr((work, processor.description(), processor.cores(), __version__, jax.__version__))
    path = home / "timings" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if (stored := cache.read(path)) is not None:
        return float(stored)
    seconds = measure()
    cache.write(path, str(seconds).encode())
    return seconds
