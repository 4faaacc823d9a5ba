"""Environments on the host, behind one small interface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.envs import contract

_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})
_BOOLEANS = frozenset({bool, np.bool_})


class Outcome(NamedTuple):
    """One step of every environment, in arrays that no environment holds and nobody changes."""

    # What the step led to, before any reset.
    observation: Parts
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    any_ended: bool
    # The reward and the termination that a learner is told, where those differ.
    told: tuple[np.ndarray, np.ndarray] | None = None


class Simulators(Protocol):
    count: int
    # Whether each episode starts from a seed that it is given, and so can be played again.
    takes_seeds: bool
    # The environments that will spend the next step on a reset, if any do.
    resetting: np.ndarray | None

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        """Start new episodes where a seed is given. Only those rows of the result mean anything."""

    def step(self, actions: np.ndarray) -> Outcome: ...


def where_rows(mask: np.ndarray, new: np.ndarray | int, old: np.ndarray) -> np.ndarray:
    return np.where(mask.reshape(-1, *[1] * (old.ndim - 1)), new, old)


class EnvList:
    """Single environments, stepped in turn."""

    takes_seeds = True
    resetting: np.ndarray | None = None

    def __init__(self, envs: Sequence[gym.Env], spec: ObservationSpec) -> None:
        self.envs, self.spec, self.count = envs, spec, len(envs)
        self._never = np.zeros(self.count, bool)
        # Most spaces are one array, and those skip the walk through a nested observation.
        first = spec.parts[0]
        self._shape = None if first.path else first.shape
        self._dtypes = (first.dtype, np.dtype(float)) if first.kind == "real" else (first.dtype,)
        self._layout = [((self.count, *part.shape), part.dtype) for part in spec.parts]

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        observation = self.spec.empty(self.count)
        for i, seed in seeds.items():
            contract.reset(self.envs[i], self.spec, observation, i, seed=seed)
        return observation

    def step(self, actions: np.ndarray) -> Outcome:
        observation = tuple([np.empty(*layout) for layout in self._layout])
        return self.step_only(range(self.count), actions, observation)

    def step_only(self, copies: Iterable[int], actions: np.ndarray, observation: Parts) -> Outcome:
        """Step some copies, and write their rows of `observation`. The others earn nothing.

        Values of the usual types need no further checks, which keeps a cheap step cheap.
        """
        rewards = np.zeros(self.count, np.float32)
        terminations = truncations = self._never
        # An environment may keep its action or change it in place.
        actions = actions.copy()
        for i in copies:
            env = self.envs[i]
            value, reward, terminated, truncated, _ = contract.step(env, actions[i])
            rewards[i] = reward if type(reward) in _NUMBERS else contract.rewards(env, reward, 1)[0]
            if getattr(value, "shape", 0) == self._shape and value.dtype in self._dtypes:
                observation[0][i] = value
            else:
                contract.receive(self.spec, value, observation, i)
            if type(terminated) not in _BOOLEANS:
                terminated = contract.flags(env, "terminated", terminated, 1)[0]
            if type(truncated) not in _BOOLEANS:
                truncated = contract.flags(env, "truncated", truncated, 1)[0]
            if terminated or truncated:
                terminations, truncations = terminations.copy(), truncations.copy()
                terminations[i], truncations[i] = terminated, truncated
        any_ended = terminations is not self._never
        return Outcome(observation, rewards, terminations, truncations, any_ended)
