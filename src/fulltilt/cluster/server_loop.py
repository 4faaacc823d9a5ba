"""The loop for inference servers. This thread only passes packed unrolls and weights along.

servers ──rounds──▶ rate limiter ──▶ replay shards, if any ──batches──▶ learners
   ▲                                                                       │
   └────────────────────────── grants, with weights ◀──────────────────────┘
"""

import itertools
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import PyTree

from fulltilt.cluster.learner import Batch, Outcome, batch_size
from fulltilt.cluster.learners import Learners
from fulltilt.cluster.servers import Servers
from fulltilt.cluster.sharded_replay import Fetch, ShardedReplay
from fulltilt.engine.distributed.inference_server import METRIC_NAMES, metrics_of
from fulltilt.engine.loops.base import BlockReport, Loop
from fulltilt.engine.program import LearnerState, Program
from fulltilt.profiling.clock import Clock
from fulltilt.system.files import Arrays

# Batches are drawn so far ahead that a shard's answer is there before the learner wants it.
_BATCHES_AHEAD = 8
# While a server is down, a block that is stuck ends after this long, so that Ctrl-C is answered.
_SECONDS_STUCK = 1.0
_COSTS = ("sent_bytes", "server_microseconds", "coordinator_microseconds")


@dataclass
class _Update:
    """A batch that is due. `version` is set if the policy after it is to be published."""

    counter: int
    version: int | None
    fetch: Fetch | None = None


