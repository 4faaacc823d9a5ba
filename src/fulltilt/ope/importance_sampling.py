"""Importance sampling and its doubly robust form, with intervals from resampled episodes.

See Precup et al. (2000) for the per-decision weights, and Jiang and Li (2016) for doubly robust.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fulltilt.data import episodes

RESAMPLES = 2000
_COUNTS_AT_ONCE = 10_000_000
# Keeps a sum of weights finite. Weights anywhere near it mean that the estimate is worthless.
_LARGEST_LOG_WEIGHT = 300


class ValuePredictions(NamedTuple):
    """For each row: Q of the logged action, and the policy's value before and after the step."""

    q: np.ndarray
    value: np.ndarray
    # 0 after a termination.
    next_value: np.ndarray


class Resampled(NamedTuple):
    """An estimator's value on the dataset, and on each bootstrap resample or ensemble member."""

    value: float
    resampled: np.ndarray
    # The size of the error that an ensemble's members share, as far as it can be seen.
    fitting_error: float = 0.0


class ImportanceSampling:
    """The estimators that weight step t by `w_t = prod_{k<=t} pi(a_k|s_k) / mu(a_k|s_k)`.

    Args:
        log_ratios: `log pi - log mu` of each logged action, episode after episode.
        rewards: The reward of each step.
        ended: Whether each step is the last of its episode.
        gamma: The discount.
    """

    def __init__(
        self, log_ratios: np.ndarray, rewards: np.ndarray, ended: np.ndarray, gamma: float
    ) -> None:
        self._rewards, self._ended, self._gamma = rewards, ended, gamma
        self._times, self._lengths = episodes.times(ended), episodes.lengths(ended)
        impossible = np.isneginf(log_ratios)
        logs = self._running_sum(np.where(impossible, 0, log_ratios))
        logs = np.where(self._running_sum(impossible) > 0, -np.inf, logs)
        self.weights = np.exp(np.minimum(logs, _LARGEST_LOG_WEIGHT))
        self.last_weights = self.weights[np.cumsum(self._lengths) - 1]

    @property
    def effective_episodes(self) -> float:
        """The effective sample size `(sum w)^2 / sum w^2`, over the episodes' last weights."""
        if not self.last_weights.any():
            return 0.0
        normalised = self.last_weights / self.last_weights.sum()
        return float(1 / np.sum(normalised**2))

    def per_decision(self, seed: int) -> Resampled:
        """The mean over episodes of `sum_t gamma^t w_t r_t`."""
        return self._mean_of(self.weights * self._rewards, seed)

    def doubly_robust(self, model: ValuePredictions, seed: int) -> Resampled:
        """The mean over episodes of `sum_t gamma^t (w_t (r_t - Q_t) + w_{t-1} V_t)`."""
        before = np.where(self._times == 0, 1, np.roll(self.weights, 1))
        # Where the log stops early, the model speaks for the rest of the episode.
        rest = self._gamma * model.next_value * self._ended
        return self._mean_of(
            self.weights * (self._rewards - model.q + rest) + before * model.value, seed
        )

    def self_normalised(self, seed: int) -> Resampled:
        """The per-decision estimate, with each time's weights divided by their sum over episodes.

        An episode that has ended keeps its last weight in each later divisor.
        """
        count, longest = len(self._lengths), self._lengths.max()
        owners, shape = np.repeat(np.arange(count), self._lengths), (longest + 1, count)
        gains, weights = (
            sparse.csr_array((values, (self._times, owners)), shape)
            for values in (self.weights * self._rewards, self.weights)
        )
        finished = sparse.csr_array((self.last_weights, (self._lengths, np.arange(count))), shape)
        discounts = self._gamma ** np.arange(longest + 1.0)

        def estimates(counts: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):
                totals = weights @ counts + np.cumsum(finished @ counts, axis=0)
                return discounts @ (gains @ counts / totals)

        samples = [estimates(counts) for counts in _resamples(count, longest, seed)]
        return Resampled(float(estimates(np.ones((count, 1)))[0]), np.concatenate(samples))

    def _mean_of(self, terms: np.ndarray, seed: int) -> Resampled:
        sums = episodes.returns(self._gamma**self._times * terms, self._ended)
        return mean_of(sums, self._lengths.max(), seed)

    def _running_sum(self, values: np.ndarray) -> np.ndarray:
        """The cumulative sum within each episode."""
        total = np.cumsum(values, dtype=np.float64)
        return total - np.repeat((total - values)[episodes.starts(self._ended)], self._lengths)


def mean_of(returns: np.ndarray, longest: int, seed: int) -> Resampled:
    """The mean over episodes. `longest` is the steps of the longest."""
    totals = [returns @ counts for counts in _resamples(len(returns), longest, seed)]
    return Resampled(float(returns.mean()), np.concatenate(totals) / len(returns))


def _resamples(count: int, longest: int, seed: int) -> Iterator[np.ndarray]:
    """Bootstrap counts with axes (episode, resample). A seed gives every policy the same."""
    random, at_once = np.random.default_rng(seed), max(1, _COUNTS_AT_ONCE // max(count, longest))
    for done in range(0, RESAMPLES, at_once):
        samples = random.integers(count, size=(min(at_once, RESAMPLES - done), count))
        yield np.stack([np.bincount(row, minlength=count) for row in samples], axis=1).astype(float)
