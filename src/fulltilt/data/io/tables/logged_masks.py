"""A table's action masks: a list in each cell, or a column for each action."""

import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.step_spec import ACTION_MASK
from fulltilt.data import column_mapping
from fulltilt.data.column_mapping import listed
from fulltilt.data.raw_log import RawLog


def add(log: RawLog, before: np.ndarray, after: np.ndarray | None, names: list[str]) -> None:
    """Puts the masks in the log's infos. `names` is the column that each value comes from."""
    spec: ActionSpec | None = log.action_spec
    if spec and spec.has_text:
        order = column_mapping.by_label(names, spec.labels)
        if order is None:
            log.unusable_masks = (
                f"The actions are text, so nothing says which of them each value of "
                f"{listed(list(dict.fromkeys(names)))} is for. Give each action a column of its "
                f"own, such as {ACTION_MASK}_{spec.labels[0][0]}."
            )
            return
        before, after = before[:, order], None if after is None else after[:, order]
    log.infos = {ACTION_MASK: _compact(before)}
    log.next_infos = None if after is None else {ACTION_MASK: _compact(after)}


def _compact(masks: np.ndarray) -> np.ndarray:
    """The masks as bytes, unless some value is wrong. A blank mask allows nothing."""
    masks[np.isnan(masks).all(1)] = 0
    return masks.astype(np.uint8) if ((masks == 0) | (masks == 1)).all() else masks
