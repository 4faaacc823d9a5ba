"""Collecting rollouts from environments that all step together.

A round has the policy that was published a fixed number of rounds before it, whatever the timing.
"""

import time
from typing import Any

import jax
import numpy as np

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
    def __init__(
        self,
        program: Program,
        episodes: EpisodeTracker,
        clock: Clock,
        round_length: int,
        in_flight: int,
        device: Any = None,
    ) -> None:
        """`in_flight` is 2 where the next round is collected while one is learned from, else 1."""
        self.program, self.episodes, self.clock, self.seed = program, episodes, clock, episodes.seed
        self._round, self._in_flight, plan = round_length, in_flight, program.schedule.plan
        row = program.row_shapes(plan.num_envs)
        seen: Any = Observed(*row.step[:4])
        self._row = row._replace(step=seen)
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
        self._take_up(self.program.init_memory())

    def start_from(self, policy: Weights, updates: int) -> None:
        self._policies = [policy] * self._in_flight

    def publish(self, policy: Weights, updates: int) -> None:
        self._policies.append(policy)

    def totals(self) -> tuple[np.ndarray, dict[str, float]]:
        return self.episodes.totals.copy(), {}

    def clear_totals(self) -> None:
        self.episodes.totals[:] = 0

    def snapshot(self) -> Arrays:
        memory = jax.tree.unflatten(jax.tree.structure(self._row.memory), self._memory)
        saved = {"episodes": self.episodes.snapshot(), "memory": memory, "acting": self._policies}
        return trees.to_arrays(saved)

    def restore(self, arrays: Arrays) -> bool:
        prefix = "episodes."
        saved = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        self._policies = trees.from_arrays(self._policies, arrays, "acting")
        self._take_up(trees.from_arrays(self._row.memory, arrays, "memory"))
        with self.clock.phase("environment"):
            return self.episodes.restore(saved)

    def collect(self, first: int, count: int) -> Rollout:
        plan, policy = self.program.schedule.plan, self._policies[0]
        if (first + count) % self._round == 0:
            del self._policies[0]
        # Values that are not finite are reported by name, so NumPy need not warn of them.
        with np.errstate(over="ignore", invalid="ignore"):
            step = self._step if self._aligner is None else self._realigned_step
            rows = [step(policy) for _ in range(count * plan.rollout_length)]
        self.clock.details["reset_seconds"] += self.episodes.reset_seconds
        self.episodes.reset_seconds = 0
        with self.clock.phase("replay"):
            rows += rows[-1:] * ((self._round - count) * plan.rollout_length)
            cells = zip(self._columns, zip(*rows, strict=True), strict=True)
            columns = [np.array(column, like.dtype) for like, column in cells]
            rollout = jax.tree.unflatten(self._structure, columns)
            ticks, index = np.indices(rollout.reward.shape, np.int32)
            elapsed = (ticks + first * plan.rollout_length).astype(np.float32) * plan.num_envs
            return rollout._replace(step=TimeStep._make([*rollout.step, index, elapsed, None]))

    def _step(self, policy: list[np.ndarray]) -> list[Any]:
        """One step of every environment, as the leaves of a `Rollout`."""
        episodes, seconds, started = self.episodes, self.clock.seconds, time.perf_counter()
        inputs = [*episodes.observation, episodes.last_action, episodes.last_reward, episodes.first]
        inputs += self._memory
        action, *rest = self.acting(policy, episodes.ticks, inputs)
        self._memory, extras = rest[: len(self._memory)], rest[len(self._memory) :]
        require_finite(action, episodes.ticks * len(action))
        acted = time.perf_counter()
        observation, reward, terminated, truncated, _, _ = episodes.step(action)
        seconds["inference"] += acted - started
        seconds["environment"] += time.perf_counter() - acted
        return [*inputs, *extras, action, reward, terminated, truncated, *observation]

    def _realigned_step(self, policy: list[np.ndarray]) -> list[Any]:
        assert self._aligner is not None
        while not self._aligner.ready():
            resetting = self.episodes.batch.resetting
            self._aligner.push(self._step(policy), resetting)
        return self._aligner.pop()

    def _take_up(self, memory: Any) -> None:
        self._memory = [np.asarray(leaf) for leaf in jax.tree.leaves(memory)]
        if not self.episodes.batch.takes_seeds:
            truncated = [x is self._row.truncated for x in self._columns].index(True)
            self._aligner = AutoresetAligner(self._columns, truncated)
