"""The host loop with its replay on the host, for compressed observations and for hindsight.

The buffer holds references in the place of observations, and is sampled as any other. While the
learner takes one round's batches, the host collects the next round, draws its batches and decodes
them. The priorities that a round gives come into force together with its policy.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, PyTree

from fulltilt.control_flow.delays import scan_with_delay
from fulltilt.core.experience import Rollout
from fulltilt.core.plan import Plan
from fulltilt.core.spaces import ObservationSpec
from fulltilt.engine.blocks import FixedLength, Length
from fulltilt.engine.collectors.base import Collector
from fulltilt.engine.loops.host import HostLoop
from fulltilt.engine.loops.host_replay import HostReplay
from fulltilt.engine.program import LearnerState, Program
from fulltilt.profiling.clock import Clock
from fulltilt.replay.observations import planned_step_bytes, stored_parts
from fulltilt.system import trees
from fulltilt.system.files import Arrays

# Rounds are made short enough for their decoded batches to fit in this.
_ROUND_BYTES = 32_000_000
# A small network trains faster with its replay on the device, so vectors leave only to save this.
_LEAST_BYTES_SAVED = 200_000_000


def suits(plan: Plan, observations: ObservationSpec) -> bool:
    """Whether this plan's replay can be compressed."""
    parts = stored_parts(observations).values()
    # Hindsight computes rewards from the goals, and copies them from one part to another.
    hides_goals = plan.hindsight and any(
        part.path[:1] == ("desired_goal",) or not part.is_byte_image for part in parts
    )
    one_stage = len(plan.stages) == 1 and plan.samplers[0].allows_compression
    return bool(parts) and not hides_goals and one_stage


def has_frames(observations: ObservationSpec) -> bool:
    return any(part.is_byte_image for part in observations.parts)


def is_chosen(asked: bool | None, plan: Plan, observations: ObservationSpec) -> bool:
    """Whether replay is compressed, for an environment that is stepped on the host."""
    if asked is False or not suits(plan, observations):
        return False
    if asked or has_frames(observations):
        return True
    # A sampler of the user's may read the vectors, and would find references.
    is_built_in = type(plan.samplers[0]).__module__.startswith("fulltilt.")
    saved = plan.buffer_size * planned_step_bytes(observations, plan)
    return is_built_in and saved >= _LEAST_BYTES_SAVED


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

    def _set_up(self) -> None:
        self.replay = self._make_replay(self.program, self.round, self._in_flight)
        updates = self.replay.updates_per_round
        batches = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((updates, *x.shape), x.dtype),
            self.program.batch_shapes(0),
        )
        self.input_shapes = self._sent_shapes(batches)
        priorities = jax.ShapeDtypeStruct((updates, self.replay.batch_size), np.float32)
        self._carried_shapes = (self.shapes, priorities)
        self._compile(self._carried_shapes)

    def _sent_shapes(self, batches: PyTree) -> PyTree:
        """From the shapes of a round's batches, those of what the device is given for them."""
        return batches

    def _batch(self, given: PyTree, index: Array) -> PyTree:
        """One update's batch, from what the device was given."""
        return jax.tree.map(lambda x: x[index], given)

    def block(
        self, carried: tuple[LearnerState, Array], batches: PyTree, first: Array, length: Length
    ) -> tuple[tuple[LearnerState, Array], Any]:
        """The `batches`, and the priorities that are carried, begin at iteration `first`."""
        learner, priorities = carried
        program = self.program.with_coefficients(learner.coefficients)
        schedule, (stage,) = program.schedule, program.schedule.stages
        count = length.iterations if isinstance(length, FixedLength) else length
        base, done, due = (
            schedule.calls_by(stage, n)
            for n in (first, learner.iteration, learner.iteration + count)
        )

        def update(counter: Array, carried: PyTree) -> Any:
            state, totals, priorities = carried
            batch = self._batch(batches, counter - base)
            state, metrics, new = program.step(0, state, batch, learner.seed, counter)
            priorities = priorities if new is None else priorities.at[counter - base].set(new)
            return state, totals.add(metrics), priorities

        learning = (learner.state, learner.totals[0], priorities)
        if not isinstance(length, FixedLength):
            learning = jax.lax.fori_loop(done, due, update, learning)
        elif (calls := length.calls_of(0, stage.delay)).number:
            counters = done + jnp.arange(calls.number)
            learning = scan_with_delay(
                lambda x, counter: update(counter, x), learning, counters, stage.delay, calls.phase
            )
        state, totals, priorities = learning
        learner = learner._replace(
            state=state, totals=(totals,), iteration=learner.iteration + count
        )
        return (learner, priorities), self._policy_copy(learner)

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

    def close(self) -> None:
        super().close()
        self.replay.close()

    def _prepare(self, rollouts: Rollout, count: int) -> Any:
        with self.clock.phase("replay"):
            batches, priorities = self.replay.feed(
                self.program.to_store(rollouts), self.iteration, count, self.replay.decoded
            )
        with self.clock.phase("transfer"):
            return self.compiled_block, jax.device_put(batches, self.device), priorities

    def _learn(self, work: PyTree, first: int, count: int) -> list[Array]:
        block, batches, new_priorities = work
        carried = (self.learner, self._zeros(self._carried_shapes[1]))
        (self.learner, priorities), policy = block(
            carried, batches, np.int32(first), first=first, count=count
        )
        new_priorities[:] = np.asarray(priorities)[: len(new_priorities)]
        return policy

    def _cut_episodes(self) -> None:
        self.replay.cut()
