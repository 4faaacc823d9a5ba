"""The `info` of logged steps: checking what a caller gives, and choosing what a file keeps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.core.step_spec import ACTION_MASK
from fulltilt.data import arrays, frames
from fulltilt.data.column_mapping import listed
from fulltilt.data.raw_log import RawLog

# For each key, an array with a row for each step.
Infos = dict[str, np.ndarray]

# Few algorithms read a file's infos, so they must not make it much slower to load. They may take as
# many bytes as the observations do, or this many if that is more.
_FREE_BYTES = 256_000_000
MAX_FILE_KEYS = 16


def checked(infos: object, next_infos: object, rows: int) -> tuple[Infos, Infos | None]:
    """A caller's `infos` and `next_infos` as finite arrays with matching keys and shapes."""
    before = {} if infos is None else _as_arrays("infos", infos, rows)
    if next_infos is None:
        return before, None
    after = _as_arrays("next_infos", next_infos, rows)
    if before.keys() != after.keys():
        raise InputError(
            f"infos has the keys {sorted(before)}, but next_infos has {sorted(after)}. Give both "
            "the same keys."
        )
    for key, values in before.items():
        if values.shape != after[key].shape:
            raise InputError(
                f"infos[{key!r}] has shape {values.shape}, but next_infos[{key!r}] has "
                f"{after[key].shape}. Give both the same shape."
            )
    return before, after


def affordable(key_bytes: Mapping[str, int], observation_bytes: int) -> list[str]:
    """The keys of a file's infos that are cheap enough to load, chosen smallest first.

    Action masks are kept whatever they cost, since they change what is learned.
    """
    budget = max(_FREE_BYTES, observation_bytes)
    kept = [key for key in key_bytes if key.partition("/")[0] == ACTION_MASK]
    others = (key for key in key_bytes if key not in kept)
    for key in sorted(others, key=key_bytes.__getitem__)[:MAX_FILE_KEYS]:
        budget -= key_bytes[key]
        if budget >= 0:
            kept.append(key)
    return sorted(kept)


def report_left_out(keys: set[str], log: RawLog) -> None:
    """Notes these keys of a file's infos, which the log does not have."""
    if keys:
        log.notes.append(
            "Left out the infos that are too large, too many, or not numbers with a row for each "
            f"observation: {listed(sorted(keys))}."
        )
    if ACTION_MASK in keys:
        log.unusable_masks = (
            f"infos/{ACTION_MASK} is not an array of numbers with a row for each observation. "
            "Record the mask that comes with each one, also at the reset."
        )


def _as_arrays(name: str, given: Any, rows: int) -> Infos:
    keys = frames.names(given)
    if keys is None or not all(isinstance(key, str) for key in keys):
        raise InputError(
            f"{name} must map the name of each key to an array with a row for each step, such as "
            "{'action_mask': masks}. Stack the values of a list of dicts key by key."
        )
    return {key: arrays.numeric(f"{name}[{key!r}]", given[key], rows) for key in keys}
