"""Several runs in one program, vectorised with `jax.vmap`.

Each keeps a state of its own between blocks, so it logs, evaluates and saves as any run does.
"""

import copy
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from fulltilt.core import settings
from fulltilt.engine.loops.base import BlockReport
from fulltilt.engine.loops.fused import Carried, FusedLoop
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.system import backend


class VmappedLoop(FusedLoop):
    """One run's fused loop, which leaves compiling and running to its `VmapBatch`."""

    _batch: "VmapBatch"

    def join(self, batch: "VmapBatch") -> None:
        """Becomes part of `batch`, which holds the one copy of any dataset from now on."""
        self._batch, self._data = batch, None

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
        self._compiled = backend.compile_for(
            first.device, self._block, self._carried(), self._constants, np.int32(0), donate=True
        )
        for loop in loops:
            loop.join(self)

    def advance(self, iterations: int) -> None:
        carried, reports = self._compiled(self._carried(), self._constants, np.int32(iterations))
        for loop, (learner, world) in zip(self._loops, carried, strict=True):
            loop.learner, loop.world = learner, world
        self.reports = dict(zip(self._loops, jax.device_get(reports), strict=True))
        self.iteration += iterations

    def _carried(self) -> list[Carried]:
        return [(loop.learner, loop.world) for loop in self._loops]

    def _block(
        self, runs: list[Carried], constants: PyTree, length: Array
    ) -> tuple[list[Carried], list[PyTree]]:
        # With one iteration for all, loops over updates stay plain loops.
        (values, data), iteration = constants, runs[0][0].iteration

        def block(carried: Carried, values: dict[str, Array]) -> PyTree:
            learner = carried[0]._replace(iteration=iteration, data=data)
            loop = self._loops[0].with_traced(values)
            (learner, world), report = loop.block((learner, carried[1]), length)
            return (learner._replace(data=None), world), report

        stacked = jax.vmap(block)(jax.tree.map(lambda *x: jnp.stack(x), *runs), values)
        apart = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(runs))]
        return [carried for carried, _ in apart], [report for _, report in apart]
