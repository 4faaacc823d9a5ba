"""Nearly all of the tests' time is tracing and compiling, which this makes cheaper."""

import gc
import os

import jax

from fulltilt.engine import backend

USUAL_OPTIONS = backend._CPU_OPTIONS

# [batch] against [batch, 1] broadcasts in silence, the classic way for a critic not to learn.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 20, 20)
if (_FLAG := "--xla_cpu_parallel_codegen_split_count=1") not in os.getenv("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} {_FLAG}"
# With a limit, JAX looks at every entry each time that it adds one.
backend._CACHE_BYTES = -1
backend.drop_unfinished_programs = lambda compiled: None


def compile_for(optimised=False, learns=False):
    """Most tests take a few steps, and would spend their time in the optimiser of XLA."""
    jax.config.update("jax_disable_most_optimizations", not (optimised or learns))
    # XLA's older code generator takes half the time.
    hasty = {"xla_cpu_use_fusion_emitters": False} if learns else backend._HASTY_OPTIONS
    backend._CPU_OPTIONS = USUAL_OPTIONS if optimised else hasty
