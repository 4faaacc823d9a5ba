"""Playing one episode in each of several environments, outside training."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.envs import episodes as host
from fulltilt.envs.environment import Environment
from fulltilt.envs.simulators import EnvList, Outcome, Simulators

# The most copies of an environment that play side by side.
MOST_COPIES = 16

# From each copy's observation, its last reward and whether it is still playing, to its action.
Choose = Callable[[Parts, np.ndarray, np.ndarray], np.ndarray]


class Step(NamedTuple):
    observation: Parts
    action: np.ndarray
    outcome: Outcome
    # The copies whose episode this step belongs to. The other rows mean nothing.
    playing: np.ndarray


def require_fit(task: Task, env: Environment) -> None:
    """Refuse an environment whose observations or actions are not those of the policy."""
    seen, taken = env.observations, env.actions
    layouts = [[(p.path, p.shape) for p in spec.parts] for spec in (task.observations, seen)]
    fits = layouts[0] == layouts[1] and task.actions.kind == taken.kind
    fits = fits and task.actions.shape == taken.shape
    if fits and taken.kind != "continuous":
        pairs = zip(task.actions.values, taken.values, strict=True)
        fits = all(np.isin(*pair).all() for pair in pairs)
    elif fits:
        # A log's bounds may reach past the environment's, but they must overlap.
        (low, high), (env_low, env_high) = task.actions.bounds, taken.bounds
        fits = bool(((low <= env_high) & (high >= env_low)).all())
    for known, given in zip(task.observations.parts, seen.parts, strict=False):
        if known.is_image and (known.kind, given.kind) == ("real", "pixels"):
            fits = False
    if task.actions.has_text:
        raise InputError(
            f"The policy's actions are text, and {env.name} takes numbers. Log the numbers, or "
            "play the episodes yourself with run.policy."
        )
    if not fits:
        raise InputError(
            f"The policy has a {task.observations} and {task.actions} in {task.actions.space()}, "
            f"but {env.name} has a {seen} and {taken} in {taken.space()}. Use an environment like "
            "the one that it learns from."
        )


def play(
    env: Environment,
    simulators: Sequence[Simulators],
    choose: Choose,
    seeds: Sequence[int],
    policy_takes: ObservationSpec | None = None,
) -> Iterator[Step]:
    """One episode from each seed. Arrays have a row for each copy, and there may be fewer seeds.

    A copy gets no step once its episode is over, unless it is part of a vector environment in
    which another copy is still playing. Observations are held to `policy_takes`, if it is given.
    """
    name, spec = f"{env.name}, outside training,", env.observations
    low, high = (bound.reshape(env.actions.shape) for bound in env.actions.bounds)
    copies, used = _Copies(simulators, spec, seeds), slice(len(seeds))
    observation, reward = copies.reset(), np.zeros(len(copies.playing), np.float32)
    # Rows without a seed are zeros, which need not be in the space.
    host.check(name, spec, tuple(part[used] for part in observation), 0)
    spaces_differ = policy_takes != spec
    for number in itertools.count(1):
        playing = copies.playing
        if policy_takes and spaces_differ:
            _require_known(env.name, policy_takes, observation, playing)
        action = np.clip(choose(observation, reward, playing), low, high).astype(env.actions.dtype)
        outcome = checked = copies.step(action, observation)
        if len(seeds) < len(playing):
            checked = outcome._replace(observation=tuple(x[used] for x in outcome.observation))
        host.check_outcome(name, spec, checked, number)
        yield Step(observation, action, outcome, playing)
        observation, reward = outcome.observation, outcome.reward
        if outcome.any_ended:
            copies.finish(outcome.terminated | outcome.truncated)
            if not copies.playing.any():
                return


class _Copies:
    """Groups of simulators as one batch, which knows the copies that are still playing."""

    def __init__(
        self, simulators: Sequence[Simulators], spec: ObservationSpec, seeds: Sequence[int]
    ) -> None:
        edges = list(itertools.accumulate((group.count for group in simulators), initial=0))
        self._groups = list(zip(simulators, map(slice, edges, edges[1:]), strict=True))
        self._spec, self._seeds = spec, np.resize(seeds, edges[-1])
        self.playing = np.arange(edges[-1]) < len(seeds)

    def reset(self) -> Parts:
        observation = self._spec.empty(len(self.playing))
        for group, rows in self._active():
            due = self.playing[rows] if isinstance(group, EnvList) else np.ones(group.count, bool)
            for stored, part in zip(observation, self._reset(group, rows, due), strict=True):
                stored[rows] = part
        return observation

    def step(self, action: np.ndarray, before: Parts) -> Outcome:
        """A copy that takes no step keeps its observation, and earns nothing."""
        if len(self._groups) == 1:
            return self._step(*self._groups[0], action, before)
        observation, count = tuple(part.copy() for part in before), len(action)
        reward, (terminated, truncated) = np.zeros(count, np.float32), np.zeros((2, count), bool)
        for group, rows in self._active():
            outcome = self._step(group, rows, action, before)
            for stored, part in zip(observation, outcome.observation, strict=True):
                stored[rows] = part
            reward[rows] = outcome.reward
            terminated[rows], truncated[rows] = outcome.terminated, outcome.truncated
        any_ended = bool((terminated | truncated).any())
        return Outcome(observation, reward, terminated, truncated, any_ended)

    def finish(self, ended: np.ndarray) -> None:
        """A copy that has to step along with others is reset, since its episode is over."""
        self.playing = self.playing & ~ended
        for group, rows in self._active():
            if not isinstance(group, EnvList) and ended[rows].any():
                self._reset(group, rows, ended[rows])

    def _active(self) -> list[tuple[Simulators, slice]]:
        return [(group, rows) for group, rows in self._groups if self.playing[rows].any()]

    def _reset(self, group: Simulators, rows: slice, mask: np.ndarray) -> Parts:
        return group.reset({i: int(self._seeds[rows][i]) for i in np.flatnonzero(mask).tolist()})

    def _step(self, group: Simulators, rows: slice, action: np.ndarray, before: Parts) -> Outcome:
        if not isinstance(group, EnvList):
            return group.step(action[rows])
        playing = np.flatnonzero(self.playing[rows]).tolist()
        return group.step_only(playing, action[rows], tuple(part[rows].copy() for part in before))


def _require_known(name: str, spec: ObservationSpec, observation: Parts, rows: np.ndarray) -> None:
    """A policy would read scaled pixels as black, and a category that it never saw as none."""
    for part, array in zip(spec.parts, observation, strict=True):
        if not (part.valid(array[rows]).all() and part.survives_cast(array[rows])):
            raise InputError(
                f"The policy learned from a {part.kind} {part.name}, and {name} gave values "
                "outside that space. Use an environment with the same wrappers and spaces."
            )
