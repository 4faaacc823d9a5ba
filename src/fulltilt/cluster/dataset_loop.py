"""The loop for a dataset and several learner hosts."""

import jax
import numpy as np
from jax.sharding import Sharding

from fulltilt.cluster.learner import Iterations
from fulltilt.cluster.learners import LearnerHosts
from fulltilt.engine.loops.base import BlockReport, Loop
from fulltilt.engine.program import Program
from fulltilt.profiling.clock import Clock
from fulltilt.system import trees
from fulltilt.system.files import Arrays


class SharedDatasetLoop(Loop):
    """Between blocks the state is here, on `device`, to be validated, evaluated and saved."""

    def __init__(
        self, program: Program, device: jax.Device | Sharding, clock: Clock, learners: LearnerHosts
    ) -> None:
        super().__init__(program, device, clock, None)
        self.learners = learners

    def advance(self, iterations: int) -> BlockReport:
        with self.clock.phase("learner"):
            self.learners.begin_block(self.learner)
            self.learners.submit(Iterations(self.iteration, iterations))
            self.learner = self.learners.end_block()
        self.iteration += iterations
        return BlockReport(jax.device_get(self.learner.totals), np.zeros(3))

    def begin(self, seed: int) -> None:
        super().begin(seed)
        self._wait_for_learners()

    def restore(self, arrays: Arrays) -> bool:
        super().restore(arrays)
        self._wait_for_learners()
        return True

    def recover(self) -> bool:
        """The state from before the block is still here."""
        return True

    def replay_bytes(self) -> int:
        return trees.size_in_bytes(self.learners.data)

    def _wait_for_learners(self) -> None:
        with self.clock.phase("compile"):
            self.learners.begin_block(self.learner)
            self.learner = self.learners.end_block()
