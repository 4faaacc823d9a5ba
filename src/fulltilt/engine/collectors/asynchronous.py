"""Collecting from an inference server in the training process.

It runs on the main thread, beside the learner's. Nothing is dropped. While a batch of finished
unrolls waits for the learner no worker is served, which bounds the queue and the policy's lag.
"""

import time
from concurrent.futures import Future

import jax
import numpy as np

from fulltilt.core.experience import Rollout
from fulltilt.engine.collectors.base import Collector, Weights
from fulltilt.engine.distributed.inference_server import METRIC_NAMES, InferenceServer, metrics_of
from fulltilt.engine.program import Program
from fulltilt.envs import control
from fulltilt.envs.workers.asynchronous import AsynchronousWorkers
from fulltilt.profiling.clock import Clock
from fulltilt.system.files import Arrays


class AsynchronousCollector(Collector):
    """Gives the next unrolls that any environments finish. The arguments are the server's."""

    metric_names = METRIC_NAMES

    def __init__(
        self, program: Program, actors: AsynchronousWorkers, clock: Clock, device: jax.Device | None
    ) -> None:
        self.schedule, self.actors, self.clock = program.schedule, actors, clock
        self.seed, self.changes = actors.seed, actors.changes
        self.server = InferenceServer(program, actors, clock, device, actors.seed)
        self.acting = self.server.acting
        self.clear_totals()

    def begin(self) -> None:
        with self.clock.phase("environment"):
            self.actors.begin()

    def start_from(self, policy: Weights, updates: int) -> None:
        self.publish(policy, updates)

    def publish(self, policy: Weights, updates: int) -> None:
        self.server.policy = (policy, updates)

    def collect(self, first: int, count: int) -> Rollout:
        server, schedule = self.server, self.schedule
        server.elapsed = first * schedule.steps_per_iteration
        while len(server.unrolls) < schedule.width:
            server.serve()
        with self.clock.phase("replay"):
            taken = [server.unrolls.finished.popleft() for _ in range(schedule.width)]
            rollout = server.layout.stacked(*server.layout.batch([x.unroll for x in taken]))
        lag = schedule.updates_after(first) - np.mean([x.versions for x in taken])
        server.sums.update(lag=lag, batches=1)
        return rollout

    def wait(self, learning: Future) -> None:
        while not learning.done() and len(self.server.unrolls) < self.schedule.width:
            self.server.serve()
        started = time.perf_counter()
        super().wait(learning)
        self.server.sums["blocked"] += time.perf_counter() - started

    def totals(self) -> tuple[np.ndarray, dict[str, float]]:
        self.server.sums["seconds"] = time.perf_counter() - self._cleared
        return self.actors.totals.copy(), metrics_of(self.server.sums) | self.actors.logged.means()

    def clear_totals(self) -> None:
        self.actors.totals[:] = self.actors.logged.sums[:] = 0
        self.server.sums.clear()
        self._cleared = time.perf_counter()

    def snapshot(self) -> Arrays:
        return {
            "actors.episodes": self.actors.episode_numbers.copy(),
            "actors.calls": np.array(self.server.calls),
            **self.changes.snapshot(),
        }

    def restore(self, arrays: Arrays) -> bool:
        self.actors.episode_numbers[:] = arrays["actors.episodes"]
        self.server.calls = int(arrays["actors.calls"])
        self.changes.load(arrays.get(control.SAVED_AS))
        self.changes.repeat()
        self.begin()
        return False
