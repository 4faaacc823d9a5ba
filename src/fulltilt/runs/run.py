"""A trained run, in memory or on disk."""

import contextlib
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fulltilt import algos
from fulltilt.core.algorithm import Algorithm
from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, checked
from fulltilt.data.dataset import Dataset
from fulltilt.deploy.actor import Actor
from fulltilt.deploy.policy import Policy
from fulltilt.envs import sharing
from fulltilt.envs.environment import Environment
from fulltilt.envs.planning import planning_of
from fulltilt.evaluation.evaluator import Evaluation, Evaluator
from fulltilt.evaluation.playing import require_fit
from fulltilt.runs import replay_dataset
from fulltilt.runs.config import Config, GivenAlgorithm, Origin
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import SEED
from fulltilt.system import files, memory


class Run:
    """What `train`, `resume` and `load` return."""

    def __init__(
        self,
        config: Config,
        summary: dict[str, Any],
        policy: Policy,
        best: files.Arrays | None,
        store: RunFolder | files.Arrays,
        data: Dataset | None = None,
        env: Any = None,
    ) -> None:
        """`store` holds the last checkpoint, and `data` is the dataset that the run learned from.

        `env` is what the user gave in this process to evaluate or train in. A folder never has it.
        """
        self.algo: Algorithm = config.algo
        self.summary, self.policy = summary, policy
        self.path: Path | None = store.path if isinstance(store, RunFolder) else None
        self._config, self._best, self._store, self._data = config, best, store, data
        self._env = env

    def __getstate__(self) -> dict[str, Any]:
        """A live environment or a lambda need not survive pickling, so only an id is kept."""
        return vars(self) | {"_env": self._env if isinstance(self._env, str) else None}

    def __repr__(self) -> str:
        name, source = type(self.algo).__name__, self._config.source.name
        return f"Run({name} on {source}, {self.summary['steps']:,} steps)"

    def actor(self) -> Actor:
        """The policy with its memory: `actor.reset()`, then `actor.step(observation, reward)`."""
        return Actor(self.policy)

    def q_values(self, observation: Any, action: Any = None) -> np.ndarray:
        """The critics' mean estimate of the discounted return, in the reward's own units.

        For discrete actions there is a value for each, unless `action` picks one. For continuous
        ones it is the value of `action`, which defaults to the policy's.
        """
        return self.policy.q_values(observation, action)

    def action_probabilities(self, observation: Any) -> np.ndarray:
        """Of each discrete action. For a Q-learner they are the softmax of its scaled values."""
        return self.policy.probabilities(observation)

    def best(self) -> "Run":
        """The same run with the policy that did best in its evaluations, or else in validation."""
        if self._best is None:
            raise InputError("This run was never evaluated, so it has only its latest policy.")
        return self._with(self.policy.with_arrays(self._best))

    def dataset(self) -> Dataset:
        """The replay of an off-policy run."""
        return replay_dataset.to_dataset(self.algo, self._config.task, self._saved())

    def _with(self, policy: Policy) -> "Run":
        config = replace(self._config, task=policy.task)
        return Run(config, self.summary, policy, self._best, self._store, self._data, self._env)

    def _saved(self) -> files.Arrays:
        store = self._store
        return store.read_checkpoint(warnings.warn)[0] if isinstance(store, RunFolder) else store


def read_config(folder: RunFolder, algo: GivenAlgorithm) -> Config:
    data = folder.read_config()
    with files.reading(folder.config):
        try:
            return Config.from_json(data, algo)
        except InputError as error:
            raise InputError(f"{folder.config}: {error}") from error


def load(path: str | os.PathLike[str], *, algo: GivenAlgorithm = None, env: Any = None) -> Run:
    """Open a run folder.

    A run of an algorithm from outside the package needs `algo` again: its class, which is given the
    recorded settings, or an instance, which keeps its own. To act, a planner needs the reward
    function of its `env`, unless that is one of fulltilt's.
    """
    folder = RunFolder(path)
    config = read_config(folder, algo)
    # The code of a user's algorithm may fail for reasons of its own.
    with contextlib.nullcontext() if algo else files.reading(folder.config):
        policy = Policy(config.algo, config.task, folder.read_policy())
    run = Run(config, folder.read_summary(), policy, folder.read_best(warnings.warn)[0], folder)
    return run if env is None else as_run(run, env)


def load_for(path: str | os.PathLike[str], algo: Algorithm) -> Run:
    """With the settings that it recorded, unless it needs the code that only `algo` brings."""
    return load(path, algo=algo if needs_own_code(algo) else None)


def needs_own_code(algo: Algorithm) -> bool:
    return bool(getattr(algo, "encoder", None)) or algos.name_of(algo) not in algos.CLASSES


def recorded_id(origin: Origin | None) -> str | None:
    """An id with a module in it imports that module, which only the user may ask for."""
    return origin.id if origin and origin.id and ":" not in origin.id else None


def evaluate(
    run: Run | str | os.PathLike[str],
    env: Any = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int | None = None,
) -> Evaluation:
    """Play whole episodes in the real environment, without exploring.

    `env` defaults to the one that the run was evaluated or trained in. An episode is cut after
    `max_steps`, which defaults to the environment's time limit, or to 30,000 if it has none. An
    environment with varied dynamics is played on its training set, and then on each test set.
    """
    episodes = checked("episodes", episodes, int, Setting("", low=1))
    memory.require_episodes(episodes, "episodes")
    seed = checked("seed", seed, int, SEED)
    if max_steps is not None:
        max_steps = checked("max_steps", max_steps, int, Setting("", 1, 2**63 - 1))
    run = as_run(run, env)
    with contextlib.closing(environment_for(run, env)) as environment:
        environment.require_idle()
        evaluator = Evaluator(run._config.task, environment, episodes, seed, max_steps)
        # The statistics that the policy was trained under stay as they are.
        with sharing.frozen_statistics(run._env):
            return evaluator.with_test_sets(run.policy)


def as_run(run: Run | str | os.PathLike[str], env: Any = None) -> Run:
    """A planner takes its reward from `env`, or else from the environment that it recorded."""
    run = run if isinstance(run, Run) else load(run)
    config, planning = run._config, run._config.task.planning
    if planning is None or (env is None and (planning.reward or not recorded_id(config.source))):
        return run
    with contextlib.closing(Environment(env or config.source.id)) as environment:
        require_fit(config.task, environment)
        planning = replace(planning, reward=planning_of(environment).reward)
    return run._with(Policy(run.algo, replace(config.task, planning=planning), run.policy.arrays))


def source_for(run: Run, env: Any) -> Any:
    """`env`, or else the environment that the run was evaluated or trained in."""
    origin = run._config.evaluation or run._config.source
    env = run._env if env is None else env
    if env is None and (env := recorded_id(origin)) is None:
        raise InputError(
            f"The run learned from {origin.name}, which is not an environment that it can make "
            "by itself. Name one with --env, or with env= in Python."
        )
    return env


def environment_for(run: Run, env: Any) -> Environment:
    return Environment(source_for(run, env), run._config.options.atari)
