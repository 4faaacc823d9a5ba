"""Replay in a checkpoint. Only the rows that hold data are stored."""

from typing import Any

import jax
import numpy as np

from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.data import storage
from fulltilt.data.dataset import Dataset
from fulltilt.data.log import Log
from fulltilt.replay import images
from fulltilt.replay.ring import Ring, Rows
from fulltilt.runs import trees
from fulltilt.runs.files import Arrays

PREFIX = "replay"


def to_arrays(ring: Ring) -> Arrays:
    rows = jax.tree.map(lambda column: np.asarray(column)[: int(ring.filled)], ring.rows)
    return trees.to_arrays(ring._replace(rows=rows), PREFIX)


def from_arrays(shapes: Ring, arrays: Arrays) -> Ring:
    ring = _read(shapes.rows, arrays, shapes.priorities)
    spare = len(shapes.rows.reward) - int(ring.filled)

    def pad(column: np.ndarray) -> np.ndarray:
        return np.pad(column, [(0, spare)] + [(0, 0)] * (column.ndim - 1)) if spare else column

    return ring._replace(rows=jax.tree.map(pad, ring.rows))


def to_dataset(task: Task, arrays: Arrays) -> Dataset:
    """Oldest first, one environment after another."""
    if not arrays.get(f"{PREFIX}.filled", 0):
        raise InputError("This run has no replay. Only off-policy runs in an environment keep one.")
    spec = task.observations
    shapes = Rows.like(spec, task.actions, *arrays[f"{PREFIX}.rows.reward"].shape)
    compressed = any(name.startswith(images.PREFIX) for name in arrays)
    stored = images.Images(spec, shapes.reward.shape[1])
    ring = _read(stored.referring(shapes) if compressed else shapes, arrays)
    rows = jax.tree.map(lambda column: np.roll(column, -ring.head, 0).swapaxes(0, 1), ring.rows)
    rows.truncated[:, -1] = True
    rows = jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:]), rows)
    if compressed:
        stored.restore(arrays)
        rows = stored.decoded(rows, lambda _, shape: storage.allocate(shape, np.uint8))
    log = Log(
        observations=spec.join(rows.observation),
        actions=task.actions.to_env(rows.action),
        rewards=rows.reward,
        terminations=rows.terminated,
        truncations=rows.truncated,
        next_observations=spec.join(rows.next_observation),
        observation_spec=spec,
        action_spec=task.actions,
    )
    return Dataset._of(log)


def _read(shapes: Rows, arrays: Arrays, priorities: Any = None) -> Ring:
    filled = int(arrays.get(f"{PREFIX}.filled", 0))
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((filled, *x.shape[1:]), x.dtype), shapes)
    counter: Any = jax.ShapeDtypeStruct((), np.int32)
    return trees.from_arrays(Ring(rows, counter, counter, priorities), arrays, PREFIX)
