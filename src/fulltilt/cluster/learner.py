"""One host's part in learning, from packed unrolls or from a dataset.

With several hosts, each holds the whole state and runs the same program on its share of the batch.
"""

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, PyTree

from fulltilt.core.experience import Rollout
from fulltilt.engine.collectors.base import Weights
from fulltilt.engine.loops.fused import FusedLoop
from fulltilt.engine.program import LearnerState, Program
from fulltilt.profiling.clock import Clock
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.samplers.sequences import as_batch
from fulltilt.system import backend, sharding


class Batch(NamedTuple):
    """The work of one iteration of an on-policy plan, or of one update from replay."""

    packed: list[bytes]
    # `UnrollFormat.room_for` the whole batch, on which all hosts must agree.
    room: tuple[int, ...]
    # From replay: the priorities of the whole batch, and the number of the update.
    priorities: np.ndarray | None
    counter: int
    wants_policy: bool

    def share(self, rank: int, count: int) -> "Batch":
        size = len(self.packed) // count
        return self._replace(packed=self.packed[rank * size : (rank + 1) * size])


class Iterations(NamedTuple):
    """Work on a dataset."""

    first: int
    number: int


Work = Batch | Iterations


class Outcome(NamedTuple):
    priorities: np.ndarray | None = None
    policy: Weights | None = None


class Learner(ABC):
    """Carries out updates. Each call of `learn` replaces `state` and donates its old buffers."""

    state: LearnerState

    def __init__(self, program: Program, device: jax.Device | Sharding) -> None:
        self.program, self.device = program, device

    def prepare(self, work: Any) -> Any:
        """The part of the work that other threads can do ahead of time."""
        return work

    @abstractmethod
    def learn(self, prepared: Any) -> Outcome: ...


class DatasetLearner(Learner):
    """Each host has the whole dataset, and all draw the same batches."""

    def __init__(self, program: Program, device: Sharding, data: ReplayBuffer) -> None:
        super().__init__(program, device)
        self._loop = FusedLoop(program, device, Clock(), data, None)
        self._data: ReplayBuffer | None = backend.place(data, device)

    def learn(self, prepared: Iterations) -> Outcome:
        loop = self._loop
        loop.learner, loop.iteration = self.state._replace(data=self._data), prepared.first
        loop.advance(prepared.number)
        self.state = loop.learner._replace(data=None)
        self._data = loop.learner.data
        return Outcome()


class UnrollLearner(Learner):
    """The device is given each frame once, and stacks the images itself."""

    def __init__(self, program: Program, device: jax.Device | Sharding) -> None:
        super().__init__(program, device)
        self._layout, self._size = program.unroll_format(), batch_size(program)
        # For columns, whose second axis is the unroll, and for frames, whose first is.
        self._shardings: tuple[Any, Any] = (device, device)
        if (mesh := program.mesh) and self._size % mesh.size == 0:
            self._shardings = (
                NamedSharding(mesh, PartitionSpec(None, sharding.AXIS)),
                NamedSharding(mesh, PartitionSpec(sharding.AXIS)),
            )
        self._compiled = functools.cache(self._compile)
        self._compiled(self._layout.usual_room)

    def prepare(self, work: Batch) -> tuple[Batch, Any]:
        unrolls = self._layout.batch(list(map(self._layout.unpack, work.packed)), work.room)
        if self.program.mesh is None:
            return work, jax.device_put(unrolls, self.device)
        return work, tuple(
            jax.tree.map(functools.partial(jax.make_array_from_process_local_data, where), arrays)
            for where, arrays in zip(self._shardings, unrolls, strict=True)
        )

    def learn(self, prepared: tuple[Batch, Any]) -> Outcome:
        work, (columns, frames) = prepared
        drawn = backend.place((work.priorities, np.int32(work.counter)), self.device)
        self.state, (policy, priorities) = jax.block_until_ready(
            self._compiled(work.room)(self.state, columns, frames, drawn)
        )
        return Outcome(
            np.asarray(priorities[0]) if priorities else None,
            [np.asarray(leaf) for leaf in policy] if work.wants_policy else None,
        )

    def _step(
        self, learner: LearnerState, columns: Rollout, frames: PyTree, drawn: tuple[Any, Array]
    ) -> tuple[LearnerState, tuple[list[Array], list[Array]]]:
        program = self.program.with_coefficients(learner.coefficients)
        rollout, (priorities, counter), new = self._layout.stacked(columns, frames), drawn, []
        if priorities is None:
            learner = program.learn(learner, rollout)
        else:
            batch = as_batch(program.to_store(rollout), self._layout.burn_in, priorities)
            state, metrics, changed = program.step(0, learner.state, batch, learner.seed, counter)
            learner = learner._replace(state=state, totals=(learner.totals[0].add(metrics),))
            new = [priorities if changed is None else changed]
        # A real copy: the learner's own buffers are given away at its next call.
        policy = [jnp.copy(x) for x in jax.tree.leaves(program.algo.policy(learner.state))]
        return learner, (policy, new)

    def _compile(self, room: tuple[int, ...]) -> jax.stages.Compiled:
        program, layout, shapes = self.program, self._layout, self.program.learner_shapes
        priorities = np.zeros(self._size, np.float32) if program.schedule.plan.uses_replay else None
        policy = jax.tree.leaves(program.algo.policy(shapes.state))
        return backend.compile_for(
            self.device,
            self._step,
            shapes,
            layout.column_shapes(self._size, packed=True),
            layout.frame_shapes(self._size, room),
            (priorities, np.int32(0)),
            donate=True,
            identity=program.identity("unrolls"),
            like=(shapes, (policy, jax.tree.leaves(priorities))),
            gpu=program.gpu,
            in_shardings=(self.device, *self._shardings, self.device) if program.mesh else None,
        )


def batch_size(program: Program) -> int:
    """The unrolls in a `Batch`."""
    return program.schedule.stages[0].sampler.batch_size or program.schedule.width
