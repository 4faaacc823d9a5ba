"""Counting the FLOPs of matrix products and convolutions, a multiply-add as two.

XLA's own count takes the body of any loop once, so this one reads the traced program. What a
program leaves to native kernels is not counted.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fulltilt.engine.program import Program
from fulltilt.kernels.operation import PRIMITIVE_NAME
from fulltilt.system import jax_internals, trace_cache


def of_stage(program: Program, index: int) -> float:
    """The FLOPs of one call. With `gradient_steps_for`, that is one gradient step."""
    step = functools.partial(program.step, index, seed=np.uint32(0), counter=0)
    return trace_cache.remembered(
        program.identity("flops", index),
        lambda: count(step, program.state_shapes, program.batch_shapes(index)),
    )


def of_learning(program: Program, iterations: int) -> float:
    """The FLOPs of learning, in so many iterations from the start of a run."""
    schedule, total = program.schedule, 0.0
    for index, stage in enumerate(schedule.stages):
        times = schedule.updates_by if stage.gradient_steps_for else schedule.calls_by
        total += times(stage, iterations) * of_stage(program, index)
    return total


def of_acting(program: Program) -> float:
    """The FLOPs of acting, in one step of every environment."""
    row = program.row_shapes(program.schedule.plan.num_envs)
    policy, key = program.algo.policy(program.state_shapes), jax.random.key(0)
    return count(program.act, policy, row.memory, row.step, np.int32(0), key, branches=max)


def of_run(program: Program, steps: int) -> float:
    schedule = program.schedule
    iterations = schedule.iterations_for(steps)
    # A search has nothing to search with before the first update, and is skipped until then.
    acted = (iterations - schedule.plan.expensive_acting) * schedule.steps_per_iteration
    acted = 0 if schedule.offline else max(0, acted - schedule.plan.random_steps)
    acting = of_acting(program) * acted / schedule.plan.num_envs if acted else 0
    return of_learning(program, iterations) + acting


def count(function: Callable, *examples: Any, branches: Callable = statistics.mean) -> float:
    """A function's FLOPs.

    A loop of unknown length counts once. The mean of `branches` suits a delayed actor.
    """
    traced = jax.make_jaxpr(function)(*examples)
    with jax_internals.relied_on():
        return _within(traced.jaxpr, branches)


def _within(jaxpr: jax_internals.Jaxpr, branches: Callable) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            variables = [*equation.invars, *equation.outvars]
            left, right, result = (x.aval.shape for x in variables)
            if name == "dot_general":
                terms = math.prod(left[axis] for axis in params["dimension_numbers"][0][0])
            else:
                terms = math.prod(right) // right[params["dimension_numbers"].rhs_spec[0]]
            total += 2 * terms * math.prod(result)
        elif name == PRIMITIVE_NAME and not params["operation"].is_native:
            total += count(params["operation"].plain, *(x.aval for x in equation.invars))
        elif inner := [_within(x, branches) for x in jax_internals.inner_jaxprs(equation)]:
            total += branches(inner) if name == "cond" else sum(inner) * params.get("length", 1)
    return total
