"""Runs a small JAX function in NumPy, one step at a time.

Between two steps of a simulator the caches are cold, and a call into XLA then costs several times
as much as a small policy's FLOPs. So the function's jaxpr is split in two. What depends only on
the weights and the step's number, random draws above all, is compiled and computed ahead for many
steps. What depends on the step's own inputs is written out as straight NumPy code.
"""

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fulltilt.envs.interfaces import Shaped
from fulltilt.system import jax_internals

# Past this many operations, one call into XLA is the cheaper way.
MOST_OPERATIONS = 80

_UFUNCS = {
    **{name: name for name in ("add", "exp", "log", "log1p", "tanh", "sqrt", "square", "abs")},
    **{"sub": "subtract", "mul": "multiply", "neg": "negative", "max": "maximum", "min": "minimum"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"pow": "power", "eq": "equal", "ne": "not_equal"},
}
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class UntranslatableError(Exception):
    """The function uses an operation that has no NumPy form here. The message names it."""


class TooLongError(UntranslatableError):
    """The function has so many operations that NumPy would be the slower way."""


class Needs(enum.IntEnum):
    """What a value depends on. Each level may also depend on those before it."""

    WEIGHTS, COUNTER, INPUTS = range(3)


class Operand(NamedTuple):
    """A variable of the jaxpr, while it is translated."""

    needs: Needs
    # A JAX array or, for a value that needs the step's inputs, a variable's name.
    content: Any


class Split:
    """A function in two parts: `ahead`, for XLA, and `step`, in NumPy.

    Args:
        function: From (weights, counter, inputs) to a list of arrays. `counter` is a scalar, and
            the other two are lists of arrays.
        weights: Arrays or shapes like those that it will be given.
        inputs: Likewise.
        most_operations: A longer translation is refused. Every branch counts.
    """

    step: Callable[
        [Sequence[np.ndarray], Sequence[np.ndarray], int, Sequence[np.ndarray]], list[np.ndarray]
    ]

    def __init__(
        self,
        function: Callable,
        weights: list[Shaped],
        inputs: list[Shaped],
        most_operations: int = MOST_OPERATIONS,
    ) -> None:
        self._most_operations = most_operations
        counter = jax.ShapeDtypeStruct((), np.uint32)
        self._jaxpr = jax.make_jaxpr(function)(weights, counter, inputs)
        self._names = [f"x{i}" for i in range(len(inputs))]
        with jax_internals.relied_on():
            jax.eval_shape(self._translate, weights, counter)
        namespace: dict[str, Any] = {"np": np}
        # The text comes from the tables in this file and from shapes, and from nothing else.
        exec(self.source, namespace)
        self.step = namespace["step"]

    def ahead(
        self, weights: list[jax.Array], counters: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The values that need no inputs: `fixed` ones, and ones `varying` with each counter.

        They are for `step(fixed, varying, index into counters, inputs)`.
        """
        return jax.vmap(self._translate, in_axes=(None, 0), out_axes=(None, 0))(weights, counters)

    def _translate(
        self, weights: list[jax.Array], counter: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        writer = _Writer()
        arguments = [Operand(Needs.WEIGHTS, weight) for weight in weights]
        arguments += [
            Operand(Needs.COUNTER, counter),
            *(Operand(Needs.INPUTS, x) for x in self._names),
        ]
        results = ", ".join(map(writer.name, writer.run(self._jaxpr, arguments)))
        if len(writer.lines) > self._most_operations:
            raise TooLongError(f"{len(writer.lines)} operations")
        body = [f"[{', '.join(self._names)}] = inputs", *writer.lines, f"return [{results}]"]
        self.source = "\n    ".join(["def step(fixed, varying, t, inputs):", *body])
        return writer.fixed, writer.varying


class _Writer:
    """Walks a jaxpr. It computes what needs no inputs, and writes NumPy source for the rest."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.fixed: list[Any] = []
        self.varying: list[Any] = []
        self._numbers, self._indent = itertools.count(), ""

    def name(self, value: Operand) -> str:
        """How the NumPy code refers to a value."""
        if value.needs == Needs.INPUTS:
            return value.content
        if jnp.issubdtype(jnp.result_type(value.content), jax.dtypes.extended):
            raise UntranslatableError("a random draw that depends on the inputs")
        if value.needs == Needs.WEIGHTS:
            self.fixed.append(value.content)
            return f"fixed[{len(self.fixed) - 1}]"
        self.varying.append(value.content)
        return f"varying[{len(self.varying) - 1}][t]"

    def run(self, closed: jax_internals.Jaxpr, arguments: Sequence[Operand]) -> list[Operand]:
        jaxpr, constants = closed.jaxpr, [Operand(Needs.WEIGHTS, c) for c in closed.consts]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: jax_internals.Jaxpr) -> Operand:
            if jax_internals.is_variable(atom):
                return known[atom]
            return Operand(Needs.WEIGHTS, np.asarray(atom.val, atom.aval.dtype))

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: jax_internals.Jaxpr, operands: list[Operand]) -> list[Operand]:
        primitive, params = equation.primitive, equation.params
        needs = max((operand.needs for operand in operands), default=Needs.WEIGHTS)
        if primitive.name in _CALLS:
            return self.run(params[_CALLS[primitive.name]], operands)
        if "call_jaxpr" in params:
            raise UntranslatableError(primitive.name)
        if needs != Needs.INPUTS:
            results = primitive.bind(*(operand.content for operand in operands), **params)
            return [
                Operand(needs, r) for r in (results if primitive.multiple_results else [results])
            ]
        names = [f"v{next(self._numbers)}" for _ in equation.outvars]
        if primitive.name == "cond":
            self._branch(params["branches"], self.name(operands[0]), operands[1:], names)
        else:
            self._emit(f"{', '.join(names)} = {_expression(equation, *map(self.name, operands))}")
        return [Operand(Needs.INPUTS, name) for name in names]

    def _branch(
        self,
        branches: Sequence[jax_internals.Jaxpr],
        index: str,
        operands: list[Operand],
        names: list[str],
    ) -> None:
        outer = self._indent
        for number, branch in enumerate(branches):
            self._emit(f"{'elif' if number else 'if'} {index} == {number}:")
            self._indent = outer + "    "
            results = ", ".join(map(self.name, self.run(branch, operands)))
            self._emit(f"[{', '.join(names)}] = [{results}]")
            self._indent = outer

    def _emit(self, line: str) -> None:
        self.lines.append(self._indent + line)


