"""How JAX is to use a GPU. This does not import JAX, since some must be set before it starts."""

import importlib.util
import logging
import os
from dataclasses import dataclass

from fulltilt.system import messages


@dataclass(frozen=True)
class GpuOptions:
    """How a run's programs are compiled for a GPU."""

    # Whether a whole loop is one CUDA graph. Otherwise the host launches each pass's graph.
    loops_in_graphs: bool = False
    # Whether to avoid every operation whose rounding can differ from one run to the next.
    reproducible: bool = False


def prepare() -> None:
    """Called when the package is imported, since the user's own code may be what starts JAX."""
    # By default each process would take 75% of a card at once, and a second would find no room.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    logging.getLogger("jax._src.xla_bridge").addFilter(_shorten_plugin_failure)


def is_installed() -> bool:
    """Whether JAX has its CUDA plugin, whether or not that finds a card."""
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def memory_share(processes: int) -> dict[str, str]:
    """The variables that hold each of several processes to its share of a card.

    Memory is planned against that limit. One that the user has set is kept.
    """
    if os.environ.keys() & {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"}:
        return {}
    # The rest is for each process's CUDA context and libraries.
    return {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{0.75 / processes:.4f}"}


def _shorten_plugin_failure(record: logging.LogRecord) -> bool:
    """With no GPU, JAX's CUDA plugin logs a traceback and goes on. One line says as much."""
    if not (record.exc_info and "xla_cuda" in record.getMessage()):
        return True
    cause = str(record.exc_info[1]).strip().partition("\n")[0].rpartition(" failed: ")[2]
    messages.warn(
        f"JAX's CUDA build finds no usable GPU, so the CPU is used ({cause.rstrip('.')}). "
        "JAX_PLATFORMS=cpu hides this line."
    )
    return False
