"""Playing whole episodes with a fixed policy."""

from dataclasses import dataclass

import numpy as np

from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.envs import episodes as host
from fulltilt.envs.environment import Environment
from fulltilt.runs.policy import Actor, Policy

# Ends an episode of an environment that has no time limit of its own.
STEP_CAP = 30_000
_MOST_COPIES = 16


@dataclass(frozen=True)
class Evaluation:
    """Raw, undiscounted returns. `capped` counts the episodes that the step cap cut short."""

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    capped: int


def require_fit(task: Task, env: Environment) -> None:
    seen, taken = env.observations, env.actions
    layouts = [[(p.path, p.shape) for p in spec.parts] for spec in (task.observations, seen)]
    fits = layouts[0] == layouts[1] and task.actions.kind == taken.kind
    fits = fits and task.actions.shape == taken.shape
    if fits and taken.kind != "continuous":
        (low, high), (env_low, env_high) = task.actions.bounds, taken.bounds
        fits = bool((low >= env_low).all() and (high <= env_high).all())
    if not fits:
        raise InputError(
            f"The policy has a {task.observations} and {task.actions}, but {env.name} has a {seen} "
            f"and {taken}. Use an environment like the one that it learns from."
        )


class Evaluator:
    """Each episode has its own seed, so results do not depend on how many are played at once."""

    def __init__(
        self, task: Task, env: Environment, episodes: int, seed: int, max_steps: int | None = None
    ) -> None:
        require_fit(task, env)
        self.env, self._episodes, self._seed = env, episodes, seed
        self.borrows_training_env = not env.has_copies and env.in_use
        self._cap = max_steps or env.time_limit or STEP_CAP
        self._simulators = env.simulators(min(episodes, _MOST_COPIES) if env.cheap_to_copy else 1)

    def __call__(self, policy: Policy) -> Evaluation:
        starts = range(0, self._episodes, self._simulators.count)
        returns, lengths, capped = (
            np.concatenate(column)[: self._episodes]
            for column in zip(*(self._play(policy, start) for start in starts), strict=True)
        )
        mean, std = float(returns.mean()), float(returns.std())
        return Evaluation(mean, std, returns.tolist(), lengths.tolist(), int(capped.sum()))

    def _play(self, policy: Policy, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One episode in each environment. Those that finish early play on, uncounted."""
        simulators, env, actor = self._simulators, self.env, Actor(policy)
        count, name = simulators.count, f"{env.name}, in evaluation,"
        seeds = {i: host.episode_seed(self._seed, host.EVALUATION, start + i) for i in range(count)}
        observation, reward = simulators.reset(seeds), np.zeros(count)
        host.check(name, env.observations, observation, 0)
        returns, lengths, playing = np.zeros(count), np.zeros(count, int), np.ones(count, bool)
        low, high = (bound.reshape(env.actions.shape) for bound in env.actions.bounds)
        for step in range(1, self._cap + 1):
            action = np.clip(actor.step_parts(observation, reward), low, high)
            outcome = simulators.step(action.astype(env.actions.dtype))
            host.check_outcome(name, env.observations, outcome, step)
            observation, reward = outcome.observation, outcome.reward
            returns += reward * playing
            lengths += playing
            ended = outcome.terminated | outcome.truncated
            playing &= ~ended
            if not playing.any():
                break
            if ended.any():
                simulators.reset({i: seeds[i] for i in np.flatnonzero(ended).tolist()})
        return returns, lengths, playing
