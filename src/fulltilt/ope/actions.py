"""The policy's actions beside the log's, and the value that its own critic gives it."""

import contextlib

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.data.action_histograms import Histogram, histograms
from fulltilt.ope.logged_steps import LoggedSteps


def match(logged_steps: LoggedSteps) -> float | None:
    """The share of the logged discrete actions that the policy would also have taken."""
    if logged_steps.continuous:
        return None
    return float(logged_steps.of_logged_action(logged_steps.columns.policy_output).mean())


def squared_distance(logged_steps: LoggedSteps) -> float | None:
    """The mean squared distance between the policy's continuous actions and the log's."""
    if not logged_steps.continuous:
        return None
    data = logged_steps.data
    own = data.action_spec.to_env(logged_steps.columns.policy_output)
    return float(np.square(own - data.actions, dtype=np.float64).sum() / len(data))


def initial_value(logged_steps: LoggedSteps) -> float | None:
    """The mean over first states of the run's own Q of its own action, if it learned a Q."""
    columns, policy = logged_steps.columns, logged_steps.policy
    rows = np.flatnonzero(np.asarray(columns.time) == 0)
    window, output = columns.windows(rows)[0], columns.policy_output[rows]
    with contextlib.suppress(InputError):
        if logged_steps.continuous:
            return float(policy.values(window, output).mean())
        q = policy.values(window, policy.task.actions.empty(len(rows)))
        return float(np.sum(output * q, axis=1).mean())
    return None


def compared(logged_steps: LoggedSteps) -> list[Histogram]:
    columns = logged_steps.columns
    logged = logged_steps.data.action_spec.from_env(logged_steps.data.actions)
    return histograms(logged_steps.data.action_spec, logged, columns.policy_output)
