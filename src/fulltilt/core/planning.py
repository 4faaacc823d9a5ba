"""What a model-based algorithm is told about a task, beyond its spaces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# From batches of observations, actions and next observations, in the environment's units.
Reward = Callable[[Any, Any, Any], Any]

EXAMPLE = (
    "def planner_reward(self, observation, action, next_observation): "
    "return next_observation[:, 0] - 0.1 * jax.numpy.sum(action**2, axis=1)"
)


@dataclass(frozen=True)
class Planning:
    """An environment's reward function and hints, for model-based algorithms.

    The tuples hold indices into an observation.
    """

    # A run folder holds no code, so a run that is loaded may lack this until it meets its task.
    reward: Reward | None = None
    # Values that say nothing about what happens next.
    ignored: tuple[int, ...] = ()
    # Values that a model is shown as a sine and a cosine.
    angles: tuple[int, ...] = ()
    # Values that are predicted outright, and not by their change.
    absolute: tuple[int, ...] = ()

    def hints(self) -> dict[str, tuple[int, ...]]:
        return {"ignored": self.ignored, "angles": self.angles, "absolute": self.absolute}
