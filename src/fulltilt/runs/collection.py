"""Recording a policy's play as a dataset."""

import contextlib
import itertools
import math
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces

from fulltilt.core.errors import InputError
from fulltilt.core.settings import Setting, from_keywords, validate
from fulltilt.core.spaces import Parts
from fulltilt.data.dataset import Dataset
from fulltilt.data.formats.minari_writer import Writer
from fulltilt.deploy.actor import Actor
from fulltilt.deploy.policy import Policy
from fulltilt.envs import episodes as host
from fulltilt.envs.environment import Environment
from fulltilt.evaluation.playing import MOST_COPIES, Step, play, require_fit
from fulltilt.runs.options import SEED
from fulltilt.runs.run import Run, as_run, environment_for
from fulltilt.system import files


@dataclass(frozen=True, kw_only=True)
class Collecting:
    steps: Annotated[int, Setting("Steps to record.", low=1, high=2**31 - 1)] = 100_000
    seed: Annotated[int, SEED] = 0
    sample: Annotated[bool, Setting("Draw actions from the policy, and not its best.")] = False
    epsilon: Annotated[float, Setting("Chance of a uniformly random action.", high=1)] = 0.0
    noise: Annotated[
        float, Setting("Standard deviation of noise on continuous actions, whose range is -1 to 1.")
    ] = 0.0

    def __post_init__(self) -> None:
        validate(self)


def collect(
    run: Run | str | os.PathLike[str],
    env: Any = None,
    *,
    out: str | os.PathLike[str],
    **settings: Any,
) -> Dataset:
    """Play a run's policy, or "random", in the real environment, and write a Minari folder.

    The keywords are the flags of `fulltilt collect --help`. For discrete actions, the chance of
    each one taken is recorded too, which is what importance sampling needs.
    """
    how, out = from_keywords(Collecting, settings), Path(out).expanduser().absolute()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists, and would be overwritten. Choose another name.")
    if run == "random" and env is None:
        raise InputError("Random play needs an environment. Name one with --env.")
    trained = None if run == "random" else as_run(run, env)
    with contextlib.ExitStack() as stack:
        environment = environment_for(trained, env) if trained else Environment(env)
        stack.callback(environment.close)
        environment.require_idle()
        _require_plain_keys(environment.spaces[0])
        behaviour = _Behaviour(trained.policy if trained else None, environment, how)
        with files.writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(".partial", ".", out.parent))
            with contextlib.closing(Writer(Path(scratch, "whole"), *environment.spaces)) as writer:
                _record(writer, environment, behaviour, how)
                writer.finish(out.name, repr(trained or "random"), environment.spec)
            Path(scratch, "whole").replace(out)
    return Dataset.load(out)


def _require_plain_keys(space: spaces.Space) -> None:
    """Minari's format makes each key of a Dict the name of an HDF5 group."""
    if isinstance(space, spaces.Dict):
        for key, inner in space.items():
            if not isinstance(key, str) or key in ("", "."):
                raise InputError(
                    f"A Minari dataset cannot hold the observation's key {key!r}. Rename it as "
                    "text, such as with gymnasium.wrappers.TransformObservation."
                )
            _require_plain_keys(inner)
    elif isinstance(space, spaces.Tuple):
        for inner in space:
            _require_plain_keys(inner)


class _Behaviour:
    """Acts in the environment's units, and keeps the log probability of each discrete action."""

    def __init__(self, policy: Policy | None, env: Environment, how: Collecting) -> None:
        self._policy, self._how = policy, how
        self.policy_takes = policy.task.observations if policy else None
        self._spec = policy.task.actions if policy else env.actions
        self._epsilon = how.epsilon if policy else 1.0
        self._random = np.random.default_rng(how.seed)
        if policy:
            require_fit(policy.task, env)
        if self._epsilon and not self._spec.bounded:
            raise InputError("Random actions need bounds. Give the action space a low and high.")
        if self._spec.kind != "continuous" and how.noise:
            raise InputError("noise is for continuous actions. Use epsilon for discrete ones.")

    def reset(self) -> None:
        self.chances: list[np.ndarray] = []
        self._actor = self._policy and Actor(self._policy)
        self._window: list[Parts] = []

    def __call__(self, observation: Parts, reward: np.ndarray, _: np.ndarray) -> np.ndarray:
        policy, spec, how, random = self._policy, self._spec, self._how, self._random
        count, discrete = len(reward), spec.kind != "continuous"
        if discrete and policy and not policy.has_memory:
            self._window = [*(self._window or [observation] * policy.history)[1:], observation]
            window = tuple(np.stack(parts, axis=1) for parts in zip(*self._window, strict=True))
            chances = policy.acting_chances(window, sample=how.sample, epsilon=self._epsilon)
            choice = random.multinomial(1, chances).argmax(1)
            self.chances.append(np.log(chances[np.arange(count), choice]))
            return spec.to_env(spec.from_choice(choice))
        action, seed = spec.empty(count), int(random.integers(2**32)) if how.sample else None
        if self._actor:
            action = self._actor._next(observation, reward, seed).copy()
        drawn = random.random((count, spec.size))
        drawn = drawn * spec.counts if discrete else 2 * drawn - 1
        if how.noise:
            action = np.clip(action + how.noise * random.normal(size=action.shape), -1, 1)
        replaced = random.random(count) < self._epsilon
        action[replaced] = drawn.reshape(action.shape)[replaced]
        if self._actor:
            self._actor._action = action.astype(spec.empty().dtype)
        elif discrete:
            self.chances.append(np.full(count, -np.log(spec.counts).sum()))
        return spec.to_env(action)


def _record(writer: Writer, env: Environment, behaviour: _Behaviour, how: Collecting) -> None:
    copies = 1
    if env.depends_only_on_seed and env.time_limit:
        copies = min(math.ceil(how.steps / env.time_limit), MOST_COPIES)
    simulators = env.simulators_to_play(copies)
    copies = sum(group.count for group in simulators)
    while writer.steps < how.steps:
        numbers = range(writer.episodes, writer.episodes + copies)
        seeds = [host.episode_seed(how.seed, host.COLLECTION, number) for number in numbers]
        behaviour.reset()
        played = play(env, simulators, behaviour, seeds, behaviour.policy_takes)
        steps = list(itertools.islice(played, how.steps - writer.steps))
        for index, length in enumerate(np.sum([step.playing for step in steps], axis=0)):
            if length := min(length, how.steps - writer.steps):
                chances = np.array([x[index] for x in behaviour.chances[:length]])
                episode = _episode(steps[:length], index, env)
                writer.add(seeds[index], chances=chances if len(chances) else None, **episode)


def _episode(steps: list[Step], index: int, env: Environment) -> dict[str, Any]:
    seen = [steps[0].observation, *(step.outcome.observation for step in steps)]
    parts = (np.stack([x[index] for x in part]) for part in zip(*seen, strict=True))
    last, ends = steps[-1].outcome, np.arange(len(steps)) == len(steps) - 1
    return {
        "observations": env.observations.join(tuple(parts)),
        "actions": np.stack([step.action[index] for step in steps]),
        "rewards": np.array([step.outcome.reward[index] for step in steps], np.float64),
        "terminations": ends & last.terminated[index],
        "truncations": ends & (last.truncated[index] or not last.terminated[index]),
    }
