"""The host loop with its replay on the host, for compressed images and for hindsight.

The buffer holds references in the place of images, and is sampled as any other. While the learner
takes one round's batches, the host collects the next round, draws its batches and decodes them. The
priorities that a round gives come into force together with its policy.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree

from fulltilt.core.experience import Rollout
from fulltilt.core.plan import Plan
from fulltilt.core.spaces import ObservationSpec
from fulltilt.engine.collectors.base import Collector
from fulltilt.engine.loops.host import HostLoop
from fulltilt.engine.loops.host_replay import HostReplay
from fulltilt.engine.program import LearnerState, Program
from fulltilt.profiling.clock import Clock
from fulltilt.system import trees
from fulltilt.system.files import Arrays

# Rounds are made short enough for their decoded batches to fit in this.
_ROUND_BYTES = 32_000_000


def suits(plan: Plan, observations: ObservationSpec) -> bool:
    """Whether this plan's replay can be compressed."""
    frames = [part for part in observations.parts if part.is_byte_image]
    # Hindsight computes rewards from the goals, and copies them from one part to another.
    has_frames = bool(frames) and not (
        plan.hindsight and any(part.path[:1] == ("desired_goal",) for part in frames)
    )
    return has_frames and len(plan.stages) == 1 and plan.samplers[0].allows_compression


def is_chosen(asked: bool | None, plan: Plan, observations: ObservationSpec) -> bool:
    """Whether replay is compressed, for an environment that is stepped on the host."""
    return asked is not False and suits(plan, observations)


class HostReplayLoop(HostLoop):
    def __init__(
        self,
        program: Program,
        device: jax.Device | Sharding,
        clock: Clock,
        make_replay: Callable[[Program, int, int], HostReplay],
        make_collector: Callable[[int, int], Collector],
        lag: int,
    ) -> None:
        """Like the collector, replay is made for a length of round and the rounds in flight."""
        self._make_replay = make_replay
        super().__init__(program, device, clock, None, make_collector, lag)

    def _round_length(self, lag: int) -> int:
        schedule, (stage,) = self.program.schedule, self.program.schedule.stages
        iteration = schedule.rate(stage) * trees.size_in_bytes(self.program.batch_shapes(0))
        return max(1, min(super()._round_length(lag), math.floor(_ROUND_BYTES / iteration)))

    def _set_up(self) -> Any:
        self.replay = self._make_replay(self.program, self.round, self._in_flight)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.replay.updates_per_round, *x.shape), x.dtype),
            self.program.batch_shapes(0),
        )

    def _reported_like(self) -> PyTree:
        return super()._reported_like(), "priorities"

    def block(
        self, learner: LearnerState, batches: PyTree, count: Array
    ) -> tuple[LearnerState, Any]:
        program = self.program.with_coefficients(learner.coefficients)
        schedule, (stage,) = program.schedule, program.schedule.stages
        done, due = (schedule.calls_by(stage, learner.iteration + n) for n in (0, count))

        def update(counter: Array, carried: PyTree) -> Any:
            state, totals, priorities = carried
            batch = jax.tree.map(lambda x: x[counter - done], batches)
            state, metrics, new = program.step(0, state, batch, learner.seed, counter)
            priorities = priorities if new is None else priorities.at[counter - done].set(new)
            return state, totals.add(metrics), priorities

        start = (
            learner.state,
            learner.totals[0],
            jnp.zeros((len(batches.reward), self.replay.batch_size)),
        )
        state, totals, priorities = jax.lax.fori_loop(done, due, update, start)
        learner = learner._replace(
            state=state, totals=(totals,), iteration=learner.iteration + count
        )
        return learner, (self._policy_copy(learner), priorities)

    def begin(self, seed: int) -> None:
        super().begin(seed)
        self.replay.begin(seed)

    def snapshot(self) -> Arrays:
        return super().snapshot() | self.replay.snapshot()

    def restore(self, arrays: Arrays) -> bool:
        self.replay.restore(arrays, self.collector.seed)
        return super().restore(arrays)

    def replay_bytes(self) -> int:
        return self.replay.nbytes

    def _prepare(self, rollouts: Rollout, count: int) -> Any:
        with self.clock.phase("replay"):
            batches, priorities = self.replay.feed(
                self.program.to_store(rollouts), self.iteration, count
            )
        with self.clock.phase("transfer"):
            return jax.device_put(batches, self.device), priorities

    def _learn(self, work: PyTree, count: int) -> list[Array]:
        batches, new_priorities = work
        self.learner, (policy, priorities) = self.compiled_block(
            self.learner, batches, np.int32(count)
        )
        new_priorities[:] = np.asarray(priorities)[: len(new_priorities)]
        return policy

    def _cut_episodes(self) -> None:
        self.replay.cut()
