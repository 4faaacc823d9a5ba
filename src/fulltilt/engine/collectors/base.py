"""The interface between the host loop and whatever steps its environments."""

from abc import ABC, abstractmethod
from concurrent.futures import Future

import numpy as np

from fulltilt.core.experience import Rollout
from fulltilt.engine.collectors.policy_runner import PolicyRunner
from fulltilt.envs.control import Changes
from fulltilt.profiling.clock import Clock
from fulltilt.system.files import Arrays

# The leaves of a policy's pytree.
Weights = list[np.ndarray]


class Collector(ABC):
    """Acts in host environments with a policy that the learner publishes, and returns rollouts.

    A round is the iterations between two published policies.
    """

    acting: PolicyRunner
    clock: Clock
    seed: int
    # The way from a callback to the environments.
    changes: Changes
    metric_names: tuple[str, ...] = ()

    @abstractmethod
    def begin(self) -> None:
        """Starts a new episode in every environment."""

    @abstractmethod
    def start_from(self, policy: Weights, updates: int) -> None:
        """Acts with this policy from now on, and forgets any others."""

    @abstractmethod
    def publish(self, policy: Weights, updates: int) -> None:
        """Takes the policy after so many updates. The learner's thread calls it each round."""

    @abstractmethod
    def collect(self, first: int, count: int) -> Rollout:
        """The steps of `count` iterations from `first`, in new arrays padded to a whole round."""

    def wait(self, learning: Future) -> None:
        """Returns when the learner's work is done. A collector may go on acting meanwhile."""
        with self.clock.phase("learner"):
            learning.result()

    @abstractmethod
    def totals(self) -> tuple[np.ndarray, dict[str, float]]:
        """The sums over finished episodes, and its own metrics, since `clear_totals`."""

    @abstractmethod
    def clear_totals(self) -> None: ...

    @abstractmethod
    def snapshot(self) -> Arrays:
        """Its part of a checkpoint."""

    @abstractmethod
    def restore(self, arrays: Arrays) -> bool:
        """Goes back to a snapshot. Returns whether the episodes that were in progress go on."""
