"""Setting JAX up, choosing a device, and compiling for it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Sharding, make_single_device_sharding
from jaxlib import xla_client

from fulltilt.core import memory, processor
from fulltilt.core.cache import drop_unfinished_programs, private_cache
from fulltilt.core.errors import InputError
from fulltilt.core.extras import install_command

_CACHE_BYTES = 2_000_000_000
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # Without this, weights that are read and then stepped in place get copied on every update.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # An order that reuses buffers keeps a small network's work in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_HASTY_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
}


@functools.cache
def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has set up a cache of their own."""
    if jax.config.jax_compilation_cache_dir is None and (home := private_cache()):  # type: ignore[attr-defined]
        drop_unfinished_programs(home / "compiled")
        jax.config.update("jax_compilation_cache_dir", str(home / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()


@functools.cache
def cpu(threads: int, name: str) -> Any:
    """A CPU device with a thread pool of its own, on which a call runs in the caller's thread.

    JAX's own CPU device has one pool for the whole process, sized once, and hands every call to
    another thread. Small networks run faster with neither. `name` tells equal devices apart.
    """
    before = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = str(threads)
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
        return client.devices()[0]
    except (AttributeError, TypeError):
        # JAX does not promise to keep that function. Without it a run is slower, and as correct.
        return jax.devices("cpu")[0]
    finally:
        del os.environ["PJRT_NPROC"]
        os.environ.update({} if before is None else {"PJRT_NPROC": before})


def find_device(name: str, threads: int) -> Any:
    device = find_devices(name)[0]
    return cpu(threads, "learning") if device.platform == "cpu" else device


def find_devices(name: str) -> list[Any]:
    try:
        return jax.devices(None if name == "auto" else name)
    except RuntimeError as error:
        raise InputError(
            "JAX sees no GPU. Use --device cpu, or install its CUDA build: "
            + install_command("cuda")
        ) from error


def has_fast_bfloat16() -> bool:
    return "avx512_bf16" in processor.description()


def available_bytes(device: Any) -> int:
    stats = device.memory_stats() or {}
    if device.platform != "cpu" and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return memory.available_bytes()


def compile_for(
    device: Any, function: Callable, *examples: Any, donate: bool = False, once: bool = False
) -> Any:
    """Compile ahead of time, so that it is timed apart and cannot happen again unnoticed.

    `device` may be a sharding over several. With `donate`, the first argument's buffers are written
    in place. What will run only `once` is not worth optimising.
    """
    sharding = device if isinstance(device, Sharding) else make_single_device_sharding(device)
    device = next(iter(sharding.device_set))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), examples)
    jitted = jax.jit(
        function, in_shardings=sharding, out_shardings=sharding, donate_argnums=(0,) * donate
    )
    options = (_HASTY_OPTIONS if once else _CPU_OPTIONS) if device.platform == "cpu" else {}
    with _older_partitioner() if len(sharding.device_set) > 1 else contextlib.nullcontext():
        lowered = jitted.lower(*shapes)
        try:
            compiled = lowered.compile(options)
        except jax.errors.JaxRuntimeError:
            # Another release of XLA may not know these options. Any other error comes up again.
            compiled = lowered.compile()
    if analysis := compiled.memory_analysis():
        memory.require(
            analysis.argument_size_in_bytes + analysis.temp_size_in_bytes,
            available_bytes(device),
            "Training",
            "Lower batch_size, hidden or buffer_size.",
        )
    return compiled


@contextlib.contextmanager
def _older_partitioner() -> Iterator[None]:
    """Shardy, in JAX 0.10.2, fails on the `mulhi` that Philox's random numbers are made with."""
    flag = "jax_use_shardy_partitioner"
    with contextlib.ExitStack() as stack:
        if jax.config.values.get(flag):
            jax.config.update(flag, False)
            stack.callback(jax.config.update, flag, True)
        yield


def place(tree: Any, device: Any) -> Any:
    """Host arrays as device arrays of their own. On a CPU, `device_put` alone may share memory."""
    return jax.tree.map(lambda x: jax.device_put(np.array(x), device), tree)
