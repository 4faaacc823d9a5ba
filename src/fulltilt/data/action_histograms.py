"""How often each value of an action was taken."""

from dataclasses import dataclass

import numpy as np

from fulltilt.core.actions import ActionSpec

_BINS = 20


@dataclass(frozen=True)
class Histogram:
    """One value of the action.

    Attributes:
        name: Its column's name, or else its place.
        values: Each choice as text, or the middle of each bin of a continuous value.
        logged: The share of the log's steps at each.
        policy: The same for a policy in those states, if there is one.
    """

    name: str
    values: list[str] | list[float]
    logged: list[float]
    policy: list[float] | None


def histograms(
    spec: ActionSpec, logged: np.ndarray, policy: np.ndarray | None = None
) -> list[Histogram]:
    """Actions are in an algorithm's units. A discrete `policy` is a probability for each choice."""
    rows, found = logged.reshape(len(logged), -1), []
    names = spec.columns
    if len(names) != spec.size:
        names = tuple(f"action[{i}]" if spec.size > 1 else "action" for i in range(spec.size))
    for index, name in enumerate(names[: spec.discrete_size]):
        count, shares = spec.counts[index], None
        if policy is not None:
            joint = policy.mean(0, dtype=np.float64).reshape(spec.counts)
            shares = np.moveaxis(joint, index, 0).reshape(count, -1).sum(1).tolist()
        labels = spec.labels[index] if spec.labels else spec.values[index].tolist()
        taken = np.bincount(rows[:, index].astype(int), minlength=count) / len(rows)
        found.append(Histogram(name, list(map(str, labels)), taken.tolist(), shares))
    in_own_units = [
        np.asarray(spec.to_env(x)).reshape(len(x), -1)
        for x in (logged, policy)
        if x is not None and spec.continuous_size
    ]
    for index in range(spec.discrete_size, spec.size):
        columns = [x[:, index].astype(np.float64) for x in in_own_units]
        edges = np.histogram_bin_edges(np.concatenate(columns), _BINS)
        own, *other = ((np.histogram(x, edges)[0] / len(x)).tolist() for x in columns)
        middles = ((edges[1:] + edges[:-1]) / 2).tolist()
        found.append(Histogram(names[index], middles, own, other[0] if other else None))
    return found
