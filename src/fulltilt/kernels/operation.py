"""One primitive of JAX for all kernels.

An operation is written twice: in plain JAX, and as a call of native code. The plain one stands in
wherever the other cannot: on an accelerator, under `vmap`, and for further derivatives.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array

from fulltilt.system import jax_internals
from fulltilt.system.once import once_per_process

PRIMITIVE_NAME = "fulltilt_kernel"

Shape = tuple[int, ...]


class Operation(ABC):
    """A kernel, as JAX sees it. It is hashable, and all its arrays are float32."""

    def __call__(self, *arrays: Array) -> list[Array]:
        return primitive()(*arrays, operation=self)

    @abstractmethod
    def shapes(self, *inputs: Shape) -> Sequence[Shape]: ...

    @abstractmethod
    def plain(self, *arrays: Array) -> list[Array]: ...

    def native(self, *arrays: Array) -> list[Array]:
        return self.plain(*arrays)

    @property
    def is_native(self) -> bool:
        return type(self).native is not Operation.native

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[Any, Any]:
        """The outputs and their tangents. A tangent that is None is zero."""
        varying = [i for i, tangent in enumerate(tangents) if tangent is not None]
        given = ([primals[i] for i in varying], [tangents[i] for i in varying])
        return jax.jvp(self._of_some(primals, varying), *given)

    def transpose(self, cotangents: list[Array], *inputs: Any) -> Sequence[Array]:
        """The cotangents of the inputs that are given as shapes, in which it must be linear."""
        linear = [i for i, x in enumerate(inputs) if isinstance(x, jax.ShapeDtypeStruct)]
        pull = jax.linear_transpose(self._of_some(inputs, linear), *(inputs[i] for i in linear))
        return pull(cotangents)

    def batched(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
        """The operation under `vmap`. The outputs have the batch as their first axis."""
        return jax.vmap(self.plain, tuple(axes))(*arrays)

    def _of_some(self, inputs: Sequence[Any], places: list[int]) -> Callable[..., list[Array]]:
        def function(*some: Array) -> list[Array]:
            given = dict(zip(places, some, strict=True))
            return self.plain(*(given.get(i, x) for i, x in enumerate(inputs)))

        return function


def _batch(arrays: Any, axes: Any, *, operation: Operation) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        outputs = operation(*arrays)
        return outputs, [None] * len(outputs)
    outputs = operation.batched(arrays, axes)
    return outputs, [0] * len(outputs)


@once_per_process
def primitive() -> Callable[..., list[Array]]:
    """The function that applies an operation. A run without kernels never registers it."""
    return jax_internals.define_primitive(
        PRIMITIVE_NAME,
        plain=lambda *arrays, operation: operation.plain(*arrays),
        on_cpu=lambda *arrays, operation: operation.native(*arrays),
        shapes=lambda *shapes, operation: operation.shapes(*shapes),
        jvp=lambda primals, tangents, operation: operation.jvp(primals, tangents),
        transpose=lambda *given, operation: operation.transpose(*given),
        batch=_batch,
    )
