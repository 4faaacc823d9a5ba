"""Finds resets that no done flag marks, by comparing next observations with following rows."""

import numpy as np

from fulltilt.data import arrays, storage
from fulltilt.data.raw_log import RawLog


def jumps(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """For each row but the last, whether its next observation differs from the following row."""
    results, starts = next_observations[:-1], observations[1:]
    differ = np.zeros(len(starts), bool)
    for chunk in storage.row_chunks(starts.shape):
        if not np.array_equal(results[chunk], starts[chunk]):
            close = np.isclose(results[chunk], starts[chunk], rtol=1e-4, atol=1e-5)
            differ[chunk] = ~close.reshape(len(close), -1).all(1)
    return differ


def cut_at_jumps(log: RawLog, *, are_resets: bool = True) -> RawLog:
    """Truncates episodes at jumps. Unless they `are_resets`, rows are missing there."""
    observations, next_observations, rows = (
        log.observations,
        log.next_observations,
        len(log.rewards),
    )
    comparable = isinstance(observations, np.ndarray) and isinstance(next_observations, np.ndarray)
    if not comparable or observations.shape != next_observations.shape or len(observations) != rows:
        return log
    ended = np.zeros(rows, bool)
    if log.truncations is not None:
        ended = arrays.flags("truncations", log.truncations, rows)
    unmarked = np.append(jumps(observations, next_observations), False) & ~ended
    unmarked &= ~arrays.flags("terminations", log.terminations, rows)
    if unmarked.any():
        log.truncations = ended | unmarked
        if not are_resets:
            log.cuts = unmarked if log.cuts is None else log.cuts | unmarked
        log.notes.append(
            f"Cut episodes at {unmarked.sum():,} steps whose next observation is not the following "
            "row's: a reset, missing rows, or rows out of order."
        )
    return log
