"""How much of its run a script has done, from its library's counters or from its own loops."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Loops within loops are read until they count this finely.
_FINE_ENOUGH = 100
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
}


def fraction_done(frames: list[FrameType], is_own: Callable[[str], bool]) -> float | None:
    fraction, parts = 0.0, 1.0
    for frame in frames:
        read = _own_loops if is_own(frame.f_code.co_filename) else _library_loop
        for done, total in read(frame):
            parts *= total
            fraction += done / parts
            if parts >= _FINE_ENOUGH:
                return fraction
    return fraction if parts > 1 else None


def _library_loop(frame: FrameType) -> Iterator[tuple[float, float]]:
    library, name = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name
    with contextlib.suppress(KeyError, AttributeError):
        if library in ("stable_baselines3", "sb3_contrib", "sbx") and name == "learn":
            model = frame.f_locals["self"]
            before = model._num_timesteps_at_start
            yield model.num_timesteps - before, model._total_timesteps - before
        elif library == "d3rlpy" and name in ("fitter", "fit_online"):
            yield frame.f_locals["total_step"], frame.f_locals["n_steps"]
        elif library == "tianshou" and name == "run":
            trainer = frame.f_locals["self"]
            # Tianshou 2 renamed all of these.
            if hasattr(trainer, "params"):
                yield trainer._env_step, trainer.params.max_epochs * trainer.params.epoch_num_steps
            else:
                yield trainer.env_step, trainer.max_epoch * trainer.step_per_epoch


def _own_loops(frame: FrameType) -> Iterator[tuple[float, float]]:
    """For each loop around the frame's line that counts to a known end: its count, and that end."""
    names, line = {**frame.f_globals, **frame.f_locals}, frame.f_lineno
    for loop in _loops_in(frame.f_code.co_filename):
        if loop.lineno <= line <= (loop.end_lineno or 0):
            with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
                yield _count_of(loop, names)


def _count_of(loop: ast.For | ast.While, names: dict[str, Any]) -> tuple[float, float]:
    if isinstance(loop, ast.While):
        test = loop.test
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.Lt, ast.LtE)):
            return _number(test.left, names), _number(test.comparators[0], names)
        raise ValueError
    for call in ast.walk(loop.iter):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("range"):
            values = range(*(int(_number(argument, names)) for argument in call.args))
            return values.index(int(_number(loop.target, names))), len(values)
    raise ValueError


def _number(node: ast.expr, names: dict[str, Any]) -> float:
    return float(_value(node, names))


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    """Names, attributes and arithmetic alone, so that none of the script's functions is called."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.Attribute):
        return getattr(_value(node.value, names), node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return dict.__getitem__(_value(node.value, names), node.slice.value)
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_number(node.left, names), _number(node.right, names))
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "int":
        return _number(node.args[0], names)
    raise ValueError


@functools.cache
def _loops_in(file: str) -> list[ast.For | ast.While]:
    """Outer loops come before those inside them."""
    with contextlib.suppress(OSError, SyntaxError), open(file, "rb") as source:  # noqa: PTH123
        return [
            x for x in ast.walk(ast.parse(source.read())) if isinstance(x, (ast.For, ast.While))
        ]
    return []
