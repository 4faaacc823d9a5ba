"""One primitive of JAX for all kernels.

An operation is written twice: in plain JAX, and as a call of native code. The plain one stands in
wherever the other cannot: on an accelerator, under `vmap`, and for further derivatives.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

PRIMITIVE = Primitive("fulltilt_kernel")
PRIMITIVE.multiple_results = True

Shape = tuple[int, ...]


class Operation(ABC):
    """It is hashable, and all its arrays are float32."""

    def __call__(self, *arrays: Array) -> list[Array]:
        return PRIMITIVE.bind(*arrays, operation=self)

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
        """A tangent that is None is zero."""
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        given = ([primals[i] for i in moving], [tangents[i] for i in moving])
        return jax.jvp(self._of_some(primals, moving), *given)

    def transpose(self, cotangents: list[Array], *inputs: Any) -> Sequence[Array]:
        """It is linear in the inputs that are only shapes. Returns their cotangents."""
        linear = [i for i, x in enumerate(inputs) if isinstance(x, jax.ShapeDtypeStruct)]
        pull = jax.linear_transpose(self._of_some(inputs, linear), *(inputs[i] for i in linear))
        return pull(cotangents)

    def batched(self, arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
        """The outputs have the batch as their first axis."""
        return jax.vmap(self.plain, tuple(axes))(*arrays)

    def _of_some(self, inputs: Sequence[Any], places: list[int]) -> Callable[..., list[Array]]:
        def function(*some: Array) -> list[Array]:
            given = dict(zip(places, some, strict=True))
            return self.plain(*(given.get(i, x) for i, x in enumerate(inputs)))

        return function


def _abstract(*inputs: Any, operation: Operation) -> list[Any]:
    shapes = operation.shapes(*(x.shape for x in inputs))
    return [jax.core.ShapedArray(shape, inputs[0].dtype) for shape in shapes]


def _jvp(primals: Any, tangents: Any, *, operation: Operation) -> tuple[Any, Any]:
    return operation.jvp(primals, [None if isinstance(x, ad.Zero) else x for x in tangents])


def _transpose(cotangents: Any, *inputs: Any, operation: Operation) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, inputs))
    given = [
        jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) if unknown else x
        for x, unknown in zip(inputs, linear, strict=True)
    ]
    found = iter(operation.transpose(list(map(ad.instantiate_zeros, cotangents)), *given))
    return [next(found) if unknown else None for unknown in linear]


def _batch(_: Any, arrays: Any, axes: Any, *, operation: Operation) -> tuple[Any, Any]:
    if all(axis is None for axis in axes):
        outputs = operation(*arrays)
        return outputs, [None] * len(outputs)
    outputs = operation.batched(arrays, axes)
    return outputs, [0] * len(outputs)


PRIMITIVE.def_impl(lambda *arrays, operation: operation.plain(*arrays))
PRIMITIVE.def_abstract_eval(_abstract)
ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.fancy_primitive_batchers[PRIMITIVE] = _batch
mlir.register_lowering(PRIMITIVE, mlir.lower_fun(lambda *x, operation: operation.plain(*x)))
mlir.register_lowering(
    PRIMITIVE, mlir.lower_fun(lambda *x, operation: operation.native(*x)), platform="cpu"
)
