"""Collecting rollouts from environments on the host."""

import time
from typing import Any

import jax
import numpy as np

from fulltilt.core.errors import diverged
from fulltilt.core.experience import Rollout
from fulltilt.engine.acting import Acting
from fulltilt.engine.program import Program, Seen
from fulltilt.envs.episodes import Episodes
from fulltilt.envs.realign import Realigner
from fulltilt.runs import trees
from fulltilt.runs.clock import Clock
from fulltilt.runs.files import Arrays


class Collector:
    def __init__(self, program: Program, episodes: Episodes, clock: Clock, length: int) -> None:
        """Each policy collects `length` steps."""
        self.program, self.episodes, self.clock, self.length = program, episodes, clock, length
        shapes = program.rollout_shapes
        seen: Any = Seen(*shapes.step[:4])
        self.row_shapes: Rollout = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), shapes._replace(step=seen)
        )
        self._columns, self._structure = jax.tree.flatten(self.row_shapes)
        self.acting = Acting(program, self.row_shapes, episodes.seed, length)
        self._realigner: Realigner | None = None
        self._memory: list[np.ndarray] = []

    def begin(self) -> None:
        with self.clock.phase("environment"):
            self.episodes.begin()
        self._start_from(self.program.init_memory())

    def snapshot(self) -> Arrays:
        memory = jax.tree.unflatten(jax.tree.structure(self.row_shapes.memory), self._memory)
        return trees.to_arrays({"episodes": self.episodes.snapshot(), "memory": memory})

    def restore(self, arrays: Arrays) -> bool:
        prefix = "episodes."
        saved = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        self._start_from(trees.from_arrays(self.row_shapes.memory, arrays, "memory"))
        with self.clock.phase("environment"):
            return self.episodes.restore(saved)

    def collect(self, policy: list[np.ndarray], steps: int) -> Rollout:
        """`steps` rows, in new arrays that are padded to the full length."""
        # Values that are not finite are reported by name, so NumPy need not warn of them.
        with np.errstate(over="ignore", invalid="ignore"):
            step = self._step if self._realigner is None else self._realigned_step
            rows = [step(policy) for _ in range(steps)]
        with self.clock.phase("replay"):
            rows += rows[-1:] * (self.length - steps)
            cells = zip(self._columns, zip(*rows, strict=True), strict=True)
            columns = [np.array(column, like.dtype) for like, column in cells]
            return jax.tree.unflatten(self._structure, columns)

    def _step(self, policy: list[np.ndarray]) -> list[Any]:
        """One step of every environment, as the leaves of a `Rollout`."""
        episodes, seconds, started = self.episodes, self.clock.seconds, time.perf_counter()
        inputs = [*episodes.observation, episodes.last_action, episodes.last_reward, episodes.first]
        inputs += self._memory
        action, *rest = self.acting(policy, episodes.ticks, inputs)
        self._memory, extras = rest[: len(self._memory)], rest[len(self._memory) :]
        # Only NaN differs from itself, and this is the quickest way to ask.
        if (square := np.vdot(action, action)) != square:
            raise diverged("the policy's action", episodes.ticks * len(action))
        acted = time.perf_counter()
        observation, reward, terminated, truncated, _, _ = episodes.step(action)
        seconds["inference"] += acted - started
        seconds["environment"] += time.perf_counter() - acted
        return [*inputs, *extras, action, reward, terminated, truncated, *observation]

    def _realigned_step(self, policy: list[np.ndarray]) -> list[Any]:
        assert self._realigner is not None
        while not self._realigner.ready():
            resetting = self.episodes.simulators.resetting
            self._realigner.push(self._step(policy), resetting)
        return self._realigner.pop()

    def _start_from(self, memory: Any) -> None:
        self._memory = [np.asarray(leaf) for leaf in jax.tree.leaves(memory)]
        if not self.episodes.simulators.takes_seeds:
            truncated = [x is self.row_shapes.truncated for x in self._columns].index(True)
            self._realigner = Realigner(self._columns, truncated)
