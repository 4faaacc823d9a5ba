"""Logged transitions."""

import dataclasses
import os
import zlib
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ActionSpec, ObservationSpec
from fulltilt.data import arrays


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A row for each transition, in the environment's own units, episode after episode.

    Make one with `Dataset.from_arrays` or `Dataset.load`.
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    next_observations: Any
    # These count a last reward too when its step could not be kept as a transition.
    episode_returns: np.ndarray
    observation_spec: ObservationSpec
    action_spec: ActionSpec
    # What the reader had to assume.
    notes: tuple[str, ...] = ()
    path: Path | None = None

    @classmethod
    def from_arrays(
        cls,
        *,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminations: ArrayLike,
        truncations: ArrayLike | None = None,
        next_observations: Any = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> Self:
        """Steps in order, where `rewards[t]` and the two flags result from `actions[t]`.

        Without `next_observations` each step leads to the following row, so the last step of an
        episode that did not terminate is dropped. Without `action_space`, integers are discrete
        actions and floats are continuous ones, bounded by the range that they cover.
        """
        if observation_space is None:
            observation_space = arrays.observation_space_of(observations)
        if action_space is None:
            action_space = arrays.action_space_of(arrays.numeric("actions", actions))
        return cls.from_specs(
            ObservationSpec.of(observation_space),
            ActionSpec.of(action_space),
            observations,
            actions,
            rewards,
            terminations,
            truncations,
            next_observations,
        )

    @classmethod
    def from_specs(
        cls,
        spec: ObservationSpec,
        action_spec: ActionSpec,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminations: ArrayLike,
        truncations: ArrayLike | None,
        next_observations: Any,
    ) -> Self:
        """`from_arrays` for the package's own use, where the spaces are already described."""
        reward = arrays.column("rewards", rewards).astype(np.float32)
        rows = len(reward)
        action = arrays.actions_within(arrays.numeric("actions", actions, rows), action_spec)
        seen = arrays.observation_parts("observations", observations, spec, rows)
        terminated = arrays.flags("terminations", terminations, rows)
        ended = terminated.copy()
        if truncations is not None:
            ended |= arrays.flags("truncations", truncations, rows)
        ended[-1] = True
        starts = np.flatnonzero(np.roll(ended, 1))
        returns = np.add.reduceat(reward.astype(np.float64), starts)

        if next_observations is None:
            kept = np.flatnonzero(terminated | ~ended)
            if not len(kept):
                raise InputError(
                    "Every episode is one step long and truncated, so no step has a known result. "
                    "Give next_observations."
                )
            # A terminated step needs no successor, so its own observation stands in.
            next_seen = tuple(part[kept + ~ended[kept]] for part in seen)
            ended = (ended | np.roll(ended & ~terminated, -1))[kept]
        else:
            kept = np.arange(rows)
            next_seen = arrays.observation_parts("next_observations", next_observations, spec, rows)
            next_seen = tuple(part.copy() for part in next_seen)
        return cls(
            spec.join(tuple(part[kept] for part in seen)),
            action[kept],
            reward[kept],
            terminated[kept],
            ended & ~terminated[kept],
            spec.join(next_seen),
            returns,
            spec,
            action_spec,
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file, whose format is recognised by its content. Nothing in it is ever run."""
        from fulltilt.data.readers import read

        path = Path(path).expanduser()
        try:
            log = read(path)
            dataset = cls.from_arrays(**log.arrays)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        return dataclasses.replace(dataset, notes=log.notes, path=path.resolve())

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self):,} transitions, {len(self.episode_returns):,} episodes, "
            f"mean return {self.episode_returns.mean():,.1f})"
        )

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each encoded feature."""
        spec = self.observation_spec
        parts, piece = spec.split(self.observations), max(1, 4_000_000 // spec.size)
        # Sums are taken about the first row, which keeps a constant column's spread at exactly 0.
        origin = spec.encode(tuple(part[:1] for part in parts)).astype(np.float64)
        total, squares = np.zeros(spec.size), np.zeros(spec.size)
        for start in range(0, len(self), piece):
            offsets = spec.encode(tuple(part[start : start + piece] for part in parts)) - origin
            total += offsets.sum(0)
            squares += (offsets**2).sum(0)
        variance = np.maximum(squares / len(self) - (total / len(self)) ** 2, 0)
        return (origin[0] + total / len(self)).astype("float32"), np.sqrt(variance).astype(
            "float32"
        )

    def checksum(self) -> int:
        """Tells a resumed run whether it was given the data that it started on."""
        split, checksum = self.observation_spec.split, 0
        columns = (self.actions, self.rewards, self.terminations, self.truncations)
        for array in (*split(self.observations), *split(self.next_observations), *columns):
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum
