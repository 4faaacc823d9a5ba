"""Nearly all of the tests' time is tracing and compiling, which this makes cheaper."""

import gc
import os

import jax

from fulltilt.system import jax_internals

USUAL_OPTIONS = jax_internals.CPU_OPTIONS

# [batch] against [batch, 1] broadcasts in silence, the classic way for a critic not to learn.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 20, 20)
if (_FLAG := "--xla_cpu_parallel_codegen_split_count=1") not in os.getenv("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} {_FLAG}"


def compile_for(optimised=False, learns=False):
    """Most tests take a few steps, and would spend their time in the optimiser of XLA."""
    jax.config.update("jax_disable_most_optimizations", not (optimised or learns))
    hasty = jax_internals.OLDER_GENERATOR if learns else jax_internals.QUICK_CPU_OPTIONS
    jax_internals.CPU_OPTIONS = USUAL_OPTIONS if optimised else hasty
