"""The streamed loop, for a dataset that stays on the host or on disk.

A thread gathers the next chunk of batches and sends it to the device while the learner works.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import PyTree

from fulltilt.engine.blocks import Length, compile_block, repeat
from fulltilt.engine.dataset_buffer import BatchChunks
from fulltilt.engine.loops.base import BlockReport, Loop
from fulltilt.engine.program import LearnerState, Program
from fulltilt.engine.schedule import Calls
from fulltilt.profiling.clock import Clock
from fulltilt.replay.buffer import ReplayBuffer


class StreamedLoop(Loop):
    """Learns from a dataset whose batches are gathered on the host."""

    def __init__(
        self,
        program: Program,
        device: jax.Device | Sharding,
        clock: Clock,
        data: ReplayBuffer,
        seed: int,
    ) -> None:
        super().__init__(program, device, clock, None)
        self.chunks, self._seed = BatchChunks(program, data), seed
        self.compiled_block = compile_block(
            program, device, self.block, self.shapes, self.chunks.shapes, longest=self.chunks.length
        )
        self._thread = ThreadPoolExecutor(1, "fulltilt-prefetch")
        self._fetched: dict[int, Future] = {}

    def block(
        self, learner: LearnerState, chunk: PyTree, length: Length
    ) -> tuple[LearnerState, None]:
        program = self.program.with_coefficients(learner.coefficients)

        def iteration(learner: LearnerState, calls: Calls | None) -> LearnerState:
            batches = jax.tree.map(lambda x: x[learner.iteration % self.chunks.length], chunk)
            return program.learn(learner, None, batches, calls)

        return repeat(length, iteration, learner), None

    def advance(self, iterations: int) -> BlockReport:
        end = self.iteration + iterations
        while self.iteration < end:
            number, done = divmod(self.iteration, self.chunks.length)
            self._fetched = {
                n: self._fetched.get(n) or self._thread.submit(self._fetch, n)
                for n in (number, number + 1)
            }
            with self.clock.phase("replay"):
                chunk = self._fetched[number].result()
            count = min(end - self.iteration, self.chunks.length - done)
            with self.clock.phase("learner"):
                self.learner, _ = self.compiled_block(
                    self.learner, chunk, first=self.iteration, count=count
                )
                jax.block_until_ready(self.learner.iteration)
            self.iteration += count
        return BlockReport(jax.device_get(self.learner.totals), np.zeros(3))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _fetch(self, number: int) -> Any:
        return jax.device_put(self.chunks(self._seed, number), self.device)
