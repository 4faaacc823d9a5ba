"""Setting JAX up, choosing a device, and compiling for it."""

import os
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding
from jaxtyping import PyTree

from fulltilt.core.errors import InputError
from fulltilt.system import cache, cuda, jax_internals, memory, processor, target, trace_cache
from fulltilt.system.cuda import GpuOptions
from fulltilt.system.extras import install_command
from fulltilt.system.once import once_per_process

Tree = TypeVar("Tree")

_CACHE_BYTES = 2_000_000_000
_USUAL_GPU_OPTIONS = GpuOptions()


@once_per_process
def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has set up a cache of their own."""
    own = getattr(jax.config, "jax_compilation_cache_dir", None)
    if own is None and (home := cache.private_cache()):
        folder = home / "compiled"
        jax_internals.use_program_store(folder, cache.ProgramStore(folder, _CACHE_BYTES))


@once_per_process
def cpu(threads: int, name: str) -> jax.Device:
    """A CPU device with a thread pool of its own, on which a call runs in the caller's thread.

    JAX's own CPU device has one pool for the whole process, sized once, and hands every call to
    another thread. Small networks run faster with neither. `name` tells equal devices apart.
    """
    return jax_internals.new_cpu_device(threads)


def find_device(name: str, threads: int) -> jax.Device:
    """The first device of a platform. For the CPU, it is one with this many threads."""
    device = find_devices(name)[0]
    return cpu(threads, "learning") if device.platform == "cpu" else device


def find_devices(name: str) -> list[jax.Device]:
    """The devices of a platform: "cpu", "gpu", or "auto" for JAX's default."""
    try:
        return jax.devices(None if name == "auto" else name)
    # JAX fails an assertion if JAX_PLATFORMS names only a backend that has no device.
    except (RuntimeError, AssertionError) as error:
        platforms = os.environ.get("JAX_PLATFORMS")
        # With JAX_PLATFORMS=cuda, JAX has no CPU device of its own.
        if name == "cpu" and find_devices("auto"):
            return [cpu(1, "host")]
        if name == "auto":
            message = f"JAX finds no device, with JAX_PLATFORMS={platforms}. Unset that."
        elif cuda.is_installed():
            message = (
                "JAX sees no GPU. Use --device cpu, or check `nvidia-smi`, CUDA_VISIBLE_DEVICES "
                "and JAX_PLATFORMS."
            )
        else:
            message = "JAX sees no GPU. Use --device cpu, or install its CUDA build: "
            message += install_command("cuda")
        raise InputError(message) from error


def host_device() -> jax.Device:
    """A CPU device, for work that stays on the host whatever else the machine has."""
    return find_devices("cpu")[0]


def platform_of(device: jax.Device | Sharding) -> str:
    return (next(iter(device.device_set)) if isinstance(device, Sharding) else device).platform


def has_tf32(device: jax.Device) -> bool:
    """Whether it is an NVIDIA GPU of the Ampere generation or later."""
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and capability.isdigit() and int(capability) >= 8


def has_fast_bfloat16() -> bool:
    return "avx512_bf16" in processor.description()


def available_bytes(device: jax.Device) -> int:
    """The memory that is still free on a device."""
    stats = device.memory_stats() or {}
    if device.platform != "cpu" and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return memory.available_bytes()


def compile_for(
    device: jax.Device | Sharding,
    function: Callable,
    *examples: PyTree,
    donate: bool = False,
    once: bool = False,
    identity: str | None = None,
    like: PyTree = None,
    gpu: GpuOptions = _USUAL_GPU_OPTIONS,
    in_shardings: PyTree = None,
) -> jax.stages.Compiled:
    """Compile ahead of time, so that it is timed apart and cannot happen again unnoticed.

    `device` may be a sharding over several. With `donate`, the first argument's buffers are written
    in place. What will run only `once` is not worth optimising. With an `identity`, the trace is
    kept in `trace_cache`, and `like` has the structure of the result. `gpu` applies only on one.
    `in_shardings` is for arguments that are split over the devices, and not copied to each.
    """
    sharding = device if isinstance(device, Sharding) else make_single_device_sharding(device)
    device = next(iter(sharding.addressable_devices))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), examples)
    shared = len(sharding.device_set) > 1
    with target.tracing_for(device.platform):
        jitted = jax.jit(
            trace_cache.traced_once(identity, function, shapes, like, device),
            in_shardings=in_shardings or sharding,
            out_shardings=sharding,
            donate_argnums=(0,) if donate else (),
        )
        traced = jitted.trace(*shapes)
        lowered = jax_internals.lower_for_several_devices(traced) if shared else traced.lower()
        if device.platform == "cpu":
            options = jax_internals.QUICK_CPU_OPTIONS if once else jax_internals.CPU_OPTIONS
            compiled = jax_internals.compile_with(lowered, options)
        else:
            compiled = jax_internals.compile_for_gpu(lowered, gpu)
    if analysis := compiled.memory_analysis():
        memory.require(
            analysis.argument_size_in_bytes + analysis.temp_size_in_bytes,
            available_bytes(device),
            "Training",
            memory.advice(),
        )
    return compiled


def place(tree: Tree, device: jax.Device | Sharding) -> Tree:
    """Copies host arrays to a device. On a CPU, `device_put` alone may share their memory."""

    def put(array: np.ndarray) -> jax.Array:
        if isinstance(device, Sharding) and not device.is_fully_addressable:
            # `device_put` would first send every host's copy to all the others, to compare them.
            return jax.make_array_from_callback(array.shape, device, array.__getitem__)
        return jax.device_put(array, device)

    return jax.tree.map(lambda x: put(np.array(x)), tree)
