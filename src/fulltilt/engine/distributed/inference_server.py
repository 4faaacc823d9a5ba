"""Central inference (Espeholt et al., 2020): one policy serves asynchronous workers."""

import collections
import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fulltilt.engine.collectors.base import Weights
from fulltilt.engine.collectors.policy_runner import PolicyRunner, is_light, require_finite
from fulltilt.engine.distributed.unroll_queue import UnrollQueue
from fulltilt.engine.program import Program
from fulltilt.envs.workers.asynchronous import AsynchronousWorkers, as_index
from fulltilt.profiling.clock import Clock

# A batch that is not full waits for this fraction of the time that a call of the policy takes.
_PATIENCE = 0.5
_POLL_SECONDS = 0.002
# Each size of batch is compiled, and is half of the one before.
_MOST_BATCH_SIZES = 4

METRIC_NAMES = ("policy_lag", "inference_fill", "worker_wait_ms", "queue_full_share", "lost_steps")


def metrics_of(sums: Mapping[str, float]) -> dict[str, float]:
    """`METRIC_NAMES`, from the `sums` of any number of servers and what their owner has added."""
    values = (
        sums["lag"] / max(sums["batches"], 1),
        sums["rows"] / max(sums["padded_rows"], 1),
        1000 * sums["waited"] / max(sums["served"], 1),
        sums["blocked"] / max(sums["seconds"], 1e-9),
        sums["lost"],
    )
    return dict(zip(METRIC_NAMES, map(float, values), strict=True))


