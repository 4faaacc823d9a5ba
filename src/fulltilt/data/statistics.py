"""The statistics of a dataset by which algorithms normalise observations and rewards."""

import numpy as np

from fulltilt.core.algorithm import Statistics
from fulltilt.data import episodes, raw_columns, storage
from fulltilt.data.dataset import Dataset


def moments(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each value of a row."""
    flat = array.reshape(len(array), -1)
    # Sums are taken about the first row, which keeps a constant column's variance at exactly 0.
    origin = flat[0].astype(np.float64)
    total, squares = np.zeros_like(origin), np.zeros_like(origin)
    for chunk in storage.row_chunks(flat.shape):
        offsets = flat[chunk] - origin
        total += offsets.sum(0)
        squares += np.einsum("rc,rc->c", offsets, offsets)
    variance = np.maximum(squares / len(flat) - (total / len(flat)) ** 2, 0)
    return origin + total / len(flat), np.sqrt(variance)


def statistics(data: Dataset) -> Statistics:
    """A dataset's statistics. Pixels and categories are in [0, 1] once encoded, and stay so."""
    spec = data.observation_spec
    parts = [
        moments(array) if part.kind == "real" else (np.zeros(part.size), np.ones(part.size))
        for part, array in zip(spec.parts, spec.split(data.observations), strict=True)
    ]
    mean, std = (np.concatenate(column).astype(np.float32) for column in zip(*parts, strict=True))
    if spec.raw:
        # Standardising would make a rare category huge.
        std = np.where(raw_columns.indicators(spec) & (std > 0), np.float32(0.5), std)
    returns = episodes.returns(data.rewards, data._ended)
    reward_size = np.sqrt(np.mean(np.square(data.rewards, dtype=np.float64)))
    lengths = episodes.lengths(data._ended).astype(np.float64)
    return Statistics(
        mean,
        std,
        reward_size=float(reward_size),
        lowest_return=float(returns.min()),
        highest_return=float(returns.max()),
        mean_reward=float(data.rewards.mean(dtype=np.float64)),
        mean_steps_left=float(np.average((lengths + 1) / 2, weights=lengths)),
    )
