"""The host loop: the host steps environments while a compiled learner works concurrently.

Iterations are grouped in rounds, counted from the start of the run. The acting policy is synced
once a round. While the learner takes one round, a collector gathers the next.

With no policy lag, a round is one iteration and the host waits for it, though its early stages run
while it is collected. With asynchronous actors, a round is one iteration too, and the collector is
the inference server.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree

from fulltilt.core.experience import Rollout
from fulltilt.engine.blocks import Block, Length, calls_of_one, compile_block, repeat
from fulltilt.engine.collectors.base import Collector
from fulltilt.engine.loops.base import BlockReport, Loop
from fulltilt.engine.program import LearnerState, Program
from fulltilt.engine.schedule import Calls
from fulltilt.profiling.clock import Clock
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.system import backend
from fulltilt.system.files import Arrays

# A checkpoint has an array of this name if its last rollout was broken off by an error.
_BROKEN_OFF = "broken_off"


class HostLoop(Loop):
    def __init__(
        self,
        program: Program,
        device: jax.Device | Sharding,
        clock: Clock,
        data: ReplayBuffer | None,
        make_collector: Callable[[int, int], Collector],
        lag: int,
    ) -> None:
        """The collector is made from the length of a round, and the number of rounds in flight."""
        super().__init__(program, device, clock, data)
        schedule = program.schedule
        self.length = schedule.plan.rollout_length
        self.round = self._round_length(lag) if lag else 1
        self._in_flight = 2 if lag or schedule.actors else 1
        self.collector = make_collector(self.round, self._in_flight)
        self.changes = self.collector.changes
        # Its thread starts with the first work that it is given.
        self._thread = ThreadPoolExecutor(1, "fulltilt-learner")
        self._preparing = self._broken_off = False
        self.compiled_early: Block | None = None
        if schedule.plan.early and self._in_flight == 1 and not program.compress:
            self.compiled_early = compile_block(
                program, device, self._early_stages, self.shapes, longest=1
            )
        self._set_up()

    @property
    def metric_names(self) -> list[str]:
        return [*super().metric_names, *self.collector.metric_names]

    def block(
        self, learner: Any, rollouts: Rollout, first: Array, length: Length
    ) -> tuple[Any, list[Array]]:
        """The `rollouts` begin with that of the iteration numbered `first`."""
        program = self.program.with_coefficients(learner.coefficients)

        def iteration(learner: LearnerState, calls: Calls | None) -> LearnerState:
            start = (learner.iteration - first) * self.length
            rollout = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, start, self.length), rollouts
            )
            learn = program.learn_from if self.compiled_early else program.learn
            return learn(learner, rollout, calls=calls)

        learner = repeat(length, iteration, learner, writes_replay=learner.replay is not None)
        return learner, self._policy_copy(learner)

    def advance(self, iterations: int) -> BlockReport:
        end, pending = self.iteration + iterations, deque[Future]()
        while self.iteration < end:
            count = min(end - self.iteration, self.round - self.iteration % self.round)
            early = self.compiled_early and self._thread.submit(self._learn_early, self.iteration)
            rollouts = self.collector.collect(self.iteration, count)
            self._preparing = True
            work = self._prepare(rollouts, count)
            self._preparing = False
            self.iteration += count
            if early:
                self.collector.wait(early)
            if self._in_flight == 1:
                with self.clock.phase("learner"):
                    self._learn_and_publish(work, count, self.iteration)
            else:
                # Queued before the wait, so that the learner goes straight on to it.
                pending.append(
                    self._thread.submit(self._learn_overlapped, work, count, self.iteration)
                )
            while len(pending) > (self.iteration < end):
                self.collector.wait(pending.popleft())
        return BlockReport(jax.device_get(self.learner.totals), *self.collector.totals())

    def begin(self, seed: int) -> None:
        super().begin(seed)
        self.collector.begin()
        self._sync_policy()

    def start_from(self, state: PyTree) -> None:
        super().start_from(state)
        self._sync_policy()

    def recover(self) -> bool:
        """An environment's error leaves the learner whole. Only the rollout in hand is lost."""
        # The thread takes its work in order, so this waits for all that it has been given.
        self._thread.submit(lambda: None).result()
        donated = any(
            x.is_deleted() for x in jax.tree.leaves(self.learner) if isinstance(x, jax.Array)
        )
        if self._preparing or donated or int(self.learner.iteration) != self.iteration:
            return False
        self._sync_policy()
        self._broken_off = True
        return True

    def snapshot(self) -> Arrays:
        mark = {_BROKEN_OFF: np.array(True)} if self._broken_off else {}
        return super().snapshot() | self.collector.snapshot() | mark

    def restore(self, arrays: Arrays) -> bool:
        super().restore(arrays)
        self._sync_policy()
        return self._reopen(arrays)

    def reopen_episodes(self) -> bool:
        return self._reopen(self.collector.snapshot())

    def clear_totals(self) -> None:
        super().clear_totals()
        self.collector.clear_totals()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _round_length(self, lag: int) -> int:
        return self.program.schedule.round_length(lag)

    def _set_up(self) -> None:
        """Prepares any replay on the host, and compiles `block`."""
        program = self.program
        self.input_shapes: Any = program.rollout_shapes(
            self.round * self.length, program.schedule.width
        )
        self._compile(self.shapes)

    def _compile(self, carried: PyTree) -> None:
        program = self.program
        self.compiled_block = compile_block(
            program,
            self.device,
            self.block,
            carried,
            self.input_shapes,
            np.int32(0),
            longest=self.round,
            identity=program.identity(type(self).__name__, bool(self.compiled_early)),
            report_like=jax.tree.leaves(program.algo.policy(self.shapes.state)),
        )

    def _early_stages(self, learner: LearnerState, length: Length) -> tuple[LearnerState, None]:
        program = self.program.with_coefficients(learner.coefficients)
        return program.learn_early(learner, calls=calls_of_one(length)), None

    def _prepare(self, rollouts: Rollout, count: int) -> Any:
        """On the host's thread: the work that `_learn` is given."""
        return rollouts

    def _learn(self, work: PyTree, first: int, count: int) -> list[Array]:
        self.learner, policy = self.compiled_block(
            self.learner, work, np.int32(first), first=first, count=count
        )
        return policy

    def _learn_early(self, iteration: int) -> None:
        assert self.compiled_early is not None
        with self.clock.detail("learner_beside_seconds"):
            queued = self.compiled_early(self.learner, first=iteration, count=1)
            self.learner, _ = jax.block_until_ready(queued)

    def _learn_overlapped(self, work: PyTree, count: int, end: int) -> None:
        with self.clock.detail("learner_beside_seconds"):
            self._learn_and_publish(work, count, end)

    def _learn_and_publish(self, work: PyTree, count: int, end: int) -> None:
        policy = jax.block_until_ready(self._learn(work, end - count, count))
        if end % self.round == 0:
            updates = self.program.schedule.updates_after(end)
            self.collector.publish([np.asarray(leaf) for leaf in policy], updates)

    def _sync_policy(self) -> None:
        leaves = jax.tree.leaves(self.program.algo.policy(self.learner.state))
        updates = self.program.schedule.updates_after(self.iteration)
        self.collector.start_from([np.array(leaf) for leaf in leaves], updates)

    def _policy_copy(self, learner: LearnerState) -> list[Array]:
        """A real copy: the learner's own buffers are given away at its next call."""
        return [jnp.copy(x) for x in jax.tree.leaves(self.program.algo.policy(learner.state))]

    def _reopen(self, arrays: Arrays) -> bool:
        continued = self.collector.restore(arrays)
        if continued and _BROKEN_OFF in arrays:
            # The episodes are ahead of replay. Going on would join steps that did not follow on.
            self.collector.begin()
            continued = False
        if not continued:
            self._cut_episodes()
        return continued

    def _cut_episodes(self) -> None:
        if (replay := self.learner.replay) is not None:
            cut = backend.compile_for(self.device, type(replay).cut, replay, donate=True, once=True)
            self.learner = self.learner._replace(replay=cut(replay))
