"""Operations whose gradient is native too.

JAX makes a gradient by transposing a tangent. So the tangent is an operation of its own, which is
plain if it is ever evaluated, and whose transpose is the native one.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array

from fulltilt.kernels.operation import Operation, Shape

Tangents = Sequence[Array | None]


class Differentiable(Operation):
    """An operation with one output and a native gradient.

    Its residuals are its inputs, and then the outputs of `saving_residuals`.
    """

    @abstractmethod
    def saving_residuals(self, has_tangent: Sequence[bool]) -> Operation | None:
        """The operation that also returns what its gradient needs, or None if none is native."""

    @abstractmethod
    def tangent(self, residuals: Sequence[Array], tangents: Tangents) -> Array:
        """The output's tangent, in plain JAX."""

    @abstractmethod
    def gradients(
        self, residuals: Sequence[Array], has_tangent: Sequence[bool], cotangent: Array
    ) -> Tangents:
        """The gradient in each input. Where an input has no tangent, it may be None."""

    def jvp(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Any, Any]:
        has_tangent = tuple(x is not None for x in tangents)
        if (saving_residuals := self.saving_residuals(has_tangent)) is None:
            return super().jvp(primals, tangents)
        kept = saving_residuals(*primals)
        given = (x for x in tangents if x is not None)
        return kept[-1:], _Tangent(self, has_tangent)(*primals, *kept, *given)


@dataclass(frozen=True)
class _Tangent(Operation):
    operation: Differentiable
    has_tangent: tuple[bool, ...]

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [inputs[-sum(self.has_tangent) - 1]]

    def plain(self, *arrays: Array) -> list[Array]:
        residuals, given = arrays[: -sum(self.has_tangent)], iter(arrays[-sum(self.has_tangent) :])
        return [
            self.operation.tangent(
                residuals, [next(given) if x else None for x in self.has_tangent]
            )
        ]

    def transpose(self, cotangents: list[Array], *inputs: Any) -> Sequence[Array]:
        count = sum(self.has_tangent)
        if sum(isinstance(x, jax.ShapeDtypeStruct) for x in inputs[-count:]) < count:
            return super().transpose(cotangents, *inputs)
        return _Gradient(self)(*inputs[:-count], *cotangents)


@dataclass(frozen=True)
class _Gradient(Operation):
    tangent: _Tangent

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return self._with_tangents(inputs)

    def plain(self, *arrays: Array) -> list[Array]:
        *residuals, cotangent = arrays
        like = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._with_tangents(residuals))
        return list(Operation.transpose(self.tangent, [cotangent], *residuals, *like))

    def native(self, *arrays: Array) -> list[Array]:
        return self._with_tangents(
            self.tangent.operation.gradients(arrays[:-1], self.tangent.has_tangent, arrays[-1])
        )

    def _with_tangents(self, each_input: Sequence[Any]) -> list[Any]:
        return [
            x for x, varies in zip(each_input, self.tangent.has_tangent, strict=False) if varies
        ]
