"""Calling the kernels, and the switch that tells networks to."""

import contextvars
import ctypes
import enum
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from fulltilt.core.context import Scope, holding
from fulltilt.kernels import building, operation
from fulltilt.system import jax_internals, processor

# The work that repays a further thread, in operations of a matrix product.
_WORK_OF_A_THREAD = 1_000_000
# With fewer, XLA's own code is as quick.
_FEWEST_WEIGHTS = 1_000

_loaded: dict[str, ctypes.CDLL] = {}
_loading = threading.Lock()


class Kernel(enum.IntEnum):
    CHAIN, CHAIN_GRADIENT, NOISY, NOISY_GRADIENT, ADAM, POLYAK, INTERLEAVE = range(7)


def is_ready(instructions: str) -> bool:
    """Whether the kernels can be loaded with no wait for a compiler."""
    return instructions in _loaded or building.is_built(instructions)


def load(instructions: str, announce: Callable[[], None] = lambda: None) -> str:
    """Loads the kernels. Returns the name that XLA knows them by, or raises `BuildError`."""
    target = f"fulltilt-{instructions}"
    with _loading:
        if instructions not in _loaded:
            _loaded[instructions] = _register(instructions, target, announce)
    # Threads beyond the cores would only take turns. The results are the same without them.
    _loaded[instructions].limit_helpers(ctypes.c_int64(processor.cores() - 1))
    return target


def _register(instructions: str, target: str, announce: Callable[[], None]) -> ctypes.CDLL:
    try:
        operation.primitive()
        library = building.load(instructions, announce)
        with jax_internals.relied_on():
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library.handler), platform="cpu")
    except jax_internals.UnavailableError as error:
        raise building.BuildError(str(error)) from error
    return library


@dataclass(frozen=True)
class Native:
    instructions: str
    threads: int

    def call(
        self,
        kernel: Kernel,
        work: float,
        settings: Sequence[int],
        inputs: Sequence[Array],
        outputs: Sequence[Sequence[int]],
        *,
        in_place: bool = False,
    ) -> list[Array]:
        """`outputs` are shapes. If `in_place`, they take the memory of the first inputs."""
        threads = max(1, min(self.threads, int(work // _WORK_OF_A_THREAD)))
        call = jax.ffi.ffi_call(
            load(self.instructions),
            [jax.ShapeDtypeStruct(shape, np.float32) for shape in outputs],
            input_output_aliases={i: i for i in range(len(outputs) * in_place)},
        )
        return list(call(*inputs, settings=np.array([kernel, threads, *settings], np.int64)))


_native = contextvars.ContextVar[Native | None]("native", default=None)


def using(native: Native | None) -> Scope:
    """A context in which networks are traced to call these kernels, or none."""
    return holding(_native, native)


def for_arrays(arrays: Sequence[Any]) -> Native | None:
    """The kernels in use, if they take these arrays and those hold enough values."""
    if (native := _native.get()) is None:
        return None
    taken = all(x.dtype == np.float32 and x.size for x in arrays)
    return native if taken and sum(x.size for x in arrays) >= _FEWEST_WEIGHTS else None
