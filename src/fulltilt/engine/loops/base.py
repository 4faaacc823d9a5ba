"""What every loop offers to the code that drives it, and the learner that each one holds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from jaxtyping import PyTree

from fulltilt.core.plan import COUNT
from fulltilt.deploy.policy import CRITIC
from fulltilt.engine.program import LearnerState, Program, Totals
from fulltilt.envs.control import Changes
from fulltilt.profiling.clock import Clock
from fulltilt.replay import checkpoints
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.system import backend, trees
from fulltilt.system.files import Arrays


class BlockReport(NamedTuple):
    """A loop's metrics, summed since `clear_totals` was last called."""

    stages: tuple[Totals, ...]
    # The number of finished episodes, the sum of their returns and of their lengths.
    episodes: np.ndarray
    # The loop's own metrics and the user's, as means.
    others: Mapping[str, float] = {}

    def means(self) -> dict[str, float]:
        means = {}
        if self.episodes[0]:
            count, returns, lengths = self.episodes.tolist()
            means = {"episode_return": returns / count, "episode_length": lengths / count}
        for sums, calls in self.stages:
            if calls:
                means |= {
                    k: float(v) / (1 if k.endswith(COUNT) else int(calls)) for k, v in sums.items()
                }
        return {**means, **self.others}


class Loop(ABC):
    """A training loop. Making one compiles it, and `begin` or `restore` gives it a state."""

    learner: LearnerState
    # The way from a callback to the environments, if those are on a host.
    changes: Changes | None = None

    def __init__(
        self,
        program: Program,
        device: jax.Device | Sharding,
        clock: Clock,
        data: ReplayBuffer | None,
    ) -> None:
        """`data` is a dataset on the host, for the learner to hold on the device."""
        self.program, self.device, self.clock, self._data = program, device, clock, data
        self.shapes: LearnerState = program.learner_shapes._replace(
            data=jax.eval_shape(lambda buffer: buffer, data)
        )
        self.iteration = 0

    @property
    def metric_names(self) -> list[str]:
        return [name for stage in self.program.metric_names for name in stage]

    @abstractmethod
    def advance(self, iterations: int) -> BlockReport:
        """Collects and learns. How a run is cut into these calls never changes its result."""

    def begin(self, seed: int) -> None:
        program, arguments = self.program, (np.uint32(seed), self.program.coefficients)
        with self.clock.phase("compile"):
            init = backend.compile_for(
                self.device,
                program.init,
                *arguments,
                once=True,
                identity=program.identity("init"),
                like=program.learner_shapes,
                gpu=program.gpu,
            )
        self.learner = init(*arguments)
        self._load_data()

    def start_from(self, state: PyTree) -> None:
        """After `begin`, put another state in the place of the fresh one."""
        self.learner = self.learner._replace(state=state)

    def snapshot(self) -> Arrays:
        arrays = trees.to_arrays(_saved_part(self.learner), "learner")
        if self.learner.replay is not None:
            arrays |= checkpoints.to_arrays(self.learner.replay)
        return arrays

    def restore(self, arrays: Arrays) -> bool:
        """Loads a checkpoint. Returns whether the episodes in progress go on, which is exact."""
        for index, totals in enumerate(self.shapes.totals):
            # An earlier version may have logged fewer metrics. The stage's sums then start again.
            zeros = trees.to_arrays(self._zeros(totals), f"learner.totals.{index}")
            if not zeros.keys() <= arrays.keys():
                arrays = arrays | zeros
        learner = trees.from_arrays(_saved_part(self.shapes), arrays, "learner")
        learner = learner._replace(coefficients=self.program.coefficients)
        if self.shapes.replay is not None:
            learner = learner._replace(replay=checkpoints.from_arrays(self.shapes.replay, arrays))
        self.learner, self.iteration = backend.place(learner, self.device), int(learner.iteration)
        self._load_data()
        return True

    def reopen_episodes(self) -> bool:
        """Resumes the episodes in progress after something else has used their environments."""
        return True

    def recover(self) -> bool:
        """After an error in `advance`, go back to a state that can be saved, if there is one."""
        return False

    def clear_totals(self) -> None:
        self.learner = self.learner._replace(totals=self._zeros(self.shapes.totals))

    def policy(self) -> Arrays:
        """What a trained run needs: the policy, and the critic that gives its Q-values."""
        algo, state = self.program.algo, self.learner.state
        arrays = trees.to_arrays(algo.policy(state)) | trees.to_arrays(algo.critic(state), CRITIC)
        return {name: array.copy() for name, array in arrays.items()}

    def replay_bytes(self) -> int:
        buffers = [buffer for buffer in (self.shapes.replay, self.shapes.data) if buffer]
        return trees.size_in_bytes(
            [(buffer.rows, getattr(buffer, "memories", ())) for buffer in buffers]
        )

    def is_finite(self) -> bool:
        return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self.learner.state))

    def close(self) -> None:  # noqa: B027
        """Stop anything that runs in the background."""

    def _load_data(self) -> None:
        with self.clock.phase("transfer"):
            self.learner = self.learner._replace(data=backend.place(self._data, self.device))

    def _zeros(self, shapes: PyTree) -> Any:
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        return jax.device_put(zeros, self.device)


def _saved_part(learner: LearnerState) -> LearnerState:
    """Replay is saved in a format of its own. The configuration gives data and coefficients."""
    return learner._replace(replay=None, data=None, coefficients=None)
