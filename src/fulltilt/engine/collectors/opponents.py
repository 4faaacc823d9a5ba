"""The pool of earlier policies that self-play draws its opponents from."""

import math

from fulltilt.engine.program import Program

POOL_SIZE = 16


def iterations_between_copies(program: Program) -> int:
    """So that the pool spans the planned run, from the untrained policy on.

    Old, weak opponents keep a policy ready for positions that it no longer meets against itself.
    """
    return math.ceil(program.schedule.iterations_for(program.task.steps) / POOL_SIZE)
