"""A model of whoever made the log: what it would have done, and so what the log can speak for."""

import numpy as np

from fulltilt.algos.offline.bc import BC
from fulltilt.ope.logged_steps import Decisions
from fulltilt.training.api import train

_UNLIKELY_CHANCE, _UNLIKELY_DEVIATIONS = 0.01, 3


class Behaviour:
    def __init__(self, decisions: Decisions, seed: int) -> None:
        """A clone that has learned the log by heart would take each logged action for certain."""
        algo = BC(hidden=(64, 64), stochastic=True, history=decisions.history, learning_rate=3e-3)
        run = train(algo, decisions.data, steps=2000, seed=seed, validation=0.2, quiet=True)
        self._decisions, policy = decisions, run.best().policy
        if decisions.continuous:
            saved = policy.tree(0, policy.weights)
            encode = policy.task.observations.encode_history
            self._fitted = decisions.over_rows(
                lambda window: np.stack(saved.net(saved.scaler(encode(window))), axis=1)
            )
        else:
            self._fitted = decisions.over_rows(policy.chances)

    def log_probabilities(self) -> np.ndarray:
        return np.log(np.maximum(self._decisions.of_logged_action(self._fitted), 1e-6))

    def unsupported_share(self) -> float:
        """Of the policy's decisions, those that the log would hardly ever have made."""
        chosen = self._decisions.columns.chosen
        if not self._decisions.continuous:
            floor = min(_UNLIKELY_CHANCE, 0.1 / chosen.shape[1])
            return float(np.sum(chosen * (self._fitted < floor), axis=1).mean())
        mean, log_std = self._fitted.swapaxes(0, 1)
        distance = np.sqrt(np.mean(((chosen - mean) / np.exp(log_std)) ** 2, axis=1))
        return float(np.mean(distance > _UNLIKELY_DEVIATIONS))
