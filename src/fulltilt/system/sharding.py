"""Spreading a batch over the devices that an update is being compiled for."""

import contextvars
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fulltilt.core.context import Scope, holding

AXIS = "batch"

_mesh = contextvars.ContextVar[Mesh | None]("mesh", default=None)


def over(mesh: Mesh | None) -> Scope:
    return holding(_mesh, mesh)


def shard(batch: Any, axis: int = 0) -> Any:
    """The same values. Each device works on its share of them, and the compiler sums gradients."""
    if (mesh := _mesh.get()) is None:
        return batch
    shares = NamedSharding(mesh, PartitionSpec(*[None] * axis, AXIS))
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, shares) if x.shape[axis] >= mesh.size else x,
        batch,
    )


def device_count() -> int:
    mesh = _mesh.get()
    return mesh.size if mesh else 1
