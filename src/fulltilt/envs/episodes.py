"""Episodes in progress on the host: their seeds, their returns, and resuming them."""

import math
import time
from collections.abc import Iterable, Mapping

import numpy as np

from fulltilt.core.errors import non_finite_environment
from fulltilt.core.spaces import Part, Parts
from fulltilt.core.step_spec import StepSpec
from fulltilt.envs import control, masks, sharing
from fulltilt.envs.batch import EnvBatch, StepResult, where_rows
from fulltilt.envs.logged import LoggedTotals

# Resuming replays an episode from a record of its actions, which is bounded by both of these.
LONGEST_REPLAYED = 100_000
_ACTION_RECORD_BYTES = 64_000_000

# What a seed is for. Each has its own stream of seeds.
TRAINING, EVALUATION, COLLECTION, SERVING, SAMPLING, AGENTS, OPPONENTS = range(7)
EnvIndices = np.ndarray | range
_IN_ORDER = range(2**31)

# From a name in the checkpoint to the attribute of `EpisodeTracker` that it holds.
_SAVED = {
    "last_action": "last_action",
    "last_reward": "last_reward",
    "first": "first",
    "totals": "totals",
    "numbers": "_episode_numbers",
    "opened": "_start_ticks",
    "returns": "_returns",
}


def episode_seed(seed: int, purpose: int, *place: int) -> int:
    """An unrelated seed for each run, purpose, environment and episode. It fits a signed int32."""
    return int(np.random.SeedSequence([seed, purpose, *place]).generate_state(1)[0] >> 1)


def check(name: str, spec: StepSpec, parts: Parts, step: int, envs: EnvIndices = _IN_ORDER) -> None:
    """Refuses an observation or `info` that is not finite, or is outside a discrete space.

    `envs` has the index of each row's environment, and `step` is the run's, for the message.
    """
    for part, array in zip(spec.parts, parts, strict=True):
        if not _is_plainly_valid(part, array):
            bad = np.nonzero(~part.valid(array))[0]
            if len(bad):
                raise non_finite_environment(name, int(envs[bad[0]]), step, part.name)


def _is_plainly_valid(part: Part, array: np.ndarray) -> bool:
    """The quickest test, which may fail a valid array: a sum of squares can overflow."""
    if part.kind != "discrete":
        return part.kind != "real" or math.isfinite(np.vdot(array, array))
    if part.shape or not (values := array.tolist()):
        return False
    return part.starts[0] <= min(values) and max(values) < part.starts[0] + part.sizes[0]


def check_result(
    name: str, spec: StepSpec, result: StepResult, step: int, envs: EnvIndices = _IN_ORDER
) -> None:
    """Like `check`, for the reward too."""
    check(name, spec, result.observation, step, envs)
    if not math.isfinite(sum(result.reward.tolist())):
        index = int(envs[np.argmin(np.isfinite(result.reward))])
        raise non_finite_environment(name, index, step, "reward")


