"""Evaluating a fixed policy on whole episodes."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from fulltilt.core import frame_stack
from fulltilt.core.algorithm import Algorithm, Task, step_spec
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import Info, InfoPart
from fulltilt.deploy.actor import Actor
from fulltilt.deploy.info_use import info_read_by_act
from fulltilt.deploy.policy import Policy
from fulltilt.envs import sharing
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EVALUATION, episode_seed
from fulltilt.envs.interfaces import GymEnv
from fulltilt.evaluation import model_error
from fulltilt.evaluation.playing import MOST_COPIES, PlayedStep, play, require_fit

# Ends an episode of an environment that has no time limit of its own.
STEP_CAP = 30_000
# `mean_q` takes every tenth state of an episode, and asks for their values sixteen at a time.
_STEPS_BETWEEN_VALUES, _VALUES_AT_ONCE = 10, 16


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Returns are undiscounted sums of the environment's own rewards.

    Attributes:
        mean: The mean of `returns`.
        std: Their standard deviation.
        returns: Each episode's return.
        lengths: Each episode's steps.
        capped: The number of episodes that `max_steps` cut short.
        normalised: The mean return, with random play at 0 and an expert at 1, if the environment
            has reference scores. For Atari this is the human-normalised score.
        mean_q: For a Q-learner of discrete actions: the mean of max_a Q(s, a) over visited states.
        test_sets: For varied dynamics: the mean return on each test set. The fields above are
            those of the training set.
        prediction_error: For a learned model: the squared error of one step, in units of the
            standard deviation of what it predicts.
        swapped_prediction_error: The same, when the model is given another episode's history.
        test_prediction_errors: `prediction_error` on each test set.
    """

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    capped: int
    normalised: float | None = None
    mean_q: float | None = None
    test_sets: list[float] | None = None
    prediction_error: float | None = None
    swapped_prediction_error: float | None = None
    test_prediction_errors: list[float] | None = None


def gives_mean_q(algo: Algorithm, task: Task) -> bool:
    """Whether the algorithm has Q-values for discrete actions, from one observation alone."""
    learns_q = type(algo).q_values is not Algorithm.q_values and task.actions.kind != "continuous"
    return learns_q and not jax.tree.leaves(frame_stack.init_memory(algo, task, 1))


def optional_metrics(algo: Algorithm, task: Task, env: Environment) -> list[str]:
    """The metrics that evaluating this algorithm in `env` gives, beside the returns."""
    given = {
        "eval_normalised": env.adapter.reference_scores is not None,
        "eval_q": gives_mean_q(algo, task),
        "eval_prediction_error": model_error.has_model(algo),
    }
    return [name for name, is_given in given.items() if is_given]


def info_for_evaluation(algo: Algorithm, task: Task) -> tuple[InfoPart, ...]:
    """The `info` keys that an environment must report for the algorithm to be evaluated in it."""
    if model_error.has_model(algo):
        return step_spec(algo, task).info
    return info_read_by_act(algo, task)


class _EpisodeResult(NamedTuple):
    total_reward: float
    length: int
    capped: bool
    best_values: list[float]
    # For an algorithm with a model, which is then tested on it.
    trajectory: model_error.Trajectory | None


