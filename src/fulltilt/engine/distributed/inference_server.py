"""Central inference (Espeholt et al., 2020): one policy serves asynchronous workers.

It runs on the main thread, beside the learner's. Nothing is dropped. While a batch of finished
unrolls waits for the learner no worker is served, which bounds the queue and the policy's lag.
"""

import collections
import math
import time
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from fulltilt.core.experience import Rollout
from fulltilt.engine.collectors.base import Collector, Weights
from fulltilt.engine.collectors.policy_runner import PolicyRunner, require_finite
from fulltilt.engine.distributed.unroll_queue import UnrollQueue
from fulltilt.engine.program import Program
from fulltilt.envs import control
from fulltilt.envs.workers.asynchronous import AsynchronousWorkers
from fulltilt.profiling.clock import Clock
from fulltilt.system.files import Arrays

# A batch that is not full waits for this fraction of the time that a call of the policy takes.
_PATIENCE = 0.5
_POLL_SECONDS = 0.002


class InferenceServer(Collector):
    """Batches the requests of workers, answers them, and gathers their steps into unrolls.

    Args:
        program: Gives the policy's function and the shapes of an unroll.
        actors: The workers.
        clock: Is charged with the time of each phase.
        device: Where the policy runs, or None for the CPU.
    """

    metric_names = (
        "policy_lag",
        "inference_fill",
        "worker_wait_ms",
        "queue_full_share",
        "lost_steps",
    )

    def __init__(
        self, program: Program, actors: AsynchronousWorkers, clock: Clock, device: jax.Device | None
    ) -> None:
        self.program, self.actors, self.clock, self.seed = program, actors, clock, actors.seed
        self.changes = actors.changes
        plan, groups = program.schedule.plan, actors.envs_of
        # Half of the workers can step while the others are served.
        self._workers_at_once = math.ceil(len(groups) / 2)
        self._batch_size = self._workers_at_once * max(map(len, groups))
        row = program.row_shapes(self._batch_size)
        self.acting = PolicyRunner(program, row, self.seed, 2 * plan.rollout_length, device)
        leaves, self._structure = jax.tree.flatten(row)
        # The first column is the number of updates behind the policy that chose the action.
        columns = [np.int64(0), *(np.zeros(x.shape[1:], x.dtype) for x in leaves)]
        self._unrolls = UnrollQueue(columns, plan.num_envs, plan.rollout_length)
        self._memory = [np.array(leaf) for leaf in jax.tree.leaves(program.init_memory())]
        # The workers that wait for actions, and since when.
        self._ready: dict[int, float] = {}
        self._calls, self._call_seconds, self._elapsed = 0, 0.0, 0
        self.clear_totals()

    def begin(self) -> None:
        with self.clock.phase("environment"):
            self.actors.begin()

    def start_from(self, policy: Weights, updates: int) -> None:
        self.publish(policy, updates)

    def publish(self, policy: Weights, updates: int) -> None:
        self._newest = (policy, updates)

    def collect(self, first: int, count: int) -> Rollout:
        schedule = self.program.schedule
        self._elapsed = first * schedule.steps_per_iteration
        while len(self._unrolls) < schedule.width:
            self._serve()
        with self.clock.phase("replay"):
            versions, *columns = self._unrolls.take(schedule.width)
        self._sums.update(lag=schedule.updates_after(first) - versions.mean(), batches=1)
        return jax.tree.unflatten(self._structure, columns)

    def wait(self, learning: Future) -> None:
        while not learning.done() and len(self._unrolls) < self.program.schedule.width:
            self._serve()
        started = time.perf_counter()
        super().wait(learning)
        self._sums["blocked"] += time.perf_counter() - started

    def totals(self) -> tuple[np.ndarray, dict[str, float]]:
        sums = self._sums
        values = (
            sums["lag"] / max(sums["batches"], 1),
            sums["rows"] / max(sums["calls"] * self._batch_size, 1),
            1000 * sums["waited"] / max(sums["served"], 1),
            sums["blocked"] / (time.perf_counter() - self._cleared),
            sums["lost"],
        )
        own = dict(zip(self.metric_names, map(float, values), strict=True))
        return self.actors.totals.copy(), own | self.actors.logged.means()

    def clear_totals(self) -> None:
        self.actors.totals[:] = self.actors.logged.sums[:] = 0
        self._sums: Any = collections.Counter()
        self._cleared = time.perf_counter()

    def snapshot(self) -> Arrays:
        return {
            "actors.episodes": self.actors.episode_numbers.copy(),
            "actors.calls": np.array(self._calls),
            **self.changes.snapshot(),
        }

    def restore(self, arrays: Arrays) -> bool:
        self.actors.episode_numbers[:], self._calls = (
            arrays["actors.episodes"],
            int(arrays["actors.calls"]),
        )
        self.changes.load(arrays.get(control.SAVED_AS))
        self.changes.repeat()
        self.begin()
        return False

    def _serve(self) -> None:
        """Calls the policy if enough workers wait or one has waited long, then polls for more."""
        ready, now, wait = self._ready, time.perf_counter(), _POLL_SECONDS
        if ready:
            wait = next(iter(ready.values())) + _PATIENCE * self._call_seconds - now
        if len(ready) >= self._workers_at_once or wait <= 0:
            self._answer(list(ready)[: self._workers_at_once])
            self.clock.seconds["inference"] += time.perf_counter() - now
            wait, now = 0, time.perf_counter()
        arrived = self.actors.receive(wait)
        for worker in arrived.failed:
            ready.pop(worker, None)
            self._sums["lost"] += self._unrolls.discard(self.actors.envs_of[worker])
        if result := arrived.result:
            # In the order of a `Rollout`'s last leaves.
            leaves = [result.reward, result.terminated, result.truncated, *result.observation]
            self._unrolls.finish_rows(arrived.stepped, leaves)
        ready.update(dict.fromkeys(arrived.ready, time.perf_counter()))
        self.clock.seconds["environment"] += time.perf_counter() - now

    def _answer(self, workers: list[int]) -> None:
        """Chooses these workers' actions in one call of the policy, and sends them."""
        (policy, updates), started = self._newest, time.perf_counter()
        envs = np.concatenate([self.actors.envs_of[worker] for worker in workers])
        # Padded to one shape, so that nothing is compiled again.
        padded, count = envs.take(np.arange(self._batch_size), mode="clip"), len(envs)
        inputs = [x[padded] for x in self.actors.observed]
        inputs += [padded.astype(np.int32), np.full(self._batch_size, self._elapsed, np.float32)]
        inputs += [x[padded] for x in self._memory]
        with np.errstate(over="ignore", invalid="ignore"):
            action, *rest = (x[:count] for x in self.acting(policy, self._calls, inputs))
        require_finite(action, self._elapsed)
        self.actors.send(workers, envs, action)
        self._calls, now = (self._calls + 1) % 2**31, time.perf_counter()
        # A moving average of the time that a call takes.
        self._call_seconds += 0.1 * (now - started - self._call_seconds)
        for stored, memory in zip(self._memory, rest, strict=False):
            stored[envs] = memory
        extras = rest[len(self._memory) :]
        self._unrolls.start_rows(envs, [updates, *(x[:count] for x in inputs), *extras, action])
        waited = sum(now - self._ready.pop(worker) for worker in workers)
        self._sums.update(calls=1, rows=count, served=len(workers), waited=waited)
