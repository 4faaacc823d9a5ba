"""An environment that samples its physical parameters at each reset."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import gymnasium as gym
import numpy as np

from fulltilt.core.errors import InputError

Choices = Mapping[str, Sequence[float]]


class VariedEnv(gym.Env):
    """An environment whose parameters are each sampled uniformly from a few choices.

    Args:
        test_set: Which choices: 0 for the training set, or a test set, counted from 1.
    """

    training_set: ClassVar[Choices]
    test_sets: ClassVar[Sequence[Choices]]

    def __init__(self, test_set: int = 0) -> None:
        if test_set not in range(len(self.test_sets) + 1):
            raise InputError(
                f"test_set is {test_set!r}. Use 0 for the training set, or a test set from 1 to "
                f"{len(self.test_sets)}."
            )
        self.test_set = test_set
        self.parameters: dict[str, float] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        super().reset(seed=seed)
        choices = (self.training_set, *self.test_sets)[self.test_set]
        self.parameters = {k: self.np_random.choice(v).item() for k, v in choices.items()}
        return self.begin(), {}

    def begin(self) -> np.ndarray:
        """Applies the parameters, and returns the first observation."""
        raise NotImplementedError