class Evaluator:
    """Plays the same episodes with each policy that it is given.

    Each episode has its own seed, and the policy acts in each as if it were alone, so the result
    does not depend on how many are played side by side.

    Args:
        task: That of the policies.
        env: Where to play. Its `evaluation_info` is already set.
        episodes: The number of episodes in each evaluation.
        seed: Decides their seeds.
        max_steps: Cuts an episode short. The default is the time limit, or else `STEP_CAP`.
        training_envs: The Gymnasium objects in which training has episodes in progress.
    """

    def __init__(
        self,
        task: Task,
        env: Environment,
        episodes: int,
        seed: int,
        max_steps: int | None = None,
        training_envs: Sequence[GymEnv] = (),
    ) -> None:
        require_fit(task, env)
        self.env, self._episodes, self._seed = env, episodes, seed
        self._max_steps = max_steps or env.time_limit or STEP_CAP
        rounds = math.ceil(episodes / MOST_COPIES) if env.adapter.deterministic else episodes
        in_training = sharing.steppers(list(training_envs))
        self._batches = list(env.open_for_episodes(math.ceil(episodes / rounds), may_share=True))
        self.copies = sum(batch.count for batch in self._batches)
        self.borrows_training_env = bool(in_training.keys() & sharing.steppers(self._batches))

    def __call__(self, policy: Policy) -> Evaluation:
        with contextlib.ExitStack() as stack:
            if self.borrows_training_env:
                stack.enter_context(sharing.frozen_statistics(self._batches))
            played = []
            for start in range(0, self._episodes, self.copies):
                played += self._play(policy, range(start, min(start + self.copies, self._episodes)))
        returns = [episode.total_reward for episode in played]
        values = [value for episode in played for value in episode.best_values]
        trajectories = [episode.trajectory for episode in played if episode.trajectory]
        error, swapped = model_error.errors(policy, trajectories) if trajectories else (None, None)
        mean = float(np.mean(returns))
        return Evaluation(
            mean=mean,
            std=float(np.std(returns)),
            returns=returns,
            lengths=[episode.length for episode in played],
            capped=sum(episode.capped for episode in played),
            normalised=self.env.adapter.normalised(mean),
            mean_q=float(np.mean(values)) if values else None,
            prediction_error=error,
            swapped_prediction_error=swapped,
        )

    def with_test_sets(self, policy: Policy) -> Evaluation:
        """Evaluates on the training set of dynamics, and then on each test set that there is."""
        training, tests = self(policy), []
        for number in range(1, self.env.adapter.num_test_sets + 1):
            with self.env.adapter.on_test_set(number):
                tests.append(self(policy))
        means = [test.mean for test in tests]
        errors = [test.prediction_error for test in tests if test.prediction_error is not None]
        return replace(training, test_sets=means or None, test_prediction_errors=errors or None)

    def _play(self, policy: Policy, numbers: range) -> list[_EpisodeResult]:
        """Plays the episodes with these numbers, side by side."""
        actor, task, epsilon = Actor(policy), policy.task, self.env.adapter.evaluation_epsilon
        seeds = [episode_seed(self._seed, EVALUATION, number) for number in numbers]
        generators = [np.random.default_rng(seed) for seed in seeds] if epsilon else []

        def choose(
            observation: Parts, reward: np.ndarray, info: Info, playing: np.ndarray
        ) -> np.ndarray:
            action = actor._next(observation, reward, info, only=playing).copy()
            for i, generator in enumerate(generators):
                if generator.random() < epsilon:
                    choice = np.asarray(generator.integers(task.actions.choices))
                    action[i] = task.actions.from_choice(choice)
            return task.actions.to_env(action)

        returns, lengths = np.zeros(self.copies), np.zeros(self.copies, int)
        best_values, kept = [_BestValues(policy) for _ in seeds], list[PlayedStep]()
        wants_values, has_model = (
            gives_mean_q(policy.algo, task),
            model_error.has_model(policy.algo),
        )
        steps = play(self.env, self._batches, choose, seeds, task.observations)
        for number, step in enumerate(itertools.islice(steps, self._max_steps)):
            returns += step.reward * step.playing
            lengths += step.playing
            if wants_values and number % _STEPS_BETWEEN_VALUES == 0:
                for i in np.flatnonzero(step.playing):
                    best_values[i].add(tuple(part[i : i + 1] for part in step.observation))
            if has_model:
                kept.append(step)
        capped = step.playing & ~(step.terminated | step.truncated)
        trajectories = model_error.trajectories_of(policy.spec, kept) if has_model else None
        return [
            _EpisodeResult(
                total_reward=float(returns[i]),
                length=int(lengths[i]),
                capped=bool(capped[i]),
                best_values=best_values[i].values(),
                trajectory=trajectories[i] if trajectories else None,
            )
            for i in range(len(seeds))
        ]


class _BestValues:
    """Gathers max_a Q(s, a) for some states of one episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._waiting, self._values = policy, list[Parts](), list[float]()

    def add(self, state: Parts) -> None:
        self._waiting.append(state)
        if len(self._waiting) == _VALUES_AT_ONCE:
            self._evaluate_waiting()

    def values(self) -> list[float]:
        if self._waiting:
            self._evaluate_waiting()
        return self._values

    def _evaluate_waiting(self) -> None:
        # Every batch has one size, so that one compiled program serves.
        count = len(self._waiting)
        states = self._waiting + self._waiting[:1] * (_VALUES_AT_ONCE - count)
        window = tuple(np.stack(parts) for parts in zip(*states, strict=True))
        q = self._policy.values(window, self._policy.task.actions.empty(len(states)))
        self._values += q[:count].max(1).tolist()
        self._waiting.clear()
