"""The fused loop: a whole block of iterations in one compiled call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import PyTree

from fulltilt.core.experience import Rollout
from fulltilt.engine.blocks import FixedLength, Length, calls_of_one, compile_block, repeat
from fulltilt.engine.collectors.compiled import CompiledCollector, EnvState
from fulltilt.engine.loops.base import BlockReport, Loop
from fulltilt.engine.program import LearnerState, Program, Totals
from fulltilt.engine.schedule import Calls
from fulltilt.envs import logged
from fulltilt.profiling.clock import Clock
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.system import backend, trees
from fulltilt.system.files import Arrays

Carried = tuple[LearnerState, EnvState | None]


class FusedLoop(Loop):
    """Learns from a compiled environment, from a dataset, or from both."""

    def __init__(
        self,
        program: Program,
        device: jax.Device | Sharding,
        clock: Clock,
        data: ReplayBuffer | None,
        source: CompiledCollector | None,
    ) -> None:
        super().__init__(program, device, clock, data)
        self.source = source
        self.world: EnvState | None = None
        # The logged keys that have been infinite.
        self._infinite: set[str] = set()
        world = jax.eval_shape(source.init, np.uint32(0)) if source else None
        self.carried_shapes: Carried = (self.shapes, world)
        self._compile()

    def block(self, carried: Carried, length: Length) -> tuple[Carried, Any]:
        program = self.program.with_coefficients(carried[0].coefficients)
        first, drawn = carried[0].iteration, self._drawn_ahead(program, carried[0], length)

        def iteration(carried: Carried, calls: Calls | None) -> Carried:
            (learner, world), rollout = carried, None
            if self.source and world is not None:
                world, rollout = self.source.collect(world, learner)
            batches = jax.tree.map(lambda x: x[learner.iteration - first], drawn)
            return program.learn(learner, rollout, batches, calls), world

        learner, world = repeat(
            length, iteration, carried, writes_replay=self.shapes.replay is not None
        )
        return (learner, world), (learner.totals, world and _to_report(world))

    def advance(self, iterations: int) -> BlockReport:
        with self.clock.phase("learner"):
            (self.learner, self.world), report = self.compiled_block(
                (self.learner, self.world), first=self.iteration, count=iterations
            )
            report = jax.device_get(report)
        self.iteration += iterations
        return self._reported(*report)

    def begin(self, seed: int) -> None:
        super().begin(seed)
        if self.source:
            with self.clock.phase("compile"):
                init = backend.compile_for(
                    self.device,
                    self.source.init,
                    np.uint32(seed),
                    once=True,
                    identity=self._identity("environments"),
                    like=self.carried_shapes[1],
                    gpu=self.program.gpu,
                )
            self.world = init(np.uint32(seed))

    def snapshot(self) -> Arrays:
        return super().snapshot() | trees.to_arrays(self.world, "world")

    def restore(self, arrays: Arrays) -> bool:
        super().restore(arrays)
        world = trees.from_arrays(self.carried_shapes[1], self._nothing_logged() | arrays, "world")
        self.world = backend.place(world, self.device)
        return True

    def clear_totals(self) -> None:
        super().clear_totals()
        if self.world:
            totals, logged_totals = self._zeros((self.world.totals, self.world.logged_totals))
            self.world = self.world._replace(totals=totals, logged_totals=logged_totals)

    def _drawn_ahead(
        self, program: Program, learner: LearnerState, length: Length
    ) -> list[Any] | None:
        """Each stage's batches for a whole block. A dataset does not change in the meantime."""
        if self.source or not isinstance(length, FixedLength) or length.iterations == 1:
            return None
        counters = learner.iteration + jnp.arange(length.iterations)
        stages = range(len(program.schedule.stages))
        return [program.sample_ahead(index, learner, counters) for index in stages]

    def _nothing_logged(self) -> Arrays:
        """For a checkpoint of an earlier version, which did not follow `is_success`."""
        if (world := self.carried_shapes[1]) is None:
            return {}
        values = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), world.envs.logged)
        totals = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), world.logged_totals)
        arrays = trees.to_arrays(values, "world.envs.logged")
        return arrays | trees.to_arrays(totals, "world.logged_totals")

    def _compile(self) -> None:
        learner, world = self.carried_shapes
        self.compiled_block = compile_block(
            self.program,
            self.device,
            self.block,
            self.carried_shapes,
            identity=self._identity("fused"),
            report_like=(learner.totals, world and _to_report(world)),
        )

    def _identity(self, purpose: str) -> str | None:
        if self.source is None:
            return self.program.identity(purpose)
        return self.source.identity and self.program.identity(purpose, self.source.identity)

    def _reported(self, totals: tuple[Totals, ...], from_world: PyTree) -> BlockReport:
        if self.source is None:
            return BlockReport(totals, np.zeros(3))
        episodes, fault, sums = from_world
        self.source.raise_fault(fault)
        means = logged.means_of(self.source.name, sums or {}, self._infinite)
        return BlockReport(totals, episodes, means)


class SplitLoop(FusedLoop):
    """The fused loop for expensive acting, with collecting and learning as two calls.

    An iteration takes seconds, so the extra call costs nothing, and the two can be timed apart.
    """

    def advance(self, iterations: int) -> BlockReport:
        for _ in range(iterations):
            with self.clock.phase("inference"):
                world, rollout = jax.block_until_ready(
                    self.compiled_collect(self.world, self.learner)
                )
            with self.clock.phase("learner"):
                self.learner, _ = jax.block_until_ready(
                    self.compiled_block(self.learner, rollout, first=self.iteration, count=1)
                )
            self.world, self.iteration = world, self.iteration + 1
        return self._reported(*jax.device_get((self.learner.totals, _to_report(world))))

    def _compile(self) -> None:
        assert self.source is not None
        (learner, world), plan = self.carried_shapes, self.program.schedule.plan
        rollout = self.program.rollout_shapes(plan.rollout_length, plan.num_envs)
        self.compiled_collect = backend.compile_for(
            self.device, self.source.collect, world, learner, donate=True, gpu=self.program.gpu
        )
        self.compiled_block = compile_block(
            self.program, self.device, self._learn, learner, rollout, longest=1
        )

    def _learn(
        self, learner: LearnerState, rollout: Rollout, length: Length
    ) -> tuple[LearnerState, None]:
        program = self.program.with_coefficients(learner.coefficients)
        return program.learn(learner, rollout, calls=calls_of_one(length)), None


def _to_report(world: EnvState) -> PyTree:
    """All of the collector's state that comes back to the host after a block."""
    return world.totals, world.fault, world.logged_totals
