"""Playing whole episodes with a fixed policy."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from fulltilt.core import history
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import Parts
from fulltilt.envs import atari
from fulltilt.envs import episodes as host
from fulltilt.envs.environment import Environment
from fulltilt.envs.simulators import Outcome, Simulators, SingleEpisodes
from fulltilt.runs import foresight
from fulltilt.runs.foresight import Episode
from fulltilt.runs.policy import Actor, Policy

# Ends an episode of an environment that has no time limit of its own.
STEP_CAP = 30_000
MOST_COPIES = 16
_HELD_OUT_STATES, _STATES_AT_ONCE = 500, 50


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
    # For a learner of discrete actions' values: the mean of the best one, on states of random play.
    mean_q: float | None = None
    # For varied dynamics: the mean return on each test set. The rest above is of the training set.
    test_sets: list[float] | None = None
    # For a model: the squared error of one step, in units of its spread. Then the same with
    # another episode's history, and with its own on each test set.
    prediction_error: float | None = None
    swapped_prediction_error: float | None = None
    test_prediction_errors: list[float] | None = None


def require_fit(task: Task, env: Environment) -> None:
    seen, taken = env.observations, env.actions
    layouts = [[(p.path, p.shape) for p in spec.parts] for spec in (task.observations, seen)]
    fits = layouts[0] == layouts[1] and task.actions.kind == taken.kind
    fits = fits and task.actions.shape == taken.shape
    if fits and taken.kind != "continuous":
        pairs = zip(task.actions.values, taken.values, strict=True)
        fits = all(np.isin(*pair).all() for pair in pairs)
    if task.actions.has_text:
        raise InputError(
            f"The policy's actions are text, and {env.name} takes numbers. Log the numbers, or "
            "play the episodes yourself with run.policy."
        )
    if not fits:
        raise InputError(
            f"The policy has a {task.observations} and {task.actions}, but {env.name} has a {seen} "
            f"and {taken}. Use an environment like the one that it learns from."
        )


def gives_mean_q(algo: Algorithm, task: Task, env: Environment) -> bool:
    """A function may start a slow simulator, so that is not played at random for this."""
    learns_q = type(algo).q_values is not Algorithm.q_values and task.actions.kind != "continuous"
    has_memory = jax.tree.leaves(history.init_memory(algo, task, 1))
    return learns_q and env.cheap_to_copy and not has_memory


class Evaluator:
    """Each episode has its own seed, so results do not depend on how many are played at once."""

    def __init__(
        self, task: Task, env: Environment, episodes: int, seed: int, max_steps: int | None = None
    ) -> None:
        require_fit(task, env)
        self.env, self._episodes, self._seed = env, episodes, seed
        self.borrows_training_env = not env.has_copies and env.in_use
        self._cap = max_steps or env.time_limit or STEP_CAP
        turns = -(-episodes // MOST_COPIES) if env.cheap_to_copy else episodes
        copies = -(-episodes // turns)
        self._simulators: Simulators = (
            SingleEpisodes([env.simulators(1) for _ in range(copies)])
            if env.game
            else env.simulators(copies)
        )
        self._held_out: list[Parts] = []

    @property
    def copies(self) -> int:
        return self._simulators.count

    def __call__(self, policy: Policy) -> Evaluation:
        starts, played = range(0, self._episodes, self._simulators.count), list[Episode]()
        returns, lengths, capped = (
            np.concatenate(column)[: self._episodes]
            for column in zip(*(self._play(policy, start, played) for start in starts), strict=True)
        )
        mean, std = float(returns.mean()), float(returns.std())
        normalised = self.env.game.normalised(mean) if self.env.game else None
        mean_q = self._mean_q(policy) if gives_mean_q(policy.algo, policy.task, self.env) else None
        counts = (returns.tolist(), lengths.tolist(), int(capped.sum()))
        errors = foresight.errors(policy, played[: self._episodes]) if played else (None, None)
        return Evaluation(mean, std, *counts, normalised, mean_q, None, *errors)

    def with_test_sets(self, policy: Policy) -> Evaluation:
        results = []
        for number in range(self.env.test_sets + 1):
            with self.env.on_test_set(number):
                results.append(self(policy))
        errors = [x.prediction_error for x in results[1:] if x.prediction_error is not None]
        means = [result.mean for result in results[1:]]
        return replace(results[0], test_sets=means or None, test_prediction_errors=errors or None)

    def _mean_q(self, policy: Policy) -> float:
        self._held_out = self._held_out or self._random_states()
        action = policy.task.actions.empty(_STATES_AT_ONCE)
        return float(np.mean([policy.values(states, action).max(1) for states in self._held_out]))

    def _random_states(self) -> list[Parts]:
        """From one environment, so that they are not all from the start of an episode."""
        spec, simulator, states = self.env.actions, self.env.simulators(1), list[Parts]()
        random = np.random.default_rng(self._seed)

        def choose(*_: object) -> np.ndarray:
            return spec.to_env(spec.from_choice(random.integers(spec.choices, size=1)))

        while len(states) < _HELD_OUT_STATES:
            steps = play(self.env, simulator, choose, [int(random.integers(2**31))])
            states += (
                s.observation for s in itertools.islice(steps, _HELD_OUT_STATES - len(states))
            )
        parts = (
            np.split(np.stack(x), _HELD_OUT_STATES // _STATES_AT_ONCE)
            for x in zip(*states, strict=True)
        )
        return list(zip(*parts, strict=True))

    def _play(self, policy: Policy, start: int, played: list[Episode]) -> tuple[np.ndarray, ...]:
        """A planner's episodes are added to `played`."""
        actor, count, spec = Actor(policy), self._simulators.count, policy.task.actions
        seeds = [host.episode_seed(self._seed, host.EVALUATION, start + i) for i in range(count)]
        randoms = [np.random.default_rng(seed) for seed in seeds if self.env.game]

        def choose(observation: Parts, reward: np.ndarray) -> np.ndarray:
            action = actor._next(observation, reward).copy()
            for i, random in enumerate(randoms):
                if random.random() < atari.EVALUATION_EPSILON:
                    action[i] = random.integers(spec.choices)
            return spec.to_env(action)

        returns, lengths, steps = np.zeros(count), np.zeros(count, int), []
        for step in itertools.islice(play(self.env, self._simulators, choose, seeds), self._cap):
            returns += step.outcome.reward * step.counted
            lengths += step.counted
            if policy.task.planning:
                steps.append(step)
        played += episodes_of(policy.task, steps) if steps else []
        return returns, lengths, step.counted & ~(step.outcome.terminated | step.outcome.truncated)


