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
    """It has one output. `known` is its inputs, and then whatever `keeping` returns."""

    @abstractmethod
    def keeping(self, moving: Sequence[bool]) -> Operation | None:
        """The same, with what its gradient needs before its output. None if that is not native."""

    @abstractmethod
    def tangent(self, known: Sequence[Array], tangents: Tangents) -> Array:
        """In plain JAX."""

    @abstractmethod
    def gradients(
        self, known: Sequence[Array], moving: Sequence[bool], of_output: Array
    ) -> Tangents:
        """For each input. Those that are not `moving` may be None."""

    def jvp(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Any, Any]:
        moving = tuple(x is not None for x in tangents)
        if (keeping := self.keeping(moving)) is None:
            return super().jvp(primals, tangents)
        kept = keeping(*primals)
        given = (x for x in tangents if x is not None)
        return kept[-1:], _Tangent(self, moving)(*primals, *kept, *given)


@dataclass(frozen=True)
class _Tangent(Operation):
    of: Differentiable
    moving: tuple[bool, ...]

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [inputs[-sum(self.moving) - 1]]

    def plain(self, *arrays: Array) -> list[Array]:
        known, given = arrays[: -sum(self.moving)], iter(arrays[-sum(self.moving) :])
        return [self.of.tangent(known, [next(given) if x else None for x in self.moving])]

    def transpose(self, cotangents: list[Array], *inputs: Any) -> Sequence[Array]:
        count = sum(self.moving)
        if sum(isinstance(x, jax.ShapeDtypeStruct) for x in inputs[-count:]) < count:
            return super().transpose(cotangents, *inputs)
        return _Gradient(self)(*inputs[:-count], *cotangents)


@dataclass(frozen=True)
class _Gradient(Operation):
    of: _Tangent

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return self._moving(inputs)

    def plain(self, *arrays: Array) -> list[Array]:
        *known, of_output = arrays
        like = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._moving(known))
        return list(Operation.transpose(self.of, [of_output], *known, *like))

    def native(self, *arrays: Array) -> list[Array]:
        return self._moving(self.of.of.gradients(arrays[:-1], self.of.moving, arrays[-1]))

    def _moving(self, each_input: Sequence[Any]) -> list[Any]:
        return [x for x, moves in zip(each_input, self.of.moving, strict=False) if moves]
