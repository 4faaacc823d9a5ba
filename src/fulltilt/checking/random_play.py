"""Playing an environment with random actions, through the same checks that training applies."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import ACTION_MASK, Info
from fulltilt.envs import sharing
from fulltilt.envs.batch import EnvBatch
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EVALUATION, episode_seed
from fulltilt.evaluation.playing import PlayedStep, play

# The seed is tested on the start of several episodes, since two random starts may be alike.
_SEEDS_TESTED, _STEPS_COMPARED = 5, 100


@dataclass
class Episode:
    """`ending` is None if the check ran out of steps or time first."""

    length: int = 0
    total_reward: float = 0.0
    ending: Literal["terminated", "truncated"] | None = None


class Extent:
    """The least, the greatest and the root mean square of each element of a stream of arrays."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.low, self.high = np.full(shape, np.inf), np.full(shape, -np.inf)
        self._squares, self.count = np.zeros(shape), 0

    def add(self, rows: np.ndarray) -> None:
        rows = rows.astype(np.float64)
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self._squares += np.square(rows).sum(0)
        self.count += len(rows)

    @property
    def rms(self) -> np.ndarray:
        return np.sqrt(self._squares / self.count)

    @property
    def largest(self) -> float:
        """The greatest magnitude of any element."""
        return float(np.maximum(-self.low, self.high).max(initial=0))


class RandomPlay:
    """Plays episodes and keeps statistics of them, which outlive any error that stops it.

    Attributes:
        episodes: Those played so far.
        observations: The extent of each part of the observation.
        rewards: The extent of the rewards.
    """

    def __init__(self, env: Environment, seed: int) -> None:
        self._env, self._seed = env, seed
        self.episodes: list[Episode] = []
        self.observations = [Extent(part.shape) for part in env.observations.parts]
        self.rewards = Extent(())

    @functools.cached_property
    def _batches(self) -> Sequence[EnvBatch]:
        return self._env.open_for_episodes(1, any_masks=self._env.has_action_masks())

    def play(self, episodes: int, max_steps: int, max_seconds: float) -> None:
        """Stops at whichever of the three comes first. Copies that step together count once."""
        generator, steps, deadline = np.random.default_rng(self._seed), 0, np.inf
        copies = sum(batch.count for batch in self._batches)
        for first in range(0, episodes, copies):
            numbers = range(first, min(first + copies, episodes))
            current = [Episode() for _ in numbers]
            self.episodes += current
            for step in self._steps(numbers, generator):
                self._record(step, current)
                steps += 1
                # The clock starts after the first step, which may have compiled the environment.
                deadline = min(deadline, time.monotonic() + max_seconds)
                if steps == max_steps or time.monotonic() > deadline:
                    return

    def starts(self, max_seconds: float) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """For a few seeds, the start of an episode as it was played twice with the same actions."""
        deadline = time.monotonic() + max_seconds
        # A normalising wrapper would show the same state differently the second time.
        with sharing.frozen_statistics(list(self._batches)):
            for number in range(_SEEDS_TESTED):
                first = self._start(number, _STEPS_COMPARED, deadline)
                yield first, self._start(number, len(first), np.inf)
                if time.monotonic() > deadline:
                    return

    def _start(self, number: int, length: int, deadline: float) -> list[bytes]:
        """Everything that the first copy reported in each step."""
        steps = self._steps(range(number, number + 1), np.random.default_rng(self._seed))
        reported = []
        for step in itertools.islice(steps, length):
            arrays = (*step.observation, *step.next_observation, step.reward, step.terminated)
            reported.append(b"".join(array[0].tobytes() for array in arrays))
            if time.monotonic() > deadline:
                break
        return reported

    def _steps(self, numbers: range, generator: np.random.Generator) -> Iterator[PlayedStep]:
        def choose(_: Parts, reward: np.ndarray, info: Info, playing: np.ndarray) -> np.ndarray:
            mask = (info or {}).get(ACTION_MASK)
            return _random_actions(self._env.actions, generator, len(reward), mask)

        seeds = [episode_seed(self._seed, EVALUATION, number) for number in numbers]
        return play(self._env, self._batches, choose, seeds)

    def _record(self, step: PlayedStep, episodes: Sequence[Episode]) -> None:
        is_first = not any(episode.length for episode in episodes)
        for observation in (step.observation,) * is_first + (step.next_observation,):
            for extent, array in zip(self.observations, observation, strict=True):
                extent.add(array[step.playing])
        self.rewards.add(step.reward[step.playing])
        for i in np.flatnonzero(step.playing).tolist():
            episodes[i].length += 1
            episodes[i].total_reward += float(step.reward[i])
            if step.truncated[i] or step.terminated[i]:
                episodes[i].ending = "truncated" if step.truncated[i] else "terminated"


def _random_actions(
    actions: ActionSpec, generator: np.random.Generator, count: int, mask: np.ndarray | None
) -> np.ndarray:
    """Uniformly random allowed actions, in the environment's units. No bound counts as 1."""
    uniform = generator.random((count, actions.size))
    chosen = 2 * uniform - 1
    if actions.discrete_size:
        mask = np.ones((count, actions.mask_size), bool) if mask is None else mask
        indices = actions.random_allowed(uniform[:, : actions.discrete_size], mask)
        chosen[:, : actions.discrete_size] = indices.reshape(count, -1)
    like = actions.empty(count)
    return actions.to_env(chosen.astype(like.dtype).reshape(like.shape))