class Step(NamedTuple):
    observation: Parts
    action: np.ndarray
    outcome: Outcome
    # The environments that are still in their first episode.
    counted: np.ndarray


def episodes_of(task: Task, steps: list[Step]) -> list[Episode]:
    """One for each environment that `play` was given."""
    encode = task.observations.encode
    rows = [
        (encode(x.observation), task.actions.from_env(x.action), encode(x.outcome.observation))
        for x in steps
    ]
    columns, lengths = [np.stack(x) for x in zip(*rows, strict=True)], sum(x.counted for x in steps)
    return [Episode._make(x[:n, i] for x in columns) for i, n in enumerate(np.array(lengths))]


def play(
    env: Environment,
    simulators: Simulators,
    choose: Callable[[Parts, np.ndarray], np.ndarray],
    seeds: list[int],
) -> Iterator[Step]:
    """One episode in each environment. Those that finish early play on, uncounted."""
    name, count = f"{env.name}, outside training,", simulators.count
    observation, reward = simulators.reset(dict(enumerate(seeds))), np.zeros(count)
    host.check(name, env.observations, observation, 0)
    low, high = (bound.reshape(env.actions.shape) for bound in env.actions.bounds)
    playing = np.ones(count, bool)
    for step in itertools.count(1):
        action = np.clip(choose(observation, reward), low, high).astype(env.actions.dtype)
        outcome = simulators.step(action)
        host.check_outcome(name, env.observations, outcome, step)
        yield Step(observation, action, outcome, playing)
        observation, reward = outcome.observation, outcome.reward
        ended = outcome.terminated | outcome.truncated
        playing = playing & ~ended
        if not playing.any():
            return
        if ended.any():
            simulators.reset({i: seeds[i] for i in np.flatnonzero(ended).tolist()})
