"""Every use of JAX's private or unstable interfaces. A lint rule keeps them out of other modules.

None is looked up when this module is imported, so a rename in JAX disables only the fast path that
needs it. That path then raises `UnavailableError`, or falls back and says so.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from fulltilt.system import fallbacks
from fulltilt.system.cuda import GpuOptions

# A closed jaxpr, an open one, or a variable of one. JAX moves and merges these classes.
Jaxpr = Any

CPU_OPTIONS: dict[str, bool | int | str] = {
    "xla_cpu_prefer_vector_width": 512,
    # Without this, weights that are read and then stepped in place get copied on every update.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # An order that reuses buffers keeps a small network's work in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_VERSION = tuple(map(int, re.findall(r"\d+", jax.__version__)[:3]))
# XLA's older code generator compiles sooner. It is gone from JAX 0.11.2 on.
OLDER_GENERATOR: dict[str, bool | int | str] = (
    {"xla_cpu_use_fusion_emitters": False} if _VERSION < (0, 11, 2) else {}
)
QUICK_CPU_OPTIONS: dict[str, bool | int | str] = {
    "xla_backend_optimization_level": 0,
    **OLDER_GENERATOR,
}

# What XLA puts in CUDA graphs by default, and the last two. Only XLA_FLAGS can add to its list.
_IN_GRAPHS = (
    *(
        "FUSION",
        "CUBLAS",
        "CUBLASLT",
        "CUDNN",
        "CUSTOM_CALL",
        "CONDITIONAL",
        "DYNAMIC_SLICE_FUSION",
    ),
    *("WHILE", "CONVOLUTION"),
)
_POOL_SIZE = "PJRT_NPROC"
_pool_size_lock = threading.Lock()
_refused_options: set[str] = set()


class UnavailableError(RuntimeError):
    """The installed JAX lacks an interface that a fast path needs. The message has the remedy."""


@contextlib.contextmanager
def relied_on() -> Iterator[None]:
    """Turn the errors that a renamed or reshaped interface gives into `UnavailableError`."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, KeyError) as error:
        raise UnavailableError(_changed(f"{type(error).__name__}: {error}")) from error


@contextlib.contextmanager
def or_fall_back(consequence: str) -> Iterator[None]:
    """If JAX has changed an interface that the block uses, report `consequence` and go on."""
    try:
        with relied_on():
            yield
    except UnavailableError as error:
        fallbacks.report(f"{consequence} {error}")


def _changed(detail: str) -> str:
    return (
        f"JAX {jax.__version__} differs from the releases that fulltilt was tested with "
        f"({detail}). Install fulltilt again, which brings one of those."
    )


def has_started() -> bool:
    """Whether JAX has made a backend, and so has threads. Asking does not make one."""
    with or_fall_back("JAX may hang in a forked process, so start processes with spawn."):
        from jax._src import xla_bridge

        return xla_bridge.backends_are_initialized()
    return False


def new_cpu_device(threads: int) -> jax.Device:
    """A CPU device with its own pool of `threads`, on which a call runs in the caller's thread."""
    # JAX's own client reads the same variable, so it must exist before that is changed.
    jax.devices()
    with or_fall_back("Training is slower on JAX's shared CPU device, which ignores --threads."):
        from jaxlib import xla_client

        # `putenv` reaches XLA and leaves `os.environ` alone, which other threads may be reading.
        with _pool_size_lock:
            os.putenv(_POOL_SIZE, str(threads))
            try:
                client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
            finally:
                if _POOL_SIZE in os.environ:
                    os.putenv(_POOL_SIZE, os.environ[_POOL_SIZE])
                else:
                    os.unsetenv(_POOL_SIZE)
        return client.devices()[0]
    return jax.devices("cpu")[0]


def lowering_platform(device: jax.Device) -> str:
    """The platform as `jax.export` names it, which for a GPU is its maker's."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def gpu_options(asked: GpuOptions) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if asked.loops_in_graphs:
        options["xla_gpu_enable_command_buffer"] = ",".join(_IN_GRAPHS)
    if asked.reproducible:
        options["xla_gpu_exclude_nondeterministic_ops"] = True
        # Its timings may choose other kernels in each process.
        options["xla_gpu_autotune_level"] = 0
    return options


def compile_for_gpu(lowered: jax.stages.Lowered, asked: GpuOptions) -> jax.stages.Compiled:
    """The user chose these options, so unlike a CPU's, none is dropped if XLA refuses it."""
    return lowered.compile(gpu_options(asked))


def compile_with(lowered: jax.stages.Lowered, options: Mapping[str, Any]) -> jax.stages.Compiled:
    """Compile with XLA's `options`. One that XLA refuses is reported, and the others are kept."""
    options = {name: value for name, value in options.items() if name not in _refused_options}
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if not options:
            raise
        refused = [name for name in options if name in str(error)] or list(options)
    # An error that the options did not cause comes up again here.
    compiled = compile_with(lowered, {k: v for k, v in options.items() if k not in refused})
    _refused_options.update(refused)
    detail = f"it refuses {', '.join(refused)}"
    fallbacks.report(f"Compiling or training may be slower. {_changed(detail)}")
    return compiled


