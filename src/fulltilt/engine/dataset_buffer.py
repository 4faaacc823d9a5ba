"""A dataset as the engine reads it: a full ring on the host, and batches drawn from that."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fulltilt.core.algorithm import FromEpisodes, FromReplay
from fulltilt.data import episodes
from fulltilt.data.dataset import Dataset
from fulltilt.engine.program import Program
from fulltilt.engine.rng import sampling_key
from fulltilt.maths.returns import returns_to_go
from fulltilt.replay import sampling
from fulltilt.replay.ring import Ring, Rows
from fulltilt.system import backend, trees

_CHUNK_BYTES, _CHUNK_UPDATES = 32_000_000, 64


def ring_of(data: Dataset, program: Program) -> Ring:
    """Observations are not copied, so those on disk stay there."""
    split, ended = data.observation_spec.split, data._ended
    rows = Rows(
        split(data.observations),
        program.task.actions.from_env(data.actions),
        data.rewards,
        data.terminations,
        data.truncations,
        split(data.next_observations),
    )
    for stage in _stages(program):
        if stage.return_to_go:
            returns = jax.jit(functools.partial(returns_to_go, gamma=stage.gamma))
            rows = rows._replace(return_to_go=np.asarray(returns(data.rewards, ended)))
        if isinstance(stage, FromEpisodes):
            rows = rows._replace(time=episodes.times(ended).astype(np.int32))
    counters: Any = (np.int32(0), np.int32(len(data)))
    return Ring(jax.tree.map(lambda column: column[:, None], rows), *counters)


def _stages(program: Program) -> list[FromReplay]:
    return [stage for stage in program.schedule.plan.stages if isinstance(stage, FromReplay)]


class Chunks:
    """The batches of `length` consecutive iterations, gathered on the host."""

    def __init__(self, program: Program, ring: Ring, most: int = _CHUNK_UPDATES) -> None:
        self._program, self._rows, self._stages = program, ring.rows, _stages(program)
        one = jax.eval_shape(lambda x: self._gather(x.rows, self._one(x, np.uint32(0), 0)), ring)
        self.length = max(1, min(most, _CHUNK_BYTES // trees.size_in_bytes(one)))
        self.shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.length, *x.shape), x.dtype), one
        )
        device, rows = backend.cpu(1, "sampling"), ring.rows
        light = Rows((), None, rows.reward, rows.terminated, rows.truncated, ())
        self._light = backend.place(ring._replace(rows=light), device)
        self._pick = backend.compile_for(
            device, self._picks, self._light, np.uint32(0), np.int32(0)
        )

    def __call__(self, seed: int, number: int) -> list[Any]:
        picks = self._pick(self._light, np.uint32(seed), np.int32(number * self.length))
        return self._gather(self._rows, jax.device_get(picks))

    def _gather(self, rows: Rows, picks: list[sampling.Picks]) -> list[Any]:
        return [sampling.gather(rows, *pair) for pair in zip(picks, self._stages, strict=True)]

    def _picks(self, ring: Ring, seed: Array, first: Array) -> list[sampling.Picks]:
        return jax.lax.map(lambda i: self._one(ring, seed, i), first + jnp.arange(self.length))

    def _one(self, ring: Ring, seed: Any, iteration: Any) -> list[sampling.Picks]:
        """What each stage would sample from the dataset if that were on the device."""
        history = self._program.schedule.plan.history
        return [
            sampling.pick(ring, x, history, x.batch_size, sampling_key(seed, index, iteration))
            for index, x in enumerate(self._stages)
        ]
