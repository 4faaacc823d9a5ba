"""Short timings of compiled work, and the cache that keeps them."""

import functools
import hashlib
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree

from fulltilt import __version__
from fulltilt.control_flow.delays import scan_with_delay
from fulltilt.engine.program import Program
from fulltilt.system import backend, cache, processor, target
from fulltilt.system.cuda import GpuOptions

Timer = Callable[[Callable[[], object]], float]

_SECONDS_A_TURN, _TURNS = 0.03, 3
_PASSES_ON_GPU, _USUAL_GPU_OPTIONS = 16, GpuOptions()


def of_call(call: Callable[[], object], turns: int = _TURNS) -> float:
    """The seconds of one call: the best of a few turns, since other load only ever adds time."""
    jax.block_until_ready(call())
    best = np.inf
    for _ in range(turns):
        calls, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < _SECONDS_A_TURN:
            jax.block_until_ready(call())
            calls += 1
        best = min(best, seconds / calls)
    return best


def typical(call: Callable[[], object]) -> float:
    """The mean seconds of one call, to compare with a run's clock, which includes other load."""
    return statistics.mean(of_call(call, turns=1) for _ in range(2 * _TURNS))


def in_a_loop(
    device: jax.Device | Sharding,
    body: Callable[[PyTree, PyTree, Array], PyTree],
    start: PyTree,
    given: PyTree,
    timer: Timer = of_call,
    *,
    gpu: GpuOptions = _USUAL_GPU_OPTIONS,
    delay: int = 1,
) -> float:
    """The seconds of `carried = body(carried, given, index)` inside a compiled loop.

    `delay` is that of a stage whose update is the body.
    """
    if target.takes_gpu_form(backend.platform_of(device)):
        indices = np.arange(_PASSES_ON_GPU * delay, dtype=np.int32)

        def fixed(carried: PyTree, given: PyTree, indices: Array) -> PyTree:
            return scan_with_delay(lambda x, i: body(x, given, i), carried, indices, delay, 0)

        on_gpu = backend.compile_for(device, fixed, start, given, indices, gpu=gpu)
        arguments = jax.device_put((start, given, indices), device)
        return timer(lambda: on_gpu(*arguments)) / len(indices)

    def repeated(carried: PyTree, given: PyTree, count: Array) -> PyTree:
        return jax.lax.fori_loop(0, count, lambda i, x: body(x, given, i), carried)

    compiled = backend.compile_for(device, repeated, start, given, np.int32(0))
    start, given = jax.device_put((start, given), device)
    once = of_call(lambda: compiled(start, given, np.int32(1)), turns=1)
    count = 1 + int(_SECONDS_A_TURN / once)
    return timer(lambda: compiled(start, given, np.int32(count))) / count


def of_update(
    device: jax.Device | Sharding,
    program: Program,
    index: int,
    state: PyTree,
    timer: Timer = of_call,
) -> float:
    """The seconds of one call of a stage, on a given batch."""

    def update(state: PyTree, batch: PyTree, counter: Array) -> PyTree:
        return program.step(index, state, batch, np.uint32(0), counter)[0]

    batch, delay = zeros(program.batch_shapes(index)), program.schedule.stages[index].delay
    return in_a_loop(device, update, state, batch, timer, gpu=program.gpu, delay=delay)


@functools.cache
def peak_flops(platform: str, precision: str) -> float:
    """The FLOP/s of a large matmul, on all cores or on one accelerator."""
    device = backend.find_device(platform, processor.cores())
    size = 1024 if platform == "cpu" else 8192
    matrix = jax.device_put(
        np.ones((size, size), jnp.bfloat16 if precision == "bfloat16" else np.float32), device
    )

    def matmul(left: Array, right: Array) -> Array:
        exact = "highest" if precision == "float32" and platform != "cpu" else None
        return jnp.matmul(left, right, precision=exact, preferred_element_type=jnp.float32)

    compiled = backend.compile_for(device, matmul, matrix, matrix)
    return 2 * size**3 / of_call(lambda: compiled(matrix, matrix), turns=8)


def zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def cached(work: object, measure: Callable[[], float]) -> float:
    """A timing from the cache, or else measured. The key is `work`'s repr, machine and versions."""
    if (home := cache.private_cache()) is None:
        return measure()
    key = repr((work, processor.description(), processor.cores(), __version__, jax.__version__))
    path = home / "timings" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if (stored := cache.read(path)) is not None:
        return float(stored)
    seconds = measure()
    cache.write(path, str(seconds).encode())
    return seconds
