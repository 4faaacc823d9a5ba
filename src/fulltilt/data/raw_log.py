"""`RawLog`, the unchecked rows that every reader returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec

UNUSABLE_PROBABILITIES = (
    "Left out the logged probabilities, as some steps do not have exactly one finite value."
)


def _counted_from_zero(row: int) -> str:
    return f"row {row:,} (counting from 0)"


@dataclass(kw_only=True)
class RawLog:
    """Rows in order, episode after episode, not yet checked. Specs that are None are inferred."""

    format: str = "arrays"
    observations: Any
    actions: Any
    rewards: Any
    terminations: Any
    truncations: Any = None
    next_observations: Any = None
    # The mask of rows that hold only a final observation. Their other values are fillers.
    finals: np.ndarray | None = None
    log_probabilities: ArrayLike | None = None
    # For each key, the `info` that came with each row's observation, and with its next one.
    infos: Any = None
    next_infos: Any = None
    # Why the reader could not put the action masks that it found in `infos`.
    unusable_masks: str | None = None
    # Says in words where a row is in the source.
    place: Callable[[int], str] = _counted_from_zero
    observation_spec: ObservationSpec | None = None
    action_spec: ActionSpec | None = None
    # Whether `terminations` is a lone `done` flag, which may mark time limits too.
    ambiguous_done: bool = False
    # Whether the log has no done flags, so that every episode was taken to be truncated.
    no_done_flags: bool = False
    # The truncations at which rows are missing. The episode went on, so these never terminate.
    cuts: np.ndarray | None = None
    # For each row, the steps of its episode that came before the last cut, or were skipped.
    earlier_steps: np.ndarray | None = None
    # Every guess that was made.
    notes: list[str] = field(default_factory=list)
    # Signs that the rows do not mean what they were taken to mean.
    warnings: list[str] = field(default_factory=list)
    # The names of the columns, where the arrays came from data frames.
    observation_columns: tuple[tuple[str, int], ...] = ()
    action_columns: tuple[str, ...] = ()
