"""Finding resets that no flag marks, where a log holds next observations."""

import numpy as np

from fulltilt.data import arrays, storage
from fulltilt.data.log import Log


def jumps(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """For each row but the last, whether the row after it starts from somewhere else."""
    led_to, starts = next_observations[:-1], observations[1:]
    differ = np.zeros(len(starts), bool)
    for piece in storage.pieces(starts.shape):
        if not np.array_equal(led_to[piece], starts[piece]):
            close = np.isclose(led_to[piece], starts[piece], rtol=1e-4, atol=1e-5)
            differ[piece] = ~close.reshape(len(close), -1).all(1)
    return differ


def cut_at_jumps(log: Log, *, are_resets: bool = True) -> Log:
    """Where identifiers show that an episode goes on, a jump is not a reset but missing rows."""
    seen, following, rows = log.observations, log.next_observations, len(log.rewards)
    comparable = isinstance(seen, np.ndarray) and isinstance(following, np.ndarray)
    if not comparable or seen.shape != following.shape or len(seen) != rows:
        return log
    ended = np.zeros(rows, bool)
    if log.truncations is not None:
        ended = arrays.flags("truncations", log.truncations, rows)
    unmarked = np.append(jumps(seen, following), False) & ~ended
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
