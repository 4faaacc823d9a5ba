"""The stepped loop: the host steps environments while a compiled learner works beside it.

Iterations are grouped in rounds. While the learner takes one round, the host collects the next
with the policy as it stood before both. Rounds are counted from the start of the run, so the
policy of every step is fixed whatever the timing. With no lag, a round is one iteration and the
host waits for it.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fulltilt.core.experience import Rollout
from fulltilt.engine import backend
from fulltilt.engine.collector import Collector
from fulltilt.engine.loop import Loop, Report
from fulltilt.engine.program import Learner, Program
from fulltilt.envs.episodes import Episodes
from fulltilt.replay.ring import Ring
from fulltilt.runs import trees
from fulltilt.runs.clock import Clock
from fulltilt.runs.files import Arrays


class SteppedLoop(Loop):
    def __init__(
        self,
        program: Program,
        device: Any,
        clock: Clock,
        data: Ring | None,
        episodes: Episodes,
        lag: int,
    ) -> None:
        super().__init__(program, device, clock, data)
        self.length = program.schedule.plan.rollout_length
        self.round = self._round_length(lag) if lag else 1
        self.collector = Collector(program, episodes, clock, self.round * self.length)
        self._thread = ThreadPoolExecutor(1, "fulltilt-learner") if lag else None
        self.input_shapes = self._set_up()
        self.compiled_block = backend.compile_for(
            device, self.block, self.shapes, self.input_shapes, np.int32(0), donate=True
        )
        # The policy of this round and, with lag, of the next.
        self._policies: list[list[np.ndarray]] = []

    def block(self, learner: Learner, rollouts: Rollout, count: Array) -> tuple[Learner, Any]:
        def iteration(index: Array, learner: Learner) -> Learner:
            rollout = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, index * self.length, self.length),
                rollouts,
            )
            ticks = learner.iteration * self.length + jnp.arange(self.length)
            step = self.program.time_step(rollout.step, ticks)
            return self.program.learn(learner, rollout._replace(step=step))

        learner = jax.lax.fori_loop(0, count, iteration, learner)
        return learner, self._policy_copy(learner)

    def advance(self, iterations: int) -> Report:
        end, pending = self.iteration + iterations, deque[Future]()
        while self.iteration < end:
            count = min(end - self.iteration, self.round - self.iteration % self.round)
            rollouts = self.collector.collect(self._policies[0], count * self.length)
            work = self._prepare(rollouts, count)
            self.iteration += count
            finishes_round = self.iteration % self.round == 0
            if finishes_round:
                del self._policies[0]
            with self.clock.phase("learner"):
                if self._thread is None:
                    self._take(work, count, finishes_round)
                else:
                    # Queued before the wait, so that the learner goes straight on to it.
                    pending.append(self._thread.submit(self._take, work, count, finishes_round))
                while len(pending) > (self.iteration < end):
                    pending.popleft().result()
        return Report(jax.device_get(self.learner.totals), self.collector.episodes.totals.copy())

    def begin(self, seed: int) -> None:
        super().begin(seed)
        self.collector.begin()
        self.start_from(self.learner.state)

    def start_from(self, state: Any) -> None:
        super().start_from(state)
        policy = [np.array(leaf) for leaf in jax.tree.leaves(self.program.algo.policy(state))]
        self._policies = [policy] * self._policies_held

    def snapshot(self) -> Arrays:
        return (
            super().snapshot()
            | self.collector.snapshot()
            | trees.to_arrays(self._policies, "acting")
        )

    def restore(self, arrays: Arrays) -> bool:
        super().restore(arrays)
        shapes = [
            jax.tree.leaves(self.program.algo.policy(self.shapes.state))
        ] * self._policies_held
        self._policies = trees.from_arrays(shapes, arrays, "acting")
        return self._reopen(arrays)

    def reopen_episodes(self) -> bool:
        return self._reopen(self.collector.snapshot())

    def clear_totals(self) -> None:
        super().clear_totals()
        self.collector.episodes.totals[:] = 0

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)

    @property
    def _policies_held(self) -> int:
        return 2 if self._thread else 1

    def _round_length(self, lag: int) -> int:
        return self.program.schedule.round_length(lag)

    def _set_up(self) -> Any:
        """The shapes of what `block` is given."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.round * self.length, *x.shape), x.dtype),
            self.collector.row_shapes,
        )

    def _prepare(self, rollouts: Rollout, count: int) -> Any:
        """On the host's thread: the work that `_learn` is given."""
        return rollouts

    def _learn(self, work: Any, count: int) -> list[Array]:
        self.learner, policy = self.compiled_block(self.learner, work, np.int32(count))
        return policy

    def _take(self, work: Any, count: int, finishes_round: bool) -> None:
        policy = jax.block_until_ready(self._learn(work, count))
        if finishes_round:
            self._policies.append([np.asarray(leaf) for leaf in policy])

    def _policy_copy(self, learner: Learner) -> list[Array]:
        """A real copy: the learner's own buffers are given away at its next call."""
        return [jnp.copy(x) for x in jax.tree.leaves(self.program.algo.policy(learner.state))]

    def _reopen(self, arrays: Arrays) -> bool:
        if not (continued := self.collector.restore(arrays)):
            self._cut_episodes()
        return continued

    def _cut_episodes(self) -> None:
        if self.learner.replay is not None:
            cut = backend.compile_for(self.device, Ring.cut, self.learner.replay, donate=True)
            self.learner = self.learner._replace(replay=cut(self.learner.replay))
