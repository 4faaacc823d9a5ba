"""Playing whole episodes with a fixed policy."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from fulltilt.core import frame_stack
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.spaces import Parts
from fulltilt.deploy.actor import Actor
from fulltilt.deploy.policy import Policy
from fulltilt.envs import episodes as host
from fulltilt.envs import sharing
from fulltilt.envs.adapters import atari
from fulltilt.envs.environment import Environment
from fulltilt.evaluation import model_error
from fulltilt.evaluation.playing import MOST_COPIES, Step, play, require_fit

# Ends an episode of an environment that has no time limit of its own.
STEP_CAP = 30_000
# `mean_q` takes every tenth state of an episode, and asks for their values sixteen at a time.
_STEPS_BETWEEN_VALUES, _VALUES_AT_ONCE = 10, 16


@dataclass(frozen=True)
class Evaluation:
    """Raw, undiscounted returns. `capped` counts the episodes that the step cap cut short."""

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    capped: int
    # For an Atari game: the mean, with random play at 0 and a human tester at 1.
    normalised: float | None = None
    # For a learner of discrete actions' values: the mean of the best one, on the episodes' states.
    mean_q: float | None = None
    # For varied dynamics: the mean return on each test set. The rest above is of the training set.
    test_sets: list[float] | None = None
    # For a model: the squared error of one step, in units of its spread. Then the same with
    # another episode's history, and with its own on each test set.
    prediction_error: float | None = None
    swapped_prediction_error: float | None = None
    test_prediction_errors: list[float] | None = None


def gives_mean_q(algo: Algorithm, task: Task) -> bool:
    learns_q = type(algo).q_values is not Algorithm.q_values and task.actions.kind != "continuous"
    return learns_q and not jax.tree.leaves(frame_stack.init_memory(algo, task, 1))


class _Played(NamedTuple):
    """What is kept of one episode."""

    total_reward: float
    length: int
    capped: bool
    best_values: list[float]
    # For a planner, whose model is then tested on it.
    trajectory: model_error.Episode | None


class Evaluator:
    """Plays the same episodes with each policy that it is given.

    Each episode has its own seed, and the policy acts in each as if it were alone, so the result
    does not depend on how many are played side by side.
    """

    def __init__(
        self,
        task: Task,
        env: Environment,
        episodes: int,
        seed: int,
        max_steps: int | None = None,
        training_envs: Sequence[Any] = (),
    ) -> None:
        """`training_envs` are those in which training has episodes open."""
        require_fit(task, env)
        self.env, self._episodes, self._seed = env, episodes, seed
        self._cap = max_steps or env.time_limit or STEP_CAP
        rounds = math.ceil(episodes / MOST_COPIES) if env.depends_only_on_seed else episodes
        in_training = sharing.steppers(list(training_envs))
        self._simulators = env.simulators_to_play(math.ceil(episodes / rounds), may_share=True)
        self.copies = sum(group.count for group in self._simulators)
        self.borrows_training_env = bool(in_training.keys() & sharing.steppers(self._simulators))

    def __call__(self, policy: Policy) -> Evaluation:
        with contextlib.ExitStack() as stack:
            if self.borrows_training_env:
                stack.enter_context(sharing.frozen_statistics(self._simulators))
            numbers = range(self._episodes)
            batches = (numbers[start : start + self.copies] for start in numbers[:: self.copies])
            played = [episode for batch in batches for episode in self._play(policy, batch)]
        returns = [episode.total_reward for episode in played]
        values = [value for episode in played for value in episode.best_values]
        trajectories = [episode.trajectory for episode in played if episode.trajectory]
        errors = model_error.errors(policy, trajectories) if trajectories else (None, None)
        return Evaluation(
            mean=(mean := float(np.mean(returns))),
            std=float(np.std(returns)),
            returns=returns,
            lengths=[episode.length for episode in played],
            capped=sum(episode.capped for episode in played),
            normalised=self.env.game.normalised(mean) if self.env.game else None,
            mean_q=float(np.mean(values)) if values else None,
            prediction_error=errors[0],
            swapped_prediction_error=errors[1],
        )

    def with_test_sets(self, policy: Policy) -> Evaluation:
        results = []
        for number in range(self.env.test_sets + 1):
            with self.env.on_test_set(number):
                results.append(self(policy))
        errors = [x.prediction_error for x in results[1:] if x.prediction_error is not None]
        means = [result.mean for result in results[1:]]
        return replace(results[0], test_sets=means or None, test_prediction_errors=errors or None)

    def _play(self, policy: Policy, numbers: range) -> list[_Played]:
        """The episodes with these numbers, side by side."""
        actor, task = Actor(policy), policy.task
        seeds = [host.episode_seed(self._seed, host.EVALUATION, number) for number in numbers]
        randoms = [np.random.default_rng(seed) for seed in seeds if self.env.game]

        def choose(observation: Parts, reward: np.ndarray, playing: np.ndarray) -> np.ndarray:
            action = actor._next(observation, reward, only=playing).copy()
            for i, random in enumerate(randoms):
                if random.random() < atari.EVALUATION_EPSILON:
                    action[i] = random.integers(task.actions.choices)
            return task.actions.to_env(action)

        returns, lengths, kept = np.zeros(self.copies), np.zeros(self.copies, int), list[Step]()
        values, wants_values = [_BestValues(policy) for _ in seeds], gives_mean_q(policy.algo, task)
        steps = play(self.env, self._simulators, choose, seeds, task.observations)
        for number, step in enumerate(itertools.islice(steps, self._cap)):
            returns += step.outcome.reward * step.playing
            lengths += step.playing
            if wants_values and number % _STEPS_BETWEEN_VALUES == 0:
                for i in np.flatnonzero(step.playing):
                    values[i].add(tuple(part[i : i + 1] for part in step.observation))
            if task.planning:
                kept.append(step)
        capped = step.playing & ~(step.outcome.terminated | step.outcome.truncated)
        trajectories = model_error.episodes_of(task, kept) if kept else [None] * len(seeds)
        return [
            _Played(
                float(returns[i]), int(lengths[i]), bool(capped[i]), x.values(), trajectories[i]
            )
            for i, x in enumerate(values)
        ]


class _BestValues:
    """The value of the best action in some states of one episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._waiting, self._values = policy, list[Parts](), list[float]()

    def add(self, state: Parts) -> None:
        self._waiting.append(state)
        if len(self._waiting) == _VALUES_AT_ONCE:
            self.values()

    def values(self) -> list[float]:
        if count := len(self._waiting):
            # Every batch has one size, so that one compiled program serves.
            states = self._waiting + self._waiting[:1] * (_VALUES_AT_ONCE - count)
            window = tuple(np.stack(parts) for parts in zip(*states, strict=True))
            q = self._policy.values(window, self._policy.task.actions.empty(len(states)))
            self._values += q[:count].max(1).tolist()
            self._waiting.clear()
        return self._values