class InferenceServer:
    """Batches the requests of workers, answers them, and gathers their steps into unrolls.

    Args:
        program: Gives the policy's function and the shapes of an unroll.
        actors: The workers.
        clock: Is charged with the time of each phase.
        device: Where the policy runs, or None for the CPU.
        seed: Of the policy's random numbers. No two servers may share one.
        burn_in: How many earlier steps each unroll begins with.

    Attributes:
        policy: The weights to act with, and the number of updates behind them.
        elapsed: The steps of the run so far, for the policy's schedules.
        allowed: Each environment pauses when it has finished this many unrolls.
        calls: The calls of the policy so far, which number its random keys.
        sums: Counts and seconds, for `metrics_of`.
    """

    policy: tuple[Weights, int]

    def __init__(
        self,
        program: Program,
        actors: AsynchronousWorkers,
        clock: Clock,
        device: jax.Device | None,
        seed: int,
        burn_in: int = 0,
    ) -> None:
        self.actors, self.clock = actors, clock
        plan, groups = program.schedule.plan, actors.envs_of
        count, self._run_envs = sum(map(len, groups)), plan.num_envs
        # Half of the workers can step while the others are served. A plan that allows no lag has
        # them step together, so that its rollouts do not depend on timing.
        self._lockstep = not plan.unrolls
        self._workers_at_once = len(groups) if self._lockstep else math.ceil(len(groups) / 2)
        self._runners = {
            size: PolicyRunner(
                program, program.row_shapes(size), seed, 2 * plan.rollout_length, device
            )
            for size in self._batch_sizes(program, max(map(len, groups)))
        }
        self.acting = self._runners[max(self._runners)]
        self.layout = program.unroll_format()
        self.unrolls = UnrollQueue(self.layout, count, burn_in)
        own = slice(actors.first_env, actors.first_env + count)
        self._env_indices = np.arange(plan.num_envs, dtype=np.int32)[own]
        self._memory = [np.array(leaf)[own] for leaf in jax.tree.leaves(program.init_memory())]
        # The workers that wait for actions, and since when, and those that have paused.
        self._ready: dict[int, float] = {}
        self._paused: list[int] = []
        self._call_seconds, self._length = 0.0, plan.rollout_length
        self.elapsed, self.calls, self.allowed = 0, 0, math.inf
        self.sums: Any = collections.Counter()

    @property
    def is_paused(self) -> bool:
        return len(self._paused) == len(self.actors.envs_of)

    @property
    def has_paused_workers(self) -> bool:
        return bool(self._paused)

    def allow(self, unrolls: int) -> None:
        """Lets each environment go on until it has finished so many unrolls in all."""
        self.allowed, paused, self._paused = unrolls, self._paused, []
        self._admit(paused)

    def serve(self, longest_wait: float = _POLL_SECONDS) -> None:
        """Calls the policy if enough workers wait or one has waited long, then polls for more."""
        ready, now, wait = self._ready, time.perf_counter(), longest_wait
        if ready and not self._lockstep:
            wait = next(iter(ready.values())) + _PATIENCE * self._call_seconds - now
        if len(ready) >= min(self._workers_at_once, self._active_workers) > 0 or wait <= 0:
            self._answer(sorted(list(ready)[: self._workers_at_once]))
            self.clock.seconds["inference"] += time.perf_counter() - now
            wait, now = 0, time.perf_counter()
        arrived = self.actors.receive(wait)
        for worker in arrived.failed:
            ready.pop(worker, None)
            self._paused = [other for other in self._paused if other != worker]
            self.sums["lost"] += self.unrolls.discard(self.actors.envs_of[worker])
        if result := arrived.result:
            # In the order of a `Rollout`'s last leaves.
            leaves = [result.reward, result.terminated, result.truncated, *result.observation]
            self.unrolls.finish_rows(arrived.stepped, leaves)
        self._admit(arrived.ready)
        self.clock.seconds["environment"] += time.perf_counter() - now

    @property
    def _active_workers(self) -> int:
        return len(self.actors.envs_of) - len(self._paused)

    def _batch_sizes(self, program: Program, envs_per_worker: int) -> list[int]:
        """In ascending order. Padding costs little if the policy is tiny and has no images."""
        largest = self._workers_at_once * envs_per_worker
        cheap = is_light(program, largest) and not program.task.observations.has_image
        halvings = range(1 if cheap or self._lockstep else _MOST_BATCH_SIZES)
        workers = {math.ceil(self._workers_at_once / 2**count) for count in halvings}
        return sorted(count * envs_per_worker for count in workers)

    def _admit(self, workers: list[int]) -> None:
        now = time.perf_counter()
        for worker in workers:
            if self.unrolls.counts[self.actors.envs_of[worker][0]] < self.allowed:
                self._ready[worker] = now
            else:
                self._paused.append(worker)

    def _answer(self, workers: list[int]) -> None:
        """Chooses these workers' actions in one call of the policy, and sends them."""
        (policy, updates), started = self.policy, time.perf_counter()
        envs = np.concatenate([self.actors.envs_of[worker] for worker in workers])
        count, sums = len(envs), self.sums
        size = next(size for size in self._runners if size >= count)
        rows = as_index(envs)
        padded = rows if size == count else envs.take(np.arange(size), mode="clip")
        elapsed = self.elapsed
        if self._lockstep:
            elapsed += self.calls % self._length * self._run_envs
        inputs = [x[padded] for x in self.actors.observed]
        inputs += [self._env_indices[padded], np.full(size, elapsed, np.float32)]
        # Copies, since a policy in NumPy may hand its inputs back as the next memory.
        inputs += [x[padded].copy() for x in self._memory]
        before_policy = time.thread_time()
        with np.errstate(over="ignore", invalid="ignore"):
            outputs = self._runners[size](policy, self.calls, inputs)
        sums["policy_cpu"] += time.thread_time() - before_policy
        action, *rest = (x[:count] for x in outputs)
        require_finite(action, elapsed)
        # The observation may be a view of what the workers write to, once they have actions.
        memories, extras = rest[: len(self._memory)], rest[len(self._memory) :]
        self.unrolls.start_rows(envs, [*(x[:count] for x in inputs), *extras, action], updates)
        for stored, memory in zip(self._memory, memories, strict=True):
            stored[rows] = memory
        self.actors.send(workers, envs, action)
        self.calls, now = (self.calls + 1) % 2**31, time.perf_counter()
        # A moving average of the time that a call takes.
        self._call_seconds += 0.1 * (now - started - self._call_seconds)
        sums["waited"] += sum(now - self._ready.pop(worker) for worker in workers)
        sums["served"] += len(workers)
        sums["rows"] += count
        sums["padded_rows"] += size
