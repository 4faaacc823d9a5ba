"""An estimate of the behaviour policy, which produced the dataset, by behaviour cloning."""

import dataclasses

import numpy as np

from fulltilt.algos.offline.bc import BC
from fulltilt.ope.logged_steps import LoggedSteps
from fulltilt.training.api import train

_UNLIKELY_PROBABILITY, _UNLIKELY_DEVIATIONS = 0.01, 3


class BehaviourPolicy:
    """A stochastic clone of the dataset's actions, and its outputs at every step."""

    def __init__(self, logged_steps: LoggedSteps, seed: int) -> None:
        # Validation picks the checkpoint, as an overfitted clone is certain of each logged action.
        algo = BC(
            hidden=(64, 64), stochastic=True, history=logged_steps.history, learning_rate=3e-3
        )
        masks = logged_steps.behaviour_masks
        data = dataclasses.replace(logged_steps.data, _masks=masks)
        run = train(algo, data, steps=2000, seed=seed, validation=0.2, quiet=True)
        self._logged_steps, policy = logged_steps, run.best().policy
        if logged_steps.continuous:
            saved = policy.tree(0, policy.weights)
            encode = policy.task.observations.encode_history
            self._fitted = logged_steps.over_rows(
                lambda window, _: np.stack(saved.net(saved.scaler(encode(window))), axis=1)
            )
        else:
            self._fitted = logged_steps.over_rows(
                lambda window, info: policy.acting_probabilities(
                    window, info, sample=True, epsilon=0
                ),
                masks,
            )

    def log_probabilities(self) -> np.ndarray:
        """The clone's log probability of each logged action."""
        return np.log(np.maximum(self._logged_steps.of_logged_action(self._fitted), 1e-6))

    def unsupported_fraction(self, policy_output: np.ndarray) -> float:
        """The fraction of a policy's actions that the clone would hardly ever take."""
        if not self._logged_steps.continuous:
            floor = min(_UNLIKELY_PROBABILITY, 0.1 / policy_output.shape[1])
            return float(np.sum(policy_output * (self._fitted < floor), axis=1).mean())
        mean, log_std = self._fitted.swapaxes(0, 1)
        distance = np.sqrt(np.mean(((policy_output - mean) / np.exp(log_std)) ** 2, axis=1))
        return float(np.mean(distance > _UNLIKELY_DEVIATIONS))
