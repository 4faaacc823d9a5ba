"""What the stepped loop asks of whatever plays its environments."""

from abc import ABC, abstractmethod
from concurrent.futures import Future

import numpy as np

from fulltilt.core.experience import Rollout
from fulltilt.engine.collectors.policy_runner import PolicyRunner
from fulltilt.profiling.clock import Clock
from fulltilt.system.files import Arrays

# The leaves of a policy.
Weights = list[np.ndarray]


class Collector(ABC):
    acting: PolicyRunner
    clock: Clock
    seed: int
    metric_names: tuple[str, ...] = ()

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def start_from(self, policy: Weights, updates: int) -> None:
        """Act with this policy, and forget any others."""

    @abstractmethod
    def publish(self, policy: Weights, updates: int) -> None:
        """The learner's thread calls this after each round."""

    @abstractmethod
    def collect(self, first: int, count: int) -> Rollout:
        """The rows of `count` iterations, in new arrays that are padded to a whole round."""

    def wait(self, learning: Future) -> None:
        with self.clock.phase("learner"):
            learning.result()

    @abstractmethod
    def totals(self) -> tuple[np.ndarray, dict[str, float]]:
        """Since they were cleared: the sums of finished episodes, and any metrics of its own."""

    @abstractmethod
    def clear_totals(self) -> None: ...

    @abstractmethod
    def snapshot(self) -> Arrays: ...

    @abstractmethod
    def restore(self, arrays: Arrays) -> bool:
        """Whether the episodes that were open go on."""
