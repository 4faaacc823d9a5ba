"""The open episodes of environments on the host: their seeds, their returns, and resuming them."""

import math
import time
from collections.abc import Iterable, Mapping

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import non_finite_environment
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.envs import sharing
from fulltilt.envs.simulators import Outcome, Simulators, where_rows

# Resuming plays an open episode again from a log of its actions, which is bounded by both of these.
LONGEST_REPLAYED = 100_000
_LOG_BYTES = 64_000_000

TRAINING, EVALUATION, COLLECTION = range(3)
Numbers = np.ndarray | range
_IN_ORDER = range(2**31)


def episode_seed(seed: int, purpose: int, *place: int) -> int:
    """Unrelated seeds for each run, purpose, environment and episode. They fit a signed int32."""
    return int(np.random.SeedSequence([seed, purpose, *place]).generate_state(1)[0] >> 1)


def check(
    name: str, spec: ObservationSpec, observation: Parts, step: int, envs: Numbers = _IN_ORDER
) -> None:
    """`envs` has the number of each row's environment."""
    for part, array in zip(spec.parts, observation, strict=True):
        # A sum of squares is the quickest test. It can overflow, so a failure is looked into.
        if part.kind == "discrete" or (
            part.kind == "real" and not math.isfinite(np.vdot(array, array))
        ):
            bad = np.nonzero(~part.valid(array))[0]
            if len(bad):
                raise non_finite_environment(name, int(envs[bad[0]]), step, part.name)


def check_outcome(
    name: str, spec: ObservationSpec, outcome: Outcome, step: int, envs: Numbers = _IN_ORDER
) -> None:
    check(name, spec, outcome.observation, step, envs)
    if not math.isfinite(sum(outcome.reward.tolist())):
        index = int(envs[np.argmin(np.isfinite(outcome.reward))])
        raise non_finite_environment(name, index, step, "reward")