def lower_for_several_devices(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """Lowers a program for Shardy, XLA's partitioner.

    Philox's random numbers are made with `mulhi`, which Shardy fails on up to JAX 0.11.2 at least.
    Here that is written as plain arithmetic, so the numbers are those of one device.
    """
    with or_fall_back("A program that draws random numbers may not compile for several devices."):
        from jax._src.interpreters import mlir
        from jax._src.lax.lax import mulhi_p

        rules: Any = ((mulhi_p, mlir.lower_fun(high_word_of_product, multiple_results=False)),)
        return traced.lower(
            _private_parameters=mlir.LoweringParameters(override_lowering_rules=rules)
        )
    return traced.lower()


def high_word_of_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """The upper 32 bits of the product of two uint32, by long multiplication of their halves."""
    assert left.dtype == right.dtype == "uint32"
    left_high, left_low, right_high, right_low = (
        half for word in (left, right) for half in (word >> 16, word & 0xFFFF)
    )
    middle = left_high * right_low + (left_low * right_low >> 16)
    other_middle = left_low * right_high + (middle & 0xFFFF)
    return left_high * right_high + (middle >> 16) + (other_middle >> 16)


def use_address_for_collectives(address: str) -> None:
    """Has Gloo, which sums between CPUs, listen on this address. Call it before JAX has started.

    By itself Gloo looks the host's name up, which on many systems gives a loopback address.
    """
    with or_fall_back("Learners on CPUs need their hosts' names to resolve to outside addresses."):
        from jax._src import distributed, xla_bridge
        from jaxlib import _jax

        make_client, make_collectives = xla_bridge.make_cpu_client, _jax.make_gloo_tcp_collectives

        def make() -> Any:
            client: Any = distributed.global_state.client
            return make_client(make_collectives(client, hostname=address))

        xla_bridge.register_backend_factory("cpu", make, priority=0, fail_quietly=False)


def use_program_store(folder: Path, store: Any) -> None:
    """Make JAX keep compiled programs in `store`, an object with `get` and `put`."""
    with or_fall_back("Compiled programs are not cached, so every run compiles again."):
        from jax._src import compilation_cache

        compilation_cache.reset_cache()
        # Reading it first finds a rename, which assigning to it would not.
        _ = compilation_cache._cache
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache._cache = store
        jax.config.update("jax_compilation_cache_dir", str(folder))


def is_variable(atom: Jaxpr) -> bool:
    """Whether an operand in a jaxpr is a variable. If not, it is a literal, which has a `val`."""
    return not hasattr(atom, "val")


def inner_jaxprs(equation: Jaxpr) -> Iterator[Jaxpr]:
    """The bodies of a loop, a branch or a call."""
    from jax.extend import core

    return core.jaxprs_in_params(equation.params)


def define_primitive(
    name: str,
    *,
    plain: Callable[..., Sequence[jax.Array]],
    on_cpu: Callable[..., Sequence[jax.Array]],
    shapes: Callable[..., Sequence[tuple[int, ...]]],
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[jax.Array]]],
    transpose: Callable[..., Sequence[jax.Array | None]],
    batch: Callable[..., tuple[Sequence[jax.Array], Sequence[int | None]]],
) -> Callable[..., list[jax.Array]]:
    """Register a primitive with several results, and return the function that applies it.

    Every rule also takes the primitive's parameters as keywords, and sees only public types.

    Args:
        name: What the primitive is called in a jaxpr.
        plain: From arrays to results, in plain JAX.
        on_cpu: The same, for a program that is compiled for a CPU.
        shapes: From the inputs' shapes to the results'. Those have the first input's dtype.
        jvp: From primals and tangents to those of the results. A zero tangent is None.
        transpose: From the cotangents and the inputs, of which the linear ones are
            `jax.ShapeDtypeStruct`s, to the cotangents of the linear ones.
        batch: From arrays and their batch axes to results and theirs.

    Raises:
        UnavailableError: JAX has changed how primitives are defined.
    """

    def abstract_rule(*inputs: jax.ShapeDtypeStruct, **params: object) -> list[object]:
        found = shapes(*(x.shape for x in inputs), **params)
        return [ShapedArray(shape, inputs[0].dtype) for shape in found]

    def jvp_rule(
        primals: Sequence[jax.Array], tangents: Sequence[object], **params: object
    ) -> tuple[object, object]:
        return jvp(primals, [None if isinstance(x, Zero) else x for x in tangents], **params)

    def transpose_rule(
        cotangents: Sequence[object], *inputs: Any, **params: object
    ) -> list[jax.Array | None]:
        linear = list(map(is_undefined_primal, inputs))
        given = [
            jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if unknown else x
            for x, unknown in zip(inputs, linear, strict=True)
        ]
        found = iter(transpose(list(map(instantiate_zeros, cotangents)), *given, **params))
        return [next(found) if unknown else None for unknown in linear]

    def batch_rule(
        _: object, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: object
    ) -> tuple[object, object]:
        return batch(arrays, axes, **params)

    with relied_on():
        # The rules' names are imported here too, so that a missing one fails before any tracing.
        from jax.core import ShapedArray
        from jax.extend.core import Primitive
        from jax.interpreters import ad, batching, mlir
        from jax.interpreters.ad import Zero, instantiate_zeros, is_undefined_primal

        primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(plain)
        primitive.def_abstract_eval(abstract_rule)
        ad.primitive_jvps[primitive] = jvp_rule
        ad.primitive_transposes[primitive] = transpose_rule
        batching.fancy_primitive_batchers[primitive] = batch_rule
        mlir.register_lowering(primitive, mlir.lower_fun(plain))
        mlir.register_lowering(primitive, mlir.lower_fun(on_cpu), platform="cpu")
    return primitive.bind
