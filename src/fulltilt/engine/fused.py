"""The fused loop: a whole block of iterations in one compiled call."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from fulltilt.data.dataset import Dataset
from fulltilt.engine import backend
from fulltilt.engine.compiled_world import CompiledWorld, World
from fulltilt.engine.loop import Loop, Report
from fulltilt.engine.program import Learner, Program
from fulltilt.replay.ring import Ring, Rows
from fulltilt.runs import trees
from fulltilt.runs.clock import Clock
from fulltilt.runs.files import Arrays

Carried = tuple[Learner, World | None]


class FusedLoop(Loop):
    """Learns from a compiled environment, or from a dataset that it holds as a full replay."""

    def __init__(
        self, program: Program, device: Any, clock: Clock, source: CompiledWorld | Dataset
    ) -> None:
        super().__init__(program, device, clock)
        self.source = source
        self.world: World | None = None
        if isinstance(source, Dataset):
            ring = jax.eval_shape(lambda: Ring.empty(program.rows(len(source), 1)))
            self.carried_shapes: Carried = (self.shapes._replace(replay=ring), None)
        else:
            self.carried_shapes = (self.shapes, jax.eval_shape(source.init, np.uint32(0)))
        self.compiled_block = backend.compile_for(
            device, self.block, self.carried_shapes, np.int32(0), donate=True
        )
        # A block's length is an argument, so that one program serves every length. Lengths recur,
        # so they stay on the device.
        self._length = functools.lru_cache(256)(lambda n: jax.device_put(np.int32(n), device))

    def block(self, carried: Carried, length: Array) -> tuple[Carried, Any]:
        def iteration(_: Array, carried: Carried) -> Carried:
            (learner, world), rollout = carried, None
            if isinstance(self.source, CompiledWorld) and world is not None:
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
        if isinstance(self.source, Dataset):
            return Report(totals, np.zeros(3))
        self.source.raise_fault(from_world[1])
        return Report(totals, from_world[0])

    def begin(self, seed: int) -> None:
        super().begin(seed)
        if isinstance(self.source, Dataset):
            self._load(self.source)
        else:
            with self.clock.phase("compile"):
                init = backend.compile_for(self.device, self.source.init, np.uint32(seed))
            self.world = init(np.uint32(seed))

    def snapshot(self) -> Arrays:
        return super().snapshot() | trees.to_arrays(self.world, "world")

    def restore(self, arrays: Arrays) -> bool:
        super().restore(arrays)
        if isinstance(self.source, Dataset):
            self._load(self.source)
        world = trees.from_arrays(self.carried_shapes[1], arrays, "world")
        self.world = backend.place(world, self.device)
        return True

    def clear_totals(self) -> None:
        super().clear_totals()
        if self.world:
            self.world = self.world._replace(totals=self._zeros(self.world.totals))

    def _load(self, data: Dataset) -> None:
        split = data.observation_spec.split
        rows = Rows(
            split(data.observations),
            data.action_spec.from_env(data.actions),
            data.rewards,
            data.terminations,
            data.truncations,
            split(data.next_observations),
        )
        counters: Any = (np.int32(0), np.int32(len(data)))
        with self.clock.phase("transfer"):
            ring = Ring(jax.tree.map(lambda column: column[:, None], rows), *counters)
            self.learner = self.learner._replace(replay=backend.place(ring, self.device))
