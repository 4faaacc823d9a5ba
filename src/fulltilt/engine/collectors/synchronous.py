"""Collecting rollouts from host environments that all step together.

Each round acts with the policy that was published a fixed number of rounds before it, whatever the
timing, so a run is reproducible.
"""

import time
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.engine.collectors.base import Collector, Weights
from fulltilt.engine.collectors.policy_runner import PolicyRunner, require_finite
from fulltilt.engine.program import Observed, Program
from fulltilt.envs.adapters.realign import AutoresetAligner
from fulltilt.envs.episodes import EpisodeTracker
from fulltilt.profiling.clock import Clock
from fulltilt.system import trees
from fulltilt.system.files import Arrays


class SynchronousCollector(Collector):
    """Acts for every environment, steps them all, and repeats.

    Args:
        program: Gives the policy's function and the shapes of a rollout.
        episodes: The environments.
        clock: Is charged with the time of each phase.
        round_length: The iterations that share one policy.
        in_flight: 2 if the next round is collected while one is learned from, and otherwise 1.
        device: Where the policy runs. The default is the CPU.
    """

    def __init__(
        self,
        program: Program,
        episodes: EpisodeTracker,
        clock: Clock,
        round_length: int,
        in_flight: int,
        device: jax.Device | None = None,
    ) -> None:
        self.program, self.episodes, self.clock, self.seed = program, episodes, clock, episodes.seed
        self._round, self._in_flight, plan = round_length, in_flight, program.schedule.plan
        self.changes = episodes.changes
        row = program.row_shapes(plan.num_envs)
        # A row leaves out the fields of a `TimeStep` that `collect` can fill in afterwards.
        observed: Any = Observed._make(getattr(row.step, name) for name in Observed._fields)
        self._row = row._replace(step=observed)
        self._columns, self._structure = jax.tree.flatten(self._row)
        self.acting = PolicyRunner(
            program, self._row, self.seed, round_length * plan.rollout_length, device
        )
        self._aligner: AutoresetAligner | None = None
        self._memory: list[np.ndarray] = []
        # The policy of this round and, with lag, of the next.
        self._policies: list[Weights] = []

    def begin(self) -> None:
        with self.clock.phase("environment"):
            self.episodes.begin()
        self._start_acting(self.program.init_memory())

    def start_from(self, policy: Weights, updates: int) -> None:
        self._policies = [policy] * self._in_flight

    def publish(self, policy: Weights, updates: int) -> None:
        self._policies.append(policy)

    def totals(self) -> tuple[np.ndarray, dict[str, float]]:
        return self.episodes.totals.copy(), self.episodes.logged.means()

    def clear_totals(self) -> None:
        self.episodes.totals[:] = self.episodes.logged.sums[:] = 0

    def snapshot(self) -> Arrays:
        memory = jax.tree.unflatten(jax.tree.structure(self._row.memory), self._memory)
        saved = {"episodes": self.episodes.snapshot(), "memory": memory, "acting": self._policies}
        return trees.to_arrays(saved)

    def restore(self, arrays: Arrays) -> bool:
        self._policies = trees.from_arrays(self._policies, arrays, "acting")
        self._start_acting(trees.from_arrays(self._row.memory, arrays, "memory"))
        with self.clock.phase("environment"):
            return self.episodes.restore(trees.with_prefix(arrays, "episodes."))

    def collect(self, first: int, count: int) -> Rollout:
        plan, policy = self.program.schedule.plan, self._policies[0]
        if (first + count) % self._round == 0:
            del self._policies[0]
        # Values that are not finite are reported by name, so NumPy need not warn of them.
        with np.errstate(over="ignore", invalid="ignore"):
            next_row = self._step if self._aligner is None else self._aligned_step
            rows = [next_row(policy) for _ in range(count * plan.rollout_length)]
        self.clock.details["reset_seconds"] += self.episodes.reset_seconds
        self.episodes.reset_seconds = 0
        with self.clock.phase("replay"):
            padding = (self._round - count) * plan.rollout_length
            rows += [rows[-1]] * padding
            cells = zip(self._columns, zip(*rows, strict=True), strict=True)
            columns = [np.array(column, like.dtype) for like, column in cells]
            rollout = jax.tree.unflatten(self._structure, columns)
            ticks, index = np.indices(rollout.reward.shape, np.int32)
            elapsed = (ticks + first * plan.rollout_length).astype(np.float32) * plan.num_envs
            step = TimeStep(**rollout.step._asdict(), env_index=index, elapsed=elapsed)
            return rollout._replace(step=step)

    def _step(self, policy: Weights) -> list[np.ndarray]:
        """One step of every environment, as the leaves of a `Rollout`."""
        episodes, seconds, started = self.episodes, self.clock.seconds, time.perf_counter()
        inputs = [*episodes.observation, episodes.last_action, episodes.last_reward, episodes.first]
        inputs += self._memory
        action, *rest = self.acting(policy, episodes.ticks, inputs)
        self._memory, extras = rest[: len(self._memory)], rest[len(self._memory) :]
        require_finite(action, episodes.ticks * len(action))
        acted = time.perf_counter()
        next_observation, reward, terminated, truncated, _, _ = episodes.step(action)
        seconds["inference"] += acted - started
        seconds["environment"] += time.perf_counter() - acted
        return [*inputs, *extras, action, reward, terminated, truncated, *next_observation]

    def _aligned_step(self, policy: Weights) -> list[np.ndarray]:
        """Like `_step`, for a vector environment that may spend a step on an autoreset."""
        assert self._aligner is not None
        while not self._aligner.ready():
            resetting = self.episodes.batch.resetting
            self._aligner.push(self._step(policy), resetting)
        return self._aligner.pop()

    def _start_acting(self, memory: PyTree) -> None:
        self._memory = [np.asarray(leaf) for leaf in jax.tree.leaves(memory)]
        if not self.episodes.batch.takes_seeds:
            truncated = [x is self._row.truncated for x in self._columns].index(True)
            self._aligner = AutoresetAligner(self._columns, truncated)
