"""Several runs in one program, vectorised with `jax.vmap`.

Each keeps a state of its own between blocks, so it logs, evaluates and saves as any run does. Only
replay, which is far larger, stays stacked and is written in place.
"""

import copy
import functools
import operator
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from fulltilt.core import settings
from fulltilt.engine.blocks import Length, compile_block
from fulltilt.engine.loops.base import BlockReport
from fulltilt.engine.loops.fused import Carried, FusedLoop
from fulltilt.replay import checkpoints
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.system import backend
from fulltilt.system.files import Arrays


class VmappedLoop(FusedLoop):
    """One run's fused loop, which leaves compiling and running to its `VmapBatch`."""

    _batch: "VmapBatch"

    def join(self, batch: "VmapBatch") -> None:
        """Becomes part of `batch`, which holds the one copy of any dataset from now on."""
        self._batch, self._data = batch, None

    def give_up_replay(self) -> Arrays:
        """The rows that replay holds, on the host. Its room on the device is freed."""
        replay, self.learner = self.learner.replay, self.learner._replace(replay=None)
        arrays = {} if replay is None else checkpoints.to_arrays(replay)
        return {name: array.copy() for name, array in arrays.items()}

    def snapshot(self) -> Arrays:
        replay = self._batch.replay_of(self)
        return super().snapshot() | ({} if replay is None else checkpoints.to_arrays(replay))

    @property
    def dataset(self) -> ReplayBuffer | None:
        """The run's dataset, until it joins a batch."""
        return self._data

    def dataset_checksum(self) -> list[int]:
        """Tells datasets apart. Their rows can depend on the seed, by validation, and on gamma."""
        return [zlib.crc32(np.ascontiguousarray(x).data) for x in jax.tree.leaves(self._data)]

    def advance(self, iterations: int) -> BlockReport:
        """The first run to call this advances the whole batch. The others only take its result."""
        if self.iteration == self._batch.iteration:
            with self.clock.phase("learner"):
                self._batch.advance(iterations)
        self.iteration = self._batch.iteration
        return self._reported(*self._batch.reports[self])

    def with_traced(self, values: dict[str, Array]) -> "VmappedLoop":
        """A copy of the loop for tracing, in which some settings are JAX values."""
        loop = copy.copy(self)
        loop.program = self.program.with_settings(values)
        if self.source:
            loop.source = copy.copy(self.source)
            loop.source.program = loop.program
        return loop

    def can_trace(self, name: str) -> bool:
        """Whether runs in one program may differ in a setting.

        A rate or a coefficient may differ. One that decides a shape or a Python branch may not.
        """

        def block(value: Array, carried: Carried) -> PyTree:
            return self.with_traced({name: value}).block(carried, jnp.int32(1))

        kinds = {field.name: field.kind for field in settings.fields(type(self.program.algo))}
        if kinds.get(name) is not float:
            return False
        try:
            jax.eval_shape(block, np.float32(0), self.carried_shapes)
        except (TypeError, ValueError):
            return False
        return True

    def _compile(self) -> None:
        """The batch compiles."""

    def _load_data(self) -> None:
        """The batch holds one copy for all."""


class VmapBatch:
    """Runs that are at the same iteration, and differ only in seed and in `traced` settings."""

    def __init__(self, loops: Sequence[VmappedLoop], traced: Sequence[str]) -> None:
        first = loops[0]
        self._loops, self.iteration = loops, first.iteration
        # Each run's totals after the latest block.
        self.reports: dict[VmappedLoop, PyTree] = {}
        values = {
            name: np.array([getattr(loop.program.algo, name) for loop in loops], np.float32)
            for name in traced
        }
        self._constants = backend.place((values, first.dataset), first.device)
        replays = [loop.give_up_replay() for loop in loops]
        compile_for = functools.partial(backend.compile_for, first.device)
        self._stack = compile_for(_stacked, self._carried())
        learners, worlds = jax.eval_shape(_stacked, self._carried())
        self._unstack = compile_for(self._unstacked, (learners, worlds))
        shapes = jax.eval_shape(_stacked, [first.shapes.replay] * len(loops))
        self.compiled_block = compile_block(
            first.program,
            first.device,
            self._block,
            (learners._replace(replay=shapes), worlds),
            self._constants,
        )
        self._replay = shapes and self._stacked_replay(shapes, replays)
        for loop in loops:
            loop.join(self)

    def advance(self, iterations: int) -> None:
        learners, worlds = self._stack(self._carried())
        (learners, worlds), reports = self.compiled_block(
            (learners._replace(replay=self._replay), worlds),
            self._constants,
            first=self.iteration,
            count=iterations,
        )
        self._replay, reports = learners.replay, jax.device_get(reports)
        carried = self._unstack((learners._replace(replay=None), worlds))
        for loop, (learner, world) in zip(self._loops, carried, strict=True):
            loop.learner, loop.world = learner, world
        self.reports = dict(zip(self._loops, self._unstacked(reports), strict=True))
        self.iteration += iterations

    def replay_of(self, loop: VmappedLoop) -> PyTree:
        """A copy of one run's replay, or None if it has none."""
        return jax.tree.map(operator.itemgetter(self._loops.index(loop)), self._replay)

    def _carried(self) -> list[Carried]:
        return [(loop.learner, loop.world) for loop in self._loops]

    def _unstacked(self, stacked: PyTree) -> list[PyTree]:
        return [jax.tree.map(operator.itemgetter(i), stacked) for i in range(len(self._loops))]

    def _stacked_replay(self, shapes: PyTree, replays: Sequence[Arrays]) -> PyTree:
        """One run's is written at a time, so there are never two copies of them all."""
        first = self._loops[0]
        compile_for = functools.partial(backend.compile_for, first.device, once=True)

        def written(stacked: PyTree, one: PyTree, index: Array) -> PyTree:
            return jax.tree.map(lambda x, y: x.at[index].set(y), stacked, one)

        write = compile_for(written, shapes, first.shapes.replay, np.int32(0), donate=True)
        stacked = compile_for(lambda: jax.tree.map(jnp.zeros_like, shapes))()
        for index, arrays in enumerate(replays):
            one = checkpoints.from_arrays(first.shapes.replay, arrays)
            stacked = jax.block_until_ready(write(stacked, one, np.int32(index)))
        return stacked

    def _block(self, runs: Carried, constants: PyTree, length: Length) -> tuple[Carried, PyTree]:
        # With one iteration for all, loops over updates stay plain loops.
        (values, data), iteration = constants, runs[0].iteration[0]

        def block(carried: Carried, values: dict[str, Array]) -> PyTree:
            learner = carried[0]._replace(iteration=iteration, data=data)
            loop = self._loops[0].with_traced(values)
            (learner, world), report = loop.block((learner, carried[1]), length)
            return (learner._replace(data=None), world), report

        return jax.vmap(block)(runs, values)


def _stacked(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)