class Episodes:
    """The public arrays are replaced, never changed, because JAX may share their memory."""

    def __init__(
        self,
        name: str,
        simulators: Simulators,
        observations: ObservationSpec,
        actions: ActionSpec,
        seed: int,
    ) -> None:
        self.name, self.simulators, self.seed = name, simulators, seed
        self.observations, self.actions = observations, actions
        count = simulators.count
        self.observation = observations.empty(count)
        self.last_action, self.last_reward = actions.empty(count), np.zeros(count, np.float32)
        self.first = self._never = np.zeros(count, bool)
        # Calls of `step` so far.
        self.ticks = 0
        # Spent on the resets that follow a step.
        self.reset_seconds = 0.0
        # Over finished episodes: their number, the sum of their returns and of their lengths.
        self.totals = np.zeros(3)
        self._numbers, self._opened = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._returns = np.zeros(count)
        log_length = min(LONGEST_REPLAYED, _LOG_BYTES // self.last_action.nbytes + 1)
        self._log = actions.empty(log_length, count)
        # For a single copy, which may be a robot: its episode's first two observations. A replay
        # that is going to fail mostly shows it by then, and is stopped.
        self._opening: list[Parts] = []
        # False once an episode has gone differently from the same seed and actions.
        self._repeats = True

    def begin(self) -> None:
        self._restart(np.ones(self.simulators.count, bool))

    def step(self, action: np.ndarray) -> Outcome:
        resetting = self.simulators.resetting
        self._log[self.ticks % len(self._log)] = action
        outcome = self.simulators.step(self.actions.to_env(action))
        self.ticks += 1
        check_outcome(self.name, self.observations, outcome, self.ticks * len(action))
        self.observation, self.first = outcome.observation, self._never
        self.last_action, self.last_reward = action, outcome.reward
        self._returns += outcome.reward
        if len(self._opening) == 1:
            self._opening.append(self.observation)
        if resetting is not None:
            self._open(resetting)
        if outcome.any_ended:
            ended = outcome.terminated | outcome.truncated
            lengths = self.ticks - self._opened[ended]
            self.totals += (len(lengths), self._returns[ended].sum(), lengths.sum())
            started = time.perf_counter()
            self._restart(ended)
            self.reset_seconds += time.perf_counter() - started
        if outcome.told:
            return outcome._replace(reward=outcome.told[0], terminated=outcome.told[1])
        return outcome

    def snapshot(self) -> dict[str, np.ndarray]:
        longest = self.ticks - self._opened.min()
        kept = longest if longest <= len(self._log) else 0
        return {
            **{f"observation.{i}": part for i, part in enumerate(self.observation)},
            **{name.lstrip("_"): np.array(getattr(self, name)) for name in _SAVED},
            "ticks": np.array(self.ticks),
            "actions": self._log[np.arange(self.ticks - kept, self.ticks) % len(self._log)],
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> bool:
        """Take up the saved episodes if playing them again leads to where they were."""
        if saved["ticks"] != self.ticks:
            self._opening = []
        for name in _SAVED:
            setattr(self, name, np.array(saved[name.lstrip("_")]))
        self.observation = tuple(saved[f"observation.{i}"] for i in range(len(self.observation)))
        self.ticks, actions = int(saved["ticks"]), saved["actions"]
        self._log[np.arange(self.ticks - len(actions), self.ticks) % len(self._log)] = actions
        whole = len(actions) == self.ticks - self._opened.min()
        if self.simulators.takes_seeds and whole and self._repeats:
            with sharing.frozen_statistics(self.simulators):
                self._repeats = self._play_again(actions)
            if self._repeats:
                return True
        self.begin()
        return False

    def _play_again(self, actions: np.ndarray) -> bool:
        """All environments step together, so each is reset when its own episode is due to open."""
        count, start = self.simulators.count, self.ticks - len(actions)
        # Under a normalising wrapper, earlier values look different as the statistics move.
        comparable = not sharing.normalisers(self.simulators)
        observation, returns = self.simulators.reset(self._seeds(range(count))), np.zeros(count)
        if comparable and not self._opens_as_before(observation, 0):
            return False
        for tick, action in enumerate(actions, start + 1):
            outcome = self.simulators.step(self.actions.to_env(action))
            ended, ages = outcome.terminated | outcome.truncated, tick - self._opened
            if (ended & (ages > 0)).any():
                return False
            returns += outcome.reward * (ages > 0)
            observation = self._reset(outcome.observation, ended | (ages == 0))
            if comparable and not self._opens_as_before(observation, tick - start):
                return False
        # A goal that is drawn without the seed may show in the rewards alone.
        same_returns = not comparable or np.array_equal(returns, self._returns)
        return same_returns and all(map(np.array_equal, observation, self.observation))

    def _opens_as_before(self, observation: Parts, steps: int) -> bool:
        known = steps < len(self._opening)
        return not known or all(map(np.array_equal, observation, self._opening[steps]))

    def _restart(self, mask: np.ndarray) -> None:
        self._numbers += mask
        self.observation = self._reset(self.observation, mask)
        check(self.name, self.observations, self.observation, self.ticks * len(mask))
        self._open(mask)
        self._opening = [self.observation] if len(mask) == 1 else []

    def _reset(self, observation: Parts, mask: np.ndarray) -> Parts:
        if not mask.any():
            return observation
        fresh = self.simulators.reset(self._seeds(np.flatnonzero(mask).tolist()))
        return tuple(
            where_rows(mask, new, old) for new, old in zip(fresh, observation, strict=True)
        )

    def _open(self, mask: np.ndarray) -> None:
        self.first = self.first | mask
        self.last_action = where_rows(mask, 0, self.last_action)
        self.last_reward = where_rows(mask, 0, self.last_reward)
        self._returns[mask], self._opened[mask] = 0, self.ticks

    def _seeds(self, envs: Iterable[int]) -> dict[int, int]:
        return {i: episode_seed(self.seed, TRAINING, i, self._numbers[i]) for i in envs}


_SAVED = ("last_action", "last_reward", "first", "totals", "_numbers", "_opened", "_returns")
