"""Several runs as the lanes of one vectorised program.

Each keeps a state of its own between blocks, so it logs, evaluates and saves as any run does.
"""

import copy
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fulltilt.core import settings
from fulltilt.engine.loops.base import BlockReport
from fulltilt.engine.loops.fused import Carried, FusedLoop
from fulltilt.system import backend
from fulltilt.training.setup.configuration import schedule_of


class Lane(FusedLoop):
    bundle: "Bundle"

    def advance(self, iterations: int) -> BlockReport:
        """The first lane to ask moves them all, and the others take what it asked for."""
        if self.iteration == self.bundle.iteration:
            with self.clock.phase("learner"):
                self.bundle.advance(iterations)
        self.iteration = self.bundle.iteration
        return self._reported(*self.bundle.reports[self])

    def with_settings(self, values: dict[str, Array]) -> "Lane":
        """For tracing. A copy of the algorithm is not checked, as a new one would be."""
        lane, algo, schedule = copy.copy(self), copy.copy(self.program.algo), self.program.schedule
        vars(algo).update(values)
        stages = schedule_of(algo.plan(), "compiled").plan.stages
        plan = dataclasses.replace(schedule.plan, stages=stages)
        schedule = dataclasses.replace(schedule, plan=plan)
        lane.program = dataclasses.replace(self.program, algo=algo, schedule=schedule)
        if self.source:
            lane.source = copy.copy(self.source)
            lane.source.program = lane.program
        return lane

    def can_trace(self, name: str) -> bool:
        """A rate or a coefficient can be. One that fixes a count or a branch cannot."""

        def block(value: Array, carried: Carried) -> Any:
            return self.with_settings({name: value}).block(carried, jnp.int32(1))

        if not any(
            f.name == name and f.kind is float for f in settings.fields(type(self.program.algo))
        ):
            return False
        try:
            jax.eval_shape(block, np.float32(0), self.carried_shapes)
        except (TypeError, ValueError):
            return False
        return True

    def data_checksum(self) -> list[int]:
        """A dataset's rows can depend on the seed, by validation, and on the discount."""
        return [zlib.crc32(np.ascontiguousarray(x).data) for x in jax.tree.leaves(self._data)]

    def _compile(self) -> None:
        """The bundle compiles."""

    def _load_data(self) -> None:
        """The bundle holds one copy for all."""


class Bundle:
    def __init__(self, lanes: Sequence[Lane], traced: Sequence[str]) -> None:
        """The lanes are at one iteration, and differ only in seed and in the `traced` settings."""
        first = lanes[0]
        self._lanes, self.iteration, self.reports = lanes, first.iteration, dict[Lane, Any]()
        values = {
            x: np.array([getattr(y.program.algo, x) for y in lanes], np.float32) for x in traced
        }
        self._given = backend.place((values, first._data), first.device)
        self._compiled = backend.compile_for(
            first.device, self._block, self._carried(), self._given, np.int32(0), donate=True
        )
        for lane in lanes:
            lane.bundle, lane._data = self, None

    def advance(self, iterations: int) -> None:
        carried, reports = self._compiled(self._carried(), self._given, np.int32(iterations))
        for lane, (learner, world) in zip(self._lanes, carried, strict=True):
            lane.learner, lane.world = learner, world
        self.reports = dict(zip(self._lanes, jax.device_get(reports), strict=True))
        self.iteration += iterations

    def _carried(self) -> list[Carried]:
        return [(lane.learner, lane.world) for lane in self._lanes]

    def _block(self, lanes: list[Carried], given: Any, length: Array) -> tuple[list, list]:
        # With one iteration for all, loops over updates stay plain loops.
        (values, data), iteration = given, lanes[0][0].iteration

        def block(carried: Carried, values: dict[str, Array]) -> Any:
            learner = carried[0]._replace(iteration=iteration, data=data)
            lane = self._lanes[0].with_settings(values)
            (learner, world), report = lane.block((learner, carried[1]), length)
            return (learner._replace(data=None), world), report

        stacked = jax.vmap(block)(jax.tree.map(lambda *x: jnp.stack(x), *lanes), values)
        apart = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(lanes))]
        return [carried for carried, _ in apart], [report for _, report in apart]
