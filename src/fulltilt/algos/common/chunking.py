"""Cutting work into chunks of a bounded size."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from fulltilt.extend import compiling_for_gpu


def largest_divisor(count: int, most: int) -> int:
    """The largest divisor of `count` that is at most `most`, and at least 1."""
    return max(n for n in range(1, max(1, min(count, most)) + 1) if count % n == 0)


def chunked_vmap(function: Callable[[Any], Any], rows: PyTree, at_once: int) -> Any:
    """What `vmap` gives, with no more than `at_once` rows worked on together."""
    count = len(jax.tree.leaves(rows)[0])
    size = largest_divisor(count, at_once)
    if size == count:
        return jax.vmap(function)(rows)
    return jax.lax.map(function, rows, batch_size=size if size > 1 else None)


def values_at_once() -> int:
    """How many of a layer's outputs fit a CPU's cache, or leave an accelerator's memory free."""
    return 2**26 if compiling_for_gpu() else 2**17
