"""The open episodes of workers that each step as soon as they have their actions."""

from typing import NamedTuple

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec
from fulltilt.envs import episodes
from fulltilt.envs.simulators import Outcome
from fulltilt.envs.workers.pool import Pool
from fulltilt.envs.workers.worker import RESET, STEP


class Arrivals(NamedTuple):
    # Workers that now wait for actions, and those whose open episodes are lost.
    ready: list[int]
    failed: list[int]
    # The environments that took a step. For those: the reward, the termination and the truncation
    # that a learner is told, and then the parts of the observation that the step led to.
    stepped: np.ndarray
    outcome: list[np.ndarray]


class FreeRunning:
    """A worker holds the seed of each next episode, so a reset costs it no message."""

    def __init__(
        self, name: str, pool: Pool, observations: ObservationSpec, actions: ActionSpec, seed: int
    ) -> None:
        self._name, self._pool, self.seed = name, pool, seed
        self._observations, self._actions, count = observations, actions, pool.terms.envs
        self.envs_of = [np.arange(count)[group] for group in pool.groups]
        self._observation, self._last_action = observations.empty(count), actions.empty(count)
        self._last_reward, self._first = np.zeros(count, np.float32), np.zeros(count, bool)
        # What each environment's next action is chosen from. These arrays are written in place.
        self.seen = [*self._observation, self._last_action, self._last_reward, self._first]
        # Over finished episodes: their number, the sum of their returns and of their lengths.
        self.totals = np.zeros(3)
        self.numbers = np.zeros(count, np.int64)
        self._returns, self._lengths, self._steps = np.zeros(count), np.zeros(count, np.int64), 0
        self._resetting: set[int] = set()

    def begin(self) -> None:
        for worker in range(len(self.envs_of)):
            self._reset(worker)

    def send(self, workers: list[int], envs: np.ndarray, action: np.ndarray) -> None:
        self._last_action[envs], self._pool.board.action[envs] = (
            action,
            self._actions.to_env(action),
        )
        for worker in workers:
            self._pool.send(worker, STEP)

    def receive(self, seconds: float) -> Arrivals:
        ready, failed = self._pool.receive(seconds)
        stepped = [self.envs_of[worker] for worker in ready if worker not in self._resetting]
        for worker in self._resetting.intersection(ready):
            self._resetting.remove(worker)
            self._open(self.envs_of[worker])
        for worker in failed:
            self._reset(worker)
        envs = np.concatenate(stepped) if stepped else self.envs_of[0][:0]
        return Arrivals(ready, failed, envs, self._take_step(envs) if stepped else [])

    def _take_step(self, envs: np.ndarray) -> list[np.ndarray]:
        board, self._steps = self._pool.board, self._steps + len(envs)
        observation, reward = tuple(part[envs] for part in board.observation), board.reward[envs]
        terminated, truncated = board.terminated[envs], board.truncated[envs]
        ended = envs[terminated | truncated]
        outcome = Outcome(observation, reward, terminated, truncated, bool(len(ended)))
        episodes.check_outcome(self._name, self._observations, outcome, self._steps, envs)
        for stored, part in zip(self._observation, observation, strict=True):
            stored[envs] = part
        self._last_reward[envs], self._first[envs] = reward, False
        self._returns[envs] += reward
        self._lengths[envs] += 1
        if outcome.any_ended:
            self.totals += (len(ended), self._returns[ended].sum(), self._lengths[ended].sum())
            self._open(ended)
        return [board.told_reward[envs], board.told_terminated[envs], truncated, *observation]

    def _open(self, envs: np.ndarray) -> None:
        fresh = tuple(part[envs] for part in self._pool.board.fresh)
        episodes.check(self._name, self._observations, fresh, self._steps, envs)
        for stored, part in zip(self._observation, fresh, strict=True):
            stored[envs] = part
        self._last_action[envs] = self._last_reward[envs] = 0
        self._returns[envs], self._lengths[envs], self._first[envs] = 0, 0, True
        self._give_seeds(envs)

    def _reset(self, worker: int) -> None:
        self._give_seeds(self.envs_of[worker])
        self._resetting.add(worker)
        self._pool.send(worker, RESET)

    def _give_seeds(self, envs: np.ndarray) -> None:
        self.numbers[envs] += 1
        self._pool.board.seed[envs] = [
            episodes.episode_seed(self.seed, episodes.TRAINING, env, self.numbers[env])
            for env in envs.tolist()
        ]
