"""The HDF5 files that d3rlpy 1.x writes with `MDPDataset.dump`."""

import h5py
import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.data import arrays, hdf5
from fulltilt.data.log import Log


def is_v1(file: h5py.File) -> bool:
    return hdf5.has(file, "episode_terminals") or hdf5.has(file, "discrete_action")


def read_v1(file: h5py.File) -> Log:
    rewards = arrays.column("rewards", hdf5.array(file, "rewards"))
    rows = len(rewards)
    observations, actions = (
        arrays.numeric(name, hdf5.array(file, name), rows) for name in ("observations", "actions")
    )
    ended = terminals = arrays.flags("terminals", hdf5.array(file, "terminals"), rows)
    if hdf5.has(file, "episode_terminals"):
        ended = arrays.flags("episode_terminals", hdf5.array(file, "episode_terminals"), rows)
    notes = []
    if stray := np.count_nonzero(terminals & ~ended):
        notes.append(f"Ignored {stray:,} terminal flags that are not on an episode's last row.")
    if hdf5.has(file, "discrete_action"):
        actions = _typed(actions, discrete=bool(hdf5.array(file, "discrete_action").any()))

    columns = {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "terminations": terminals & ended,
        "truncations": ended,
    }
    if not hdf5.has(file, "version"):
        notes.append("The file is from d3rlpy 1.0 or older, so each reward moved one row up.")
        # In that layout an episode's last row holds only what its last action led to.
        acted = np.flatnonzero(~ended[:-1])
        if not len(acted):
            raise InputError(
                "every episode has one row, so no action has a result. Check the file."
            )
        columns = {name: column[acted + 1] for name, column in columns.items()}
        columns |= {
            "next_observations": columns["observations"],
            "observations": observations[acted],
            "actions": actions[acted],
        }
    return Log(columns, tuple(notes))


def _typed(actions: np.ndarray, *, discrete: bool) -> np.ndarray:
    if discrete:
        arrays.refuse_rows("actions", actions, actions % 1 != 0, "not a discrete action")
    return actions.astype(np.int64 if discrete else np.float32)
