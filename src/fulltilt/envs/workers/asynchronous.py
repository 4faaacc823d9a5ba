"""Workers that each step as soon as they have their actions, and their episodes in progress."""

from typing import NamedTuple

import numpy as np

from fulltilt.envs import episodes
from fulltilt.envs.batch import StepResult
from fulltilt.envs.control import Changes
from fulltilt.envs.logged import LoggedTotals
from fulltilt.envs.workers.pool import Pool
from fulltilt.envs.workers.worker import RESET, STEP


def as_index(envs: np.ndarray) -> np.ndarray | slice:
    """For ascending numbers, a slice if they are consecutive. It is quicker, and copies nothing."""
    first, last = int(envs[0]), int(envs[-1])
    return slice(first, last + 1) if last - first + 1 == len(envs) else envs


class Arrivals(NamedTuple):
    """What one wait for workers brought."""

    # Workers that now wait for actions, and those whose episodes in progress are lost.
    ready: list[int]
    failed: list[int]
    # The environments that took a step, and for those the result to train on. Its arrays may be
    # the workers' own, and so last only until those are sent actions.
    stepped: np.ndarray
    result: StepResult | None


class AsynchronousWorkers:
    """Sends actions to a pool's workers one by one, and gathers their steps as they come.

    A worker holds the seed of each next episode, so a reset costs it no message. The arguments are
    as for `EpisodeTracker`.
    """

    def __init__(self, name: str, pool: Pool, seed: int, *, raw_rewards: bool = False) -> None:
        self._name, self._pool, self.seed, self._raw_rewards = name, pool, seed, raw_rewards
        self._spec, count = pool.buffers.spec, pool.config.envs
        self.envs_of = [np.arange(count)[group] for group in pool.groups]
        self.first_env = pool.config.first_env
        # A worker leaves its rows alone while it waits for actions, so they need no copy.
        self._observation = pool.buffers.after_step
        self._last_action = self._spec.actions.empty(count)
        self._last_reward, self._first = np.zeros(count, np.float32), np.zeros(count, bool)
        # What each environment's next action is chosen from. These arrays are written in place.
        self.observed = [*self._observation, self._last_action, self._last_reward, self._first]
        # Over finished episodes: their number, the sum of their returns and of their lengths.
        self.totals = np.zeros(3)
        self.logged = LoggedTotals(name, pool.factory.reading.logged_keys, pool.info_keys)
        self.changes = Changes(pool, count, lambda: self._steps)
        self.episode_numbers = np.zeros(count, np.int64)
        self._returns, self._lengths, self._steps = np.zeros(count), np.zeros(count, np.int64), 0
        self._resetting: set[int] = set()

    def begin(self) -> None:
        """Starts a new episode in every environment."""
        for worker in range(len(self.envs_of)):
            self._reset(worker)

    def send(self, workers: list[int], envs: np.ndarray, action: np.ndarray) -> None:
        """Has workers step. `envs` are all of theirs, in order, and `action` has a row for each."""
        rows = as_index(envs)
        self._last_action[rows] = action
        self._pool.buffers.action[rows] = self._spec.actions.to_env(action)
        for worker in workers:
            self._pool.send(worker, STEP)

    def receive(self, seconds: float) -> Arrivals:
        """Waits at most so long for the first answer, and takes every answer that there is."""
        ready, failed = self._pool.receive(seconds)
        stepped = [self.envs_of[x] for x in sorted(ready) if x not in self._resetting]
        for worker in self._resetting.intersection(ready):
            self._resetting.remove(worker)
            self._start_episodes(self.envs_of[worker])
        for worker in failed:
            self._reset(worker)
        if not stepped:
            return Arrivals(ready, failed, np.zeros(0, np.int64), None)
        envs = stepped[0] if len(stepped) == 1 else np.concatenate(stepped)
        return Arrivals(ready, failed, envs, self._read_step(envs))

    def _read_step(self, envs: np.ndarray) -> StepResult:
        buffers, self._steps = self._pool.buffers, self._steps + len(envs)
        rows = as_index(envs)
        terminated, truncated = buffers.terminated[rows], buffers.truncated[rows]
        ended = envs[terminated | truncated]
        # A new episode's observation is about to be written over the last one's.
        parts = tuple(part[envs if len(ended) else rows] for part in buffers.after_step)
        reward = buffers.reward[rows]
        result = StepResult(parts, reward, terminated, truncated, bool(len(ended)))
        episodes.check_result(self._name, self._spec, result, self._steps, envs + self.first_env)
        self._last_reward[rows], self._first[rows] = reward, False
        self._returns[rows] += reward
        self._lengths[rows] += 1
        if result.any_ended:
            self.totals += (len(ended), self._returns[ended].sum(), self._lengths[ended].sum())
            self.logged.add(buffers.logged, ended)
            self._start_episodes(ended)
        if self._raw_rewards:
            return result
        reward, terminated = buffers.training_reward[rows], buffers.training_terminated[rows]
        return StepResult(parts, reward, terminated, truncated, result.any_ended)

    def _start_episodes(self, envs: np.ndarray) -> None:
        parts = tuple(part[envs] for part in self._pool.buffers.after_reset)
        episodes.check(self._name, self._spec, parts, self._steps, envs + self.first_env)
        for stored, part in zip(self._observation, parts, strict=True):
            stored[envs] = part
        self._last_action[envs] = self._last_reward[envs] = 0
        self._returns[envs], self._lengths[envs], self._first[envs] = 0, 0, True
        self._give_seeds(envs)

    def _reset(self, worker: int) -> None:
        self._give_seeds(self.envs_of[worker])
        self._resetting.add(worker)
        self._pool.send(worker, RESET)

    def _give_seeds(self, envs: np.ndarray) -> None:
        self.episode_numbers[envs] += 1
        self._pool.buffers.seed[envs] = [
            episodes.episode_seed(
                self.seed, episodes.TRAINING, self.first_env + env, self.episode_numbers[env]
            )
            for env in envs.tolist()
        ]
