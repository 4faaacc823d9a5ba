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
from fulltilt.envs.simulators import Outcome, Simulators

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
    edges = list(itertools.accumulate((group.count for group in simulators), initial=0))
    groups = list(zip(simulators, map(slice, edges, edges[1:]), strict=True))
    count, low, high = edges[-1], *(x.reshape(env.actions.shape) for x in env.actions.bounds)
    playing, reward = np.arange(count) < len(seeds), np.zeros(count, np.float32)
    all_seeds, observation = np.resize(seeds, count), spec.empty(count)
    for group, rows in groups:
        if playing[rows].any():
            first = group.reset(dict(enumerate(all_seeds[rows].tolist())))
            host.check(name, spec, first, 0, range(count)[rows])
            _write(observation, rows, first)
    active = [(group, rows) for group, rows in groups if playing[rows].any()]
    spaces_differ = policy_takes != spec

    for number in itertools.count(1):
        if policy_takes and spaces_differ:
            _require_known(env.name, policy_takes, observation, playing)
        action = np.clip(choose(observation, reward, playing), low, high).astype(env.actions.dtype)
        outcomes = [(rows, group.step(action[rows])) for group, rows in active]
        outcome = outcomes[0][1] if len(groups) == 1 else _joined(observation, outcomes)
        # Rows that never played are zeros, which need not be in the space.
        checked = outcome if len(seeds) == count else _first_rows(outcome, len(seeds))
        host.check_outcome(name, spec, checked, number)
        yield Step(observation, action, outcome, playing)
        observation, reward = outcome.observation, outcome.reward
        if outcome.any_ended:
            ended = outcome.terminated | outcome.truncated
            playing = playing & ~ended
            if not (active := [(group, rows) for group, rows in active if playing[rows].any()]):
                return
            for group, rows in active:
                if over := np.flatnonzero(ended[rows]).tolist():
                    group.reset({i: int(all_seeds[rows][i]) for i in over})


def _write(into: Parts, rows: slice, values: Parts) -> None:
    for stored, value in zip(into, values, strict=True):
        stored[rows] = value


def _joined(before: Parts, outcomes: list[tuple[slice, Outcome]]) -> Outcome:
    """A copy that took no step keeps its observation, and earns nothing."""
    observation, count = tuple(part.copy() for part in before), len(before[0])
    reward, (terminated, truncated) = np.zeros(count, np.float32), np.zeros((2, count), bool)
    any_ended = False
    for rows, outcome in outcomes:
        _write(observation, rows, outcome.observation)
        reward[rows] = outcome.reward
        if outcome.any_ended:
            terminated[rows], truncated[rows] = outcome.terminated, outcome.truncated
            any_ended = True
    return Outcome(observation, reward, terminated, truncated, any_ended)


def _first_rows(outcome: Outcome, count: int) -> Outcome:
    observation = tuple(part[:count] for part in outcome.observation)
    return outcome._replace(observation=observation, reward=outcome.reward[:count])


def _require_known(name: str, spec: ObservationSpec, observation: Parts, rows: np.ndarray) -> None:
    """A policy would read scaled pixels as black, and a category that it never saw as none."""
    for part, array in zip(spec.parts, observation, strict=True):
        if not (part.valid(array[rows]).all() and part.survives_cast(array[rows])):
            raise InputError(
                f"The policy learned from a {part.kind} {part.name}, and {name} gave values "
                "outside that space. Use an environment with the same wrappers and spaces."
            )