def _expression(equation: jax_internals.Jaxpr, x: str, *rest: str) -> str:
    """NumPy source for one equation, whose operands have the names `x` and `rest`."""
    name, params = equation.primitive.name, equation.params
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    if after.dtype.kind not in "biuf":
        raise UntranslatableError(f"{name} in {after.dtype}")
    match name:
        case _ if name in _UFUNCS:
            return f"np.{_UFUNCS[name]}({', '.join([x, *rest])})"
        case "div" if after.dtype.kind == "f":
            return f"{x} / {rest[0]}"
        case "logistic":
            return f"1 / (1 + np.exp(-{x}))"
        case "stop_gradient" | "copy":
            return x
        case "select_n" if len(rest) == 2:
            return f"np.where({x}, {rest[1]}, {rest[0]})"
        case "convert_element_type":
            return f"{x}.astype('{after.dtype}')"
        case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
            return f"{x}.reshape({after.shape})"
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], before.shape, strict=True))
            shaped = f"{x}.reshape({tuple(sizes.get(axis, 1) for axis in range(after.ndim))})"
            same_size = before.size == after.size
            return shaped if same_size else f"np.broadcast_to({shaped}, {after.shape})"
        case "slice" if params["strides"] is None:
            edges = zip(params["start_indices"], params["limit_indices"], strict=True)
            return f"{x}[{', '.join(f'{start}:{end}' for start, end in edges)}]"
        case "split":
            cuts = itertools.pairwise([0, *itertools.accumulate(params["sizes"])])
            return ", ".join(f"{x}[{':, ' * params['axis']}{start}:{end}]" for start, end in cuts)
        case "concatenate":
            return f"np.concatenate([{', '.join([x, *rest])}], {params['dimension']})"
        case "stack":
            return f"np.stack([{', '.join([x, *rest])}], {params['axis']})"
        case "reduce_sum":
            return f"{x}.sum({tuple(params['axes'])}, '{after.dtype}')"
        case "reduce_max":
            return f"{x}.max({tuple(params['axes'])})"
        case "cumsum" if not params["reverse"]:
            return f"{x}.cumsum({params['axis']}, '{after.dtype}')"
        case "argmax":
            return f"{x}.argmax({params['axes'][0]}).astype('{after.dtype}')"
        case "dot_general" if all(v.aval.ndim == 2 for v in (*equation.invars, *equation.outvars)):
            (left, right), batch = params["dimension_numbers"]
            if not any(batch) and before.dtype == after.dtype == equation.invars[1].aval.dtype:
                first = x if left[0] == 1 else f"{x}.T"
                second = rest[0] if right[0] == 0 else f"{rest[0]}.T"
                return f"{first}.dot({second})"
    raise UntranslatableError(name)
