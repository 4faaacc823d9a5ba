"""Spreading a batch over the devices that an update is being compiled for."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "batch"

_mesh = contextvars.ContextVar[Mesh | None]("mesh", default=None)


@contextlib.contextmanager
def over(mesh: Mesh | None) -> Iterator[None]:
    token = _mesh.set(mesh)
    try:
        yield
    finally:
        _mesh.reset(token)


def spread(batch: Any, axis: int = 0) -> Any:
    """The same values. Each device works on its share of them, and the compiler sums gradients."""
    if (mesh := _mesh.get()) is None:
        return batch
    shares = NamedSharding(mesh, PartitionSpec(*[None] * axis, AXIS))
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, shares) if x.shape[axis] >= mesh.size else x,
        batch,
    )


def devices() -> int:
    mesh = _mesh.get()
    return mesh.size if mesh else 1