class EpisodeTracker:
    """Steps a batch for training. It resets finished episodes from seeds, and sums their returns.

    The public arrays are replaced, never changed, because JAX may share their memory.

    Args:
        name: The environment's name, for messages.
        batch: The copies to step.
        seed: The run's seed, from which each episode's is derived.
        raw_rewards: Ignore the environment's training signal.
    """

    def __init__(self, name: str, batch: EnvBatch, seed: int, *, raw_rewards: bool = False) -> None:
        self.name, self.batch, self.seed, self._raw_rewards = name, batch, seed, raw_rewards
        self._spec, self._actions, count = batch.spec, batch.spec.actions, batch.count
        # What each copy's next action is chosen from.
        self.observation = batch.spec.empty_parts(count)
        self.last_action, self.last_reward = self._actions.empty(count), np.zeros(count, np.float32)
        self.first = self._all_false = np.zeros(count, bool)
        # Calls of `step` so far.
        self.ticks = 0
        # Time spent on the resets that follow a step.
        self.reset_seconds = 0.0
        # Over finished episodes: their number, the sum of their returns and of their lengths.
        self.totals = np.zeros(3)
        self.logged = LoggedTotals(name, batch.logged_keys, batch.info_keys)
        self.changes = control.Changes(batch, count, lambda: self.ticks)
        self._episode_numbers = np.zeros(count, np.int64)
        self._start_ticks = np.zeros(count, np.int64)
        self._returns = np.zeros(count)
        length = min(LONGEST_REPLAYED, _ACTION_RECORD_BYTES // self.last_action.nbytes + 1)
        self._recent_actions = self._actions.empty(length, count)
        # For a single copy, which may be a robot: its episode's first two observations. A replay
        # that is going to fail mostly shows it by then, and is stopped.
        self._first_observations: list[Parts] = []
        # False once an episode has gone differently from the same seed and actions.
        self._reproducible = True

    def begin(self) -> None:
        """Starts a new episode in every copy."""
        self._restart(np.ones(self.batch.count, bool))

    def step(self, action: np.ndarray) -> StepResult:
        """Takes actions in the algorithm's units. The result has the reward to train on."""
        resetting = self.batch.resetting
        self._recent_actions[self.ticks % len(self._recent_actions)] = action
        result = self.batch.step(self._actions.to_env(action))
        self.ticks += 1
        check_result(self.name, self._spec, result, self.ticks * len(action))
        self.observation, self.first = result.observation, self._all_false
        self.last_action, self.last_reward = action, result.reward
        self._returns += result.reward
        if len(self._first_observations) == 1:
            self._first_observations.append(self.observation)
        if resetting is not None:
            self._mark_started(resetting)
        if result.any_ended:
            ended = result.terminated | result.truncated
            lengths = self.ticks - self._start_ticks[ended]
            self.totals += (len(lengths), self._returns[ended].sum(), lengths.sum())
            self.logged.add(self.batch.logged, ended)
            started = time.perf_counter()
            self._restart(ended)
            self.reset_seconds += time.perf_counter() - started
        if result.training and not self._raw_rewards:
            reward, terminated = result.training
            return result._replace(reward=reward, terminated=terminated)
        return result

    def snapshot(self) -> dict[str, np.ndarray]:
        """The arrays from which `restore` can go on."""
        longest = self.ticks - self._start_ticks.min()
        kept = longest if longest <= len(self._recent_actions) else 0
        return {
            **{f"observation.{i}": part for i, part in enumerate(self.observation)},
            **{key: np.array(getattr(self, attribute)) for key, attribute in _SAVED.items()},
            "ticks": np.array(self.ticks),
            "actions": self._recent_actions[self._last_rows(kept)],
            **({"logged": self.logged.sums.copy()} if self.logged.sums.any() else {}),
            **self.changes.snapshot(),
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> bool:
        """Replays the saved episodes, and returns whether that led to where they were.

        If it did not, new episodes begin.
        """
        if saved["ticks"] != self.ticks:
            self._first_observations = []
        for key, attribute in _SAVED.items():
            setattr(self, attribute, np.array(saved[key]))
        self.observation = tuple(saved[f"observation.{i}"] for i in range(len(self.observation)))
        if "logged" in saved and saved["logged"].shape == self.logged.sums.shape:
            self.logged.sums[:] = saved["logged"]
        self.changes.load(saved.get(control.SAVED_AS))
        self.ticks, actions = int(saved["ticks"]), saved["actions"]
        self._recent_actions[self._last_rows(len(actions))] = actions
        has_every_action = len(actions) == self.ticks - self._start_ticks.min()
        if self.batch.takes_seeds and has_every_action and self._reproducible:
            with sharing.frozen_statistics(self.batch):
                self._reproducible = self._replay(actions)
            if self._reproducible:
                return True
        self.changes.repeat()
        self.begin()
        return False

    def _last_rows(self, count: int) -> np.ndarray:
        return np.arange(self.ticks - count, self.ticks) % len(self._recent_actions)

    def _replay(self, actions: np.ndarray) -> bool:
        """All copies step together, so each is reset when its own episode is due to start."""
        count, start = self.batch.count, self.ticks - len(actions)
        # Under a normalising wrapper, earlier values look different as the statistics move.
        comparable = not sharing.normalisers(self.batch)
        # A callback's change comes after the step of its tick, and after that step's resets.
        self.changes.repeat(start - 1)
        observation, returns = self.batch.reset(self._seeds(range(count))), np.zeros(count)
        if comparable and not self._starts_as_before(observation, 0):
            return False
        for tick, action in enumerate(actions, start + 1):
            self.changes.repeat(tick - 1)
            ages = tick - self._start_ticks
            if self._spec.mask:
                # A copy that waits for its episode is in another state than its action was for.
                forbidden = ~self._actions.allows(observation[-1], action)
                if (forbidden & (ages > 0)).any():
                    return False
                allowed = masks.first_allowed(self._actions, observation[-1])
                action = where_rows(forbidden, allowed, action)
            result = self.batch.step(self._actions.to_env(action))
            ended = result.terminated | result.truncated
            if (ended & (ages > 0)).any():
                return False
            returns += result.reward * (ages > 0)
            observation = self._reset(result.observation, ended | (ages == 0))
            if comparable and not self._starts_as_before(observation, tick - start):
                return False
        self.changes.repeat()
        # A goal that is drawn without the seed may show in the rewards alone.
        same_returns = not comparable or np.array_equal(returns, self._returns)
        return same_returns and all(map(np.array_equal, observation, self.observation))

    def _starts_as_before(self, observation: Parts, steps: int) -> bool:
        if steps >= len(self._first_observations):
            return True
        return all(map(np.array_equal, observation, self._first_observations[steps]))

    def _restart(self, mask: np.ndarray) -> None:
        self._episode_numbers += mask
        self.observation = self._reset(self.observation, mask)
        check(self.name, self._spec, self.observation, self.ticks * len(mask))
        self._mark_started(mask)
        self._first_observations = [self.observation] if len(mask) == 1 else []

    def _reset(self, observation: Parts, mask: np.ndarray) -> Parts:
        if not mask.any():
            return observation
        fresh = self.batch.reset(self._seeds(np.flatnonzero(mask).tolist()))
        return tuple(
            where_rows(mask, new, old) for new, old in zip(fresh, observation, strict=True)
        )

    def _mark_started(self, mask: np.ndarray) -> None:
        self.first = self.first | mask
        self.last_action = where_rows(mask, 0, self.last_action)
        self.last_reward = where_rows(mask, 0, self.last_reward)
        self._returns[mask], self._start_ticks[mask] = 0, self.ticks

    def _seeds(self, envs: Iterable[int]) -> dict[int, int]:
        return {i: episode_seed(self.seed, TRAINING, i, self._episode_numbers[i]) for i in envs}
