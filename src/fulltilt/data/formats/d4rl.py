"""D4RL's HDF5 files, and others with the same flat arrays."""

import h5py
import numpy as np

from fulltilt.data import arrays, continuity
from fulltilt.data.formats import hdf5
from fulltilt.data.log import UNUSABLE_PROBABILITIES, Log
from fulltilt.data.reading import Reading


def read(file: h5py.File, reading: Reading) -> Log:
    def optional(path: str) -> np.ndarray | None:
        return hdf5.nested(file, path) if hdf5.has(file, path) else None

    log = Log(
        format="D4RL",
        observations=hdf5.nested(file, "observations"),
        actions=hdf5.array(file, "actions"),
        rewards=arrays.column("rewards", hdf5.array(file, "rewards")),
        terminations=hdf5.array(file, "terminals"),
        truncations=optional("timeouts"),
        next_observations=optional("next_observations"),
    )
    chances = optional("infos/action_log_probs")
    fits = isinstance(chances, np.ndarray) and chances.size == len(log.rewards)
    if chances is not None and fits and np.isfinite(chances).all():
        log.log_probabilities = chances
    elif chances is not None:
        log.notes.append(UNUSABLE_PROBABILITIES)
    if log.truncations is None and log.next_observations is None and not reading.time_limit:
        log.notes.append(
            "The file has no timeouts, so only terminations end episodes. If the task has a time "
            "limit (1000 in D4RL's locomotion), give it with --time-limit."
        )
    return continuity.cut_at_jumps(log)