class ServerLoop(Loop):
    """An iteration is the next unrolls that the rate limiter gives, and the updates that follow."""

    def __init__(
        self,
        program: Program,
        device: jax.Device | Sharding,
        clock: Clock,
        servers: Servers,
        replay: ShardedReplay | None,
        learners: Learners,
    ) -> None:
        super().__init__(program, device, clock, None)
        self.servers, self.replay, self.learners = servers, replay, learners
        self.coordinator, self.changes = servers.coordinator, servers.changes
        self._layout, self._batch_size = program.unroll_format(), batch_size(program)
        self._due: deque[_Update] = deque()
        self._learning: deque[tuple[_Update, Future[Outcome]]] = deque()
        self._block_start = 0
        # All of this process's waiting for servers, and how much of that each phase has been given.
        self._waited_for_servers = 0.0
        self._charged = dict.fromkeys(("environment", "inference", "transfer"), 0.0)

    @property
    def metric_names(self) -> list[str]:
        return [*super().metric_names, *METRIC_NAMES, *_COSTS]

    def advance(self, iterations: int) -> BlockReport:
        """It may end early while a server is down."""
        self._block_start, end = self.iteration, self.iteration + iterations
        started, used = time.perf_counter(), time.thread_time()
        self.learners.begin_block(self.learner)
        # Whatever came between blocks must be read before any shard is judged to be hung.
        self.coordinator.poll(0)
        while True:
            self._publish_outcomes()
            while self._take_unrolls(end) | self._submit_batches():
                pass
            self.servers.grant(self.iteration)
            is_stuck = (
                time.perf_counter() - started > _SECONDS_STUCK and not self.servers.are_all_up
            )
            if not (self._due or self._learning) and (self.iteration == end or is_stuck):
                break
            self._wait(end)
        with self.clock.phase("learner"):
            self._set_state(self.learners.end_block())
        self._charge_wait_for_servers()
        self.servers.sums["coordinator_cpu"] += time.thread_time() - used
        return self._report()

    def begin(self, seed: int) -> None:
        super().begin(seed)
        with self.clock.phase("compile"):
            self.servers.begin()
            self._wait_for_the_rest()

    def start_from(self, state: PyTree) -> None:
        super().start_from(state)
        self._publish_state()

    def recover(self) -> bool:
        """Updates that were due and had not begun are left out."""
        if (abandoned := self.learners.abandon_block()) is None:
            return False
        state, has_learned = abandoned
        if not has_learned:
            self.iteration = self._block_start
        elif self.replay is None:
            self.iteration = int(state.iteration)
        self._set_state(state)
        return True

    def snapshot(self) -> Arrays:
        replay = self.replay.snapshot() if self.replay else {}
        return super().snapshot() | self.servers.snapshot() | replay

    def restore(self, arrays: Arrays) -> bool:
        super().restore(arrays)
        if self.replay:
            self.replay.restore(arrays)
        with self.clock.phase("compile"):
            self.servers.restore(arrays)
            self._wait_for_the_rest()
        return False

    def clear_totals(self) -> None:
        super().clear_totals()
        self.servers.clear_totals()

    def replay_bytes(self) -> int:
        return self.replay.nbytes if self.replay else 0

    def close(self) -> None:
        self.learners.close()
        if self.replay:
            self.replay.close()

    def _wait_for_the_rest(self) -> None:
        self.coordinator.wait_until(lambda: self.replay is None or self.replay.is_settled)
        self.learners.begin_block(self.learner)
        self.learner = self.learners.end_block()
        self._publish_state()

    def _publish_state(self) -> None:
        leaves = jax.tree.leaves(self.program.algo.policy(self.learner.state))
        version = self.program.schedule.updates_after(self.iteration)
        self.servers.publish([np.array(leaf) for leaf in leaves], version)

    def _set_state(self, state: LearnerState) -> None:
        # An update from replay is one of several in its iteration, and so does not count those.
        iteration = jax.device_put(np.int32(self.iteration), self.device)
        self.learner = state._replace(iteration=iteration)

    def _take_unrolls(self, end: int) -> bool:
        """Begins the next iteration, if there is room for its updates and its unrolls have come."""
        schedule, iteration = self.program.schedule, self.iteration
        if self.replay:
            has_room = len(self._due) < _BATCHES_AHEAD
        else:
            has_room = len(self._due) + len(self._learning) < self.learners.depth
        if (
            iteration == end
            or not has_room
            or not (unrolls := self.servers.limiter.take(iteration))
        ):
            return False
        packed, priorities, versions, _ = zip(*unrolls, strict=True)
        lag = schedule.updates_after(iteration) - sum(versions) / len(versions)
        self.servers.sums.update(lag=lag, batches=1)
        self.iteration += 1
        version = schedule.updates_after(self.iteration)
        if self.replay is None:
            self._due.append(_Update(iteration, version, Fetch(np.zeros(0), None, list(packed))))
            return True
        self.replay.add(packed, priorities)
        done, due = (schedule.calls_by(schedule.stages[0], iteration + n) for n in range(2))
        self._due += (_Update(n, version if n == due - 1 else None) for n in range(done, due))
        return True

    def _submit_batches(self) -> bool:
        """Draws the next batches, and hands over those that have come. Returns whether any had."""
        for update in itertools.islice(self._due, _BATCHES_AHEAD):
            if self.replay and (update.fetch is None or update.fetch.failed):
                update.fetch = self.replay.draw(self._batch_size)
        if not self._due or len(self._learning) >= self.learners.depth:
            return False
        update, fetch = self._due[0], self._due[0].fetch
        assert fetch is not None
        if fetch.awaited:
            return False
        room, wants_policy = self._layout.room_for(fetch.packed), update.version is not None
        batch = Batch(fetch.packed, room, fetch.priorities, update.counter, wants_policy)
        self._learning.append((self._due.popleft(), self.learners.submit(batch)))
        return True

    def _publish_outcomes(self) -> None:
        while self._learning and self._learning[0][1].done():
            update, learned = self._learning.popleft()
            priorities, policy = learned.result()
            if self.replay and update.fetch and priorities is not None:
                self.replay.update(update.fetch.numbers, priorities)
            if policy is not None and update.version is not None:
                self.servers.publish(policy, update.version)

    def _wait(self, end: int) -> None:
        """Waits for any message, and charges the time to the tier that holds the run up."""
        learners_are_full = len(self._learning) >= self.learners.depth
        wants_rounds = self.iteration < end and self.servers.limiter.expects_rounds
        waited = self.coordinator.poll()
        if self._due and not learners_are_full:
            self.clock.seconds["replay"] += waited
        elif learners_are_full or (self._learning and not wants_rounds):
            self.clock.seconds["learner"] += waited
        else:
            self._waited_for_servers += waited
        if self.replay:
            self.replay.replace_hung_shards()

    def _charge_wait_for_servers(self) -> None:
        """Divides it as the busiest server's time was. Any rest is the network's."""
        seconds = max((x.seconds for x in self.servers.members), key=lambda x: sum(x.values()))
        waited, working = self._waited_for_servers, sum(seconds.values())
        explained = min(waited, working)
        shares = {name: explained * x / working if working else 0.0 for name, x in seconds.items()}
        for name, total in (shares | {"transfer": waited - explained}).items():
            self.clock.seconds[name] += total - self._charged[name]
            self._charged[name] = total

    def _report(self) -> BlockReport:
        servers, sums = self.servers, self.servers.sums
        if self.replay:
            sums["lost"] += self.replay.lost_unrolls * self._layout.length
            self.replay.lost_unrolls = 0
        played = max(sums["rows"], 1)
        taken = max(sums["batches"] * self.program.schedule.steps_per_iteration, 1)
        costs = (
            sums["sent_bytes"] / played,
            1e6 * (sums["cpu"] - sums["policy_cpu"]) / played,
            1e6 * sums["coordinator_cpu"] / taken,
        )
        others = metrics_of(sums) | dict(zip(_COSTS, costs, strict=True)) | servers.logged.means()
        return BlockReport(jax.device_get(self.learner.totals), servers.totals.copy(), others)
