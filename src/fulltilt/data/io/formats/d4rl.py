"""D4RL's HDF5 files, and others with the same flat arrays."""

import contextlib

import h5py
import numpy as np

from fulltilt.core.step_spec import ACTION_MASK
from fulltilt.data import arrays, continuity, infos, storage
from fulltilt.data.io.formats import hdf5
from fulltilt.data.io.options import ReadOptions
from fulltilt.data.raw_log import UNUSABLE_PROBABILITIES, RawLog


def read(file: h5py.File, reading: ReadOptions) -> RawLog:
    def optional(path: str) -> np.ndarray | None:
        return hdf5.nested(file, path) if hdf5.has(file, path) else None

    log = RawLog(
        format="D4RL",
        observations=hdf5.nested(file, "observations"),
        actions=hdf5.nested(file, "actions"),
        rewards=arrays.column("rewards", hdf5.array(file, "rewards")),
        terminations=hdf5.array(file, "terminals"),
        truncations=optional("timeouts"),
        next_observations=optional("next_observations"),
    )
    log_probabilities = optional("infos/action_log_probs")
    fits = isinstance(log_probabilities, np.ndarray) and log_probabilities.size == len(log.rewards)
    if log_probabilities is not None and fits and np.isfinite(log_probabilities).all():
        log.log_probabilities = log_probabilities
    elif log_probabilities is not None:
        log.notes.append(UNUSABLE_PROBABILITIES)
    if log.truncations is None and log.next_observations is None and not reading.time_limit:
        log.notes.append(
            "The file has no timeouts, so only terminations end episodes. If the task has a time "
            "limit (1000 in D4RL's locomotion), give it with --time-limit."
        )
    _add_infos(file, log)
    return continuity.cut_at_jumps(log)


def _add_infos(file: h5py.File, log: RawLog) -> None:
    stored = hdf5.info_arrays(file)
    stored.pop("action_log_probs", None)
    if hdf5.has(file, ACTION_MASK):
        stored[ACTION_MASK] = None
        with contextlib.suppress(*hdf5.UNREADABLE):
            stored[ACTION_MASK] = hdf5.numbers(hdf5.item(file, ACTION_MASK))
    usable = {
        key: array
        for key, array in stored.items()
        if array is not None and array.shape[:1] == log.rewards.shape
    }
    sizes = {key: array.nbytes for key, array in usable.items()}
    log.infos = {}
    for key in infos.affordable(sizes, getattr(log.observations, "nbytes", 0)):
        with contextlib.suppress(*hdf5.UNREADABLE):
            log.infos[key] = storage.joined([usable[key]])
    infos.report_left_out(stored.keys() - log.infos.keys(), log)
