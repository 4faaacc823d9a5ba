"""Environments on the host, behind one small interface."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Parts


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


def receive(spec: ObservationSpec, observation: Any, into: Parts, rows: Any) -> None:
    """Copy an observation at once: environments may reuse its arrays."""
    try:
        for stored, value in zip(into, spec.split(observation), strict=True):
            if np.size(value) != stored[rows].size:
                raise ValueError(f"its shape is {np.shape(value)}")
            stored[rows] = value
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise InputError(
            f"The environment returned an observation that does not fit its space, {spec}: "
            f"{error}. Correct its observation_space."
        ) from error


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
        self._shape = None if spec.parts[0].path else spec.parts[0].shape
        self._layout = [((self.count, *part.shape), part.dtype) for part in spec.parts]

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        observation = self.spec.empty(self.count)
        for i, seed in seeds.items():
            receive(self.spec, self.envs[i].reset(seed=seed)[0], observation, i)
        return observation

    def step(self, actions: np.ndarray) -> Outcome:
        observation = tuple([np.empty(*layout) for layout in self._layout])
        reward, terminated, truncated = np.empty(self.count, np.float32), self._never, self._never
        for i, env in enumerate(self.envs):
            seen, gained, terminal, timed_out, _ = env.step(actions[i])
            reward[i : i + 1] = gained
            if getattr(seen, "shape", 0) == self._shape:
                observation[0][i] = seen
            else:
                receive(self.spec, seen, observation, i)
            if terminal or timed_out:
                terminated, truncated = terminated.copy(), truncated.copy()
                terminated[i], truncated[i] = terminal, timed_out
        return Outcome(observation, reward, terminated, truncated, terminated is not self._never)


class SingleEpisodes:
    """Copies that each rest from the end of an episode until all are reset.

    One game can last fifty times as long as the others, which would all be emulated meanwhile.
    """

    takes_seeds = True
    resetting: np.ndarray | None = None

    def __init__(self, copies: Sequence[Simulators]) -> None:
        self._copies, self.count = copies, len(copies)

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        if len(seeds) == self.count:
            self._last: dict[int, Outcome] = {}
            first = (copy.reset({0: seeds[i]}) for i, copy in enumerate(self._copies))
            self._first = tuple(map(np.concatenate, zip(*first, strict=True)))
        return self._first

    def step(self, actions: np.ndarray) -> Outcome:
        """A copy that rests repeats its last step."""
        for i, copy in enumerate(self._copies):
            if i not in self._last or not self._last[i].any_ended:
                self._last[i] = copy.step(actions[i : i + 1])
        seen, reward, terminated, truncated, ended, _ = zip(*self._last.values(), strict=True)
        parts = tuple(map(np.concatenate, zip(*seen, strict=True)))
        flags = np.concatenate(terminated), np.concatenate(truncated)
        return Outcome(parts, np.concatenate(reward), *flags, any(ended))
