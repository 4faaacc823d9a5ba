"""A log beside what one policy would have done at each of its steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fulltilt.core.spaces import Parts
from fulltilt.data import episodes, storage
from fulltilt.data.dataset import Dataset
from fulltilt.deploy.policy import Policy
from fulltilt.system import memory


class Columns(NamedTuple):
    observation: Parts
    next_observation: Parts
    # The rows of each step's history, oldest first.
    shown: Any
    # In an algorithm's units, or the index of a combination of discrete values.
    action: Any
    reward: Any
    goes_on: Any
    # The policy's action, or its chance of each choice: at this step and at the next.
    chosen: Any = None
    next_chosen: Any = None

    def windows(self, rows: Any) -> tuple[Parts, Parts]:
        """What the policy sees before and after these steps. It takes NumPy or JAX arrays."""
        before = tuple(part[self.shown[rows]] for part in self.observation)
        after = tuple(
            old.__array_namespace__().concat([old[:, 1:], new[rows][:, None]], axis=1)
            for old, new in zip(before, self.next_observation, strict=True)
        )
        return before, after


class Decisions:
    """The policy is only ever called on raw observations, so its own scalers always apply."""

    def __init__(self, policy: Policy, data: Dataset, *, sample: bool, epsilon: float) -> None:
        spec, split = policy.task.actions, policy.task.observations.split
        self.data = data = data._aligned(policy.task.observations, spec)
        self.history, self.continuous = policy.history, spec.kind == "continuous"
        back = np.minimum(np.arange(self.history)[::-1], episodes.times(data._ended)[:, None])
        action = spec.from_env(data.actions)
        self.columns = Columns(
            split(data.observations),
            split(data.next_observations),
            (np.arange(len(data))[:, None] - back).astype(np.int32),
            action if self.continuous else spec.to_choice(action),
            data.rewards,
            ~data.terminations,
        )
        self._width = spec.size if self.continuous else spec.choices
        needed = 16 * len(data) * self._width
        memory.require(needed, memory.available_bytes(), "The estimate", "Use fewer episodes.")

        def choose(window: Parts) -> np.ndarray:
            if self.continuous:
                return policy.actions(window)
            return policy.acting_chances(window, sample=sample, epsilon=epsilon)

        chosen, next_chosen = (self.over_rows(choose, after=after) for after in (False, True))
        self.columns = self.columns._replace(chosen=chosen, next_chosen=next_chosen)

    def over_rows(self, function: Callable[[Parts], Any], *, after: bool = False) -> np.ndarray:
        size = self.history * self.data.observation_spec.size + self._width + 256
        pieces = storage.pieces((len(self.data), size))
        results = [function(self.columns.windows(piece)[after]) for piece in pieces]
        return np.concatenate(results, dtype=np.float32)

    def of_logged_action(self, chances: np.ndarray) -> np.ndarray:
        return chances[np.arange(len(chances)), self.columns.action].astype(np.float64)
