"""The fused loop: a whole block of iterations in one compiled call."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from fulltilt.engine import backend
from fulltilt.engine.compiled_world import CompiledWorld, World
from fulltilt.engine.loop import Loop, Report
from fulltilt.engine.program import Learner, Program
from fulltilt.replay.ring import Ring
from fulltilt.runs import trees
from fulltilt.runs.clock import Clock
from fulltilt.runs.files import Arrays

Carried = tuple[Learner, World | None]


class FusedLoop(Loop):
    """Learns from a compiled environment, from a dataset, or from both."""

    def __init__(
        self,
        program: Program,
        device: Any,
        clock: Clock,
        data: Ring | None,
        source: CompiledWorld | None,
    ) -> None:
        super().__init__(program, device, clock, data)
        self.source = source
        self.world: World | None = None
        world = jax.eval_shape(source.init, np.uint32(0)) if source else None
        self.carried_shapes: Carried = (self.shapes, world)
        self.compiled_block = backend.compile_for(
            device, self.block, self.carried_shapes, np.int32(0), donate=True
        )
        # A block's length is an argument, so that one program serves every length. Lengths recur,
        # so they stay on the device.
        self._length = functools.lru_cache(256)(lambda n: jax.device_put(np.int32(n), device))

    def block(self, carried: Carried, length: Array) -> tuple[Carried, Any]:
        def iteration(_: Array, carried: Carried) -> Carried:
            (learner, world), rollout = carried, None
            if self.source and world is not None:
                world, rollout = self.source.collect(world, learner)
            return self.program.learn(learner, rollout), world

        learner, world = jax.lax.fori_loop(0, length, iteration, carried)
        return (learner, world), (learner.totals, world and (world.totals, world.fault))

    def advance(self, iterations: int) -> Report:
        with self.clock.phase("learner"):
            (self.learner, self.world), report = self.compiled_block(
                (self.learner, self.world), self._length(iterations)
            )
            totals, from_world = jax.device_get(report)
        self.iteration += iterations
        if self.source is None:
            return Report(totals, np.zeros(3))
        self.source.raise_fault(from_world[1])
        return Report(totals, from_world[0])

    def begin(self, seed: int) -> None:
        super().begin(seed)
        if self.source:
            with self.clock.phase("compile"):
                init = backend.compile_for(
                    self.device, self.source.init, np.uint32(seed), once=True
                )
            self.world = init(np.uint32(seed))

    def snapshot(self) -> Arrays:
        return super().snapshot() | trees.to_arrays(self.world, "world")

    def restore(self, arrays: Arrays) -> bool:
        super().restore(arrays)
        world = trees.from_arrays(self.carried_shapes[1], arrays, "world")
        self.world = backend.place(world, self.device)
        return True

    def clear_totals(self) -> None:
        super().clear_totals()
        if self.world:
            self.world = self.world._replace(totals=self._zeros(self.world.totals))
