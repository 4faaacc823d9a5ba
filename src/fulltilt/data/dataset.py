"""`Dataset`, the transitions that offline algorithms learn from."""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.figures import figure
from fulltilt.core.spaces import ObservationSpec
from fulltilt.data import alignment, episodes, frames, masks, storage
from fulltilt.data.io.options import ReadOptions
from fulltilt.data.raw_log import RawLog
from fulltilt.data.transitions import transitions


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """An offline dataset: a row for each transition, in the environment's own units.

    Episodes follow one another, and each ends in a termination or a truncation. Make a dataset
    with `Dataset.from_arrays` or `Dataset.load`.

    Example:
        >>> data = ft.Dataset.load("log.csv")
        >>> run = ft.train(ft.IQL(), data, steps=100_000)
    """

    observations: Any
    # An action that was logged as text is its index in `action_spec.labels`. Those of a Dict or
    # Tuple are flat, and `action_spec.nested` takes them apart.
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    next_observations: Any
    # The return of each episode. It counts a last reward even if its step was dropped.
    episode_returns: np.ndarray
    observation_spec: ObservationSpec
    action_spec: ActionSpec
    # The log probability of each action under the behaviour policy.
    log_probabilities: np.ndarray | None = None
    format: str = "arrays"
    # What the reader had to assume.
    notes: tuple[str, ...] = ()
    # The arguments of `load` that give this dataset, if any do.
    path: Path | None = None
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Signs that the log was not read as it was meant. Training and `inspect` show them.
    warnings: tuple[str, ...] = ()
    # For each key of `info` that was kept: what came with the observation, and with the next one.
    infos: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    next_infos: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # The action masks that were found in the observations or in the infos.
    _masks: masks.Masks | masks.Unusable | None = None

    @classmethod
    def from_arrays(
        cls,
        *,
        observations: Any,
        actions: ArrayLike | Mapping[str, Any],
        rewards: ArrayLike,
        terminations: ArrayLike,
        truncations: ArrayLike | None = None,
        next_observations: Any = None,
        log_probabilities: ArrayLike | None = None,
        infos: Mapping[str, ArrayLike] | None = None,
        next_infos: Mapping[str, ArrayLike] | None = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
    ) -> Self:
        """Builds a dataset from arrays with a row for each step, in order.

        The names of a data frame's columns are kept, and the trained policy reads frames by them.

        Args:
            observations: An array, a dict or tuple of arrays, or a data frame.
            actions: The action taken at each observation, as an array or a data frame. For a Dict
                or Tuple of actions, a dict or tuple with an array for each part.
            rewards: The reward that resulted from each action.
            terminations: Whether each action ended its episode, so that no reward can follow.
            truncations: Whether the episode was cut short there, as by a time limit.
            next_observations: What each step led to. By default that is the following row, so the
                last step of a truncated episode is dropped.
            log_probabilities: The log probability of each action under the behaviour policy.
            infos: For each key of `info`, the values that came with the observations. The key
                `action_mask`, here or in the observations, holds the allowed actions.
            next_infos: The values that came with the next observations. By default they are the
                following row's, and an episode's last step, if it is kept, repeats its own.
            observation_space: By default it is inferred, and `uint8` means pixels.
            action_space: By default integers are discrete, and floats are continuous and bounded
                by the range that they cover.

        Example:
            >>> data = ft.Dataset.from_arrays(
            ...     observations=[[0.0], [0.5], [1.0]],
            ...     actions=[0, 1, 0],
            ...     rewards=[0.0, 0.0, 1.0],
            ...     terminations=[False, False, True],
            ...     infos={"action_mask": [[1, 0], [1, 1], [1, 0]]},
            ... )
        """
        warnings = frames.row_warnings(
            {
                "observations": observations,
                "actions": actions,
                "rewards": rewards,
                "terminations": terminations,
                "truncations": truncations,
                "next_observations": next_observations,
                "log_probabilities": log_probabilities,
                "infos": infos,
                "next_infos": next_infos,
            }
        )
        columns: frames.Columns = ()
        # A nested space takes each of its parts from a frame by name already.
        if not isinstance(observation_space, gym.spaces.Dict | gym.spaces.Tuple):
            observations, columns = frames.as_array("observations", observations)
            order = [name for name, _ in columns]
            next_observations, _ = frames.as_array("next_observations", next_observations, order)
        actions, action_columns = frames.as_array("actions", actions)
        log = RawLog(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminations=terminations,
            truncations=truncations,
            next_observations=next_observations,
            log_probabilities=log_probabilities,
            infos=infos,
            next_infos=next_infos,
            warnings=warnings,
            observation_columns=columns,
            action_columns=tuple(name for name, _ in action_columns),
        )
        if observation_space is not None:
            log.observation_spec = ObservationSpec.of(observation_space)
        if action_space is not None:
            log.action_spec = ActionSpec.of(action_space)
        return cls._of(log)

    @classmethod
    def load(cls, path: Any, **reading: object) -> Self:
        """Reads a dataset, whose format is recognised by its content. Nothing in a file is run.

        Args:
            path: A file, a folder or a Minari id. Or a table of pandas, polars or Arrow, or a dict
                of columns.
            **reading: How to read it: the flags of `fulltilt inspect --help`, as keywords.

        Example:
            >>> data = ft.Dataset.load("log.csv", reward_column="profit", endings="terminated")
            >>> data = ft.Dataset.load(frame, reward="-abs(level - 50)", fill_missing="previous")
        """
        from fulltilt.data.io import detect

        options, is_path = ReadOptions.of(reading), isinstance(path, str | os.PathLike)
        if not (is_path or frames.is_table(path) or isinstance(path, Mapping)):
            raise InputError(
                f"Dataset.load takes a path or a table, not a {type(path).__name__}. Collect a "
                "lazy frame first, and give arrays to Dataset.from_arrays."
            )
        name = path if is_path else "The table"
        try:
            found = detect.locate(path) if is_path else None
            log = detect.read(found, options) if found else detect.read_frame(path, options)
            fields = transitions(log, options)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        except MemoryError as error:
            raise InputError(f"{name}: memory ran out. Use fewer episodes.") from error
        return cls(**fields, path=found and found.resolve(), reading=options.given())

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self):,} transitions, {len(self.episode_returns):,} episodes, "
            f"mean return {figure(self.episode_returns.mean())})"
        )

    @property
    def has_action_masks(self) -> bool:
        """Whether the log says which actions were allowed at each step.

        Example:
            >>> ft.Dataset.load("log.csv").has_action_masks
        """
        return self._masks is not None

    def split(self, share: float, *, seed: int = 0) -> tuple[Self, Self]:
        """Splits the episodes at random into two datasets. A single episode is split by time.

        Args:
            share: The fraction of the episodes that goes to the second dataset.
            seed: Decides which episodes those are.

        Example:
            >>> training, held_out = data.split(0.2)
        """
        sizes = episodes.lengths(self._ended)
        if len(self) < 2 or not 0 < share < 1:
            raise InputError("A split needs two transitions or more, and a share between 0 and 1.")
        count = len(sizes) if len(sizes) > 1 else len(self)
        held_out = np.arange(count) >= count - np.clip(round(share * count), 1, count - 1)
        if len(sizes) > 1:
            held_out = np.repeat(np.random.default_rng(seed).permutation(held_out), sizes)
        return self._subset(np.flatnonzero(~held_out)), self._subset(np.flatnonzero(held_out))

    def checksum(self) -> int:
        """A CRC-32 of the transitions, by which a resumed run recognises the data it started on.

        It covers infos that were given as arrays. It leaves out those read from a file, since runs
        of earlier releases recorded that file's checksum without them.

        Example:
            >>> ft.Dataset.load("log.csv").checksum() == ft.Dataset.load("log.parquet").checksum()
        """
        split = self.observation_spec.split
        columns = [*split(self.observations), *split(self.next_observations)]
        columns += [self.actions, self.rewards, self.terminations, self.truncations]
        if self.format == "arrays":
            for key in sorted(self.infos):
                name = np.frombuffer(key.encode(), np.uint8)
                columns += [name, self.infos[key], self.next_infos[key]]
        checksum = 0
        for array in columns:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum

    @classmethod
    def _of(cls, log: RawLog) -> Self:
        return cls(**transitions(log, ReadOptions()))

    @property
    def _ended(self) -> np.ndarray:
        """Whether each transition is the last of its episode."""
        return self.terminations | self.truncations

    def _require_usable_masks(self) -> masks.Masks | None:
        """The action masks, if there are any, or an error that says what is wrong with them."""
        if isinstance(self._masks, masks.Unusable):
            raise InputError(f"{self._masks.reason} Or train with --no-action-masks.")
        return self._masks

    def _aligned(self, observations: ObservationSpec, actions: ActionSpec) -> Self:
        """The same data in the spaces of a trained policy."""
        before, after = (
            alignment.observations(values, self.observation_spec, observations)
            for values in (self.observations, self.next_observations)
        )
        taken, allowed = alignment.actions(self.actions, self.action_spec, actions), self._masks
        if isinstance(allowed, masks.Masks):
            allowed = masks.Masks(*(alignment.masks(x, self.action_spec, actions) for x in allowed))
        return dataclasses.replace(
            self,
            observations=before,
            next_observations=after,
            actions=taken,
            _masks=allowed,
            observation_spec=observations,
            action_spec=actions,
        )

    def _subset(self, rows: np.ndarray) -> Self:
        """A copy of these rows, whose last ends an episode."""
        spec, log_probabilities = self.observation_spec, self.log_probabilities
        before, after = (
            spec.join(tuple(storage.take(part, rows) for part in spec.split(values)))
            for values in (self.observations, self.next_observations)
        )
        ended = self._ended[rows]
        ended[-1] = True
        return dataclasses.replace(
            self,
            observations=before,
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            terminations=self.terminations[rows],
            truncations=ended & ~self.terminations[rows],
            next_observations=after,
            episode_returns=episodes.returns(self.rewards[rows], ended),
            log_probabilities=None if log_probabilities is None else log_probabilities[rows],
            infos={key: storage.take(values, rows) for key, values in self.infos.items()},
            next_infos={key: storage.take(values, rows) for key, values in self.next_infos.items()},
            _masks=self._masks.take(rows) if isinstance(self._masks, masks.Masks) else self._masks,
            path=None,
        )
