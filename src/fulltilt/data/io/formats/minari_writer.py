"""Writes a dataset that Minari loads: HDF5, with images compressed losslessly."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces

from fulltilt.data.io.formats import minari_spaces
from fulltilt.data.io.formats.minari import HDF5_NAME, LOG_PROBABILITY

# The first release that knows `jpeg_encoding`. Minari refuses a version that it has not heard of.
_MINARI_VERSION = "0.5.3"


class MinariWriter:
    """Writes a Minari folder, episode by episode. Call `finish`, and then `close`."""

    def __init__(
        self, folder: Path, observation_space: spaces.Space, action_space: spaces.Space
    ) -> None:
        self._folder, self._spaces = folder / "data", (observation_space, action_space)
        self._folder.mkdir(parents=True)
        self._file = h5py.File(self._folder / HDF5_NAME, "w", track_order=True)
        self.episodes = self.steps = 0

    def add(
        self,
        seed: int,
        observations: Any,
        actions: Any,
        log_probabilities: np.ndarray | None,
        infos: Mapping[str, np.ndarray] | None = None,
        **columns: np.ndarray,
    ) -> None:
        """Appends one episode.

        Args:
            seed: The seed of its reset.
            observations: Nested as the space is, with a row for each step and a final one.
            actions: Nested as the space is, with a row for each step.
            log_probabilities: The log probability of each action, if known.
            infos: For each key, the value that came with each observation.
            **columns: The rewards, terminations and truncations of each step.
        """
        group, steps = self._file.create_group(f"episode_{self.episodes}"), len(columns["rewards"])
        group.attrs.update(id=self.episodes, seed=seed, total_steps=steps)
        _store(group, "observations", observations, self._spaces[0])
        _store(group, "actions", actions, self._spaces[1])
        group.update(columns)
        for key, values in (infos or {}).items():
            group[f"infos/{key}"] = values
        if log_probabilities is not None:
            # The first row of an info belongs to the reset.
            group[f"infos/{LOG_PROBABILITY}"] = np.append(0.0, log_probabilities)
        self.episodes, self.steps = self.episodes + 1, self.steps + steps

    def finish(self, name: str, algorithm: str, env_spec: Any) -> None:
        """Writes the metadata, without which Minari does not load the folder."""
        self._file.flush()
        name = re.sub(r"[^\w-]", "_", name)
        observation_json, action_json = (
            json.dumps(minari_spaces.described(space)) for space in self._spaces
        )
        metadata = {
            "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
            "minari_version": _MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": self.episodes,
            "total_steps": self.steps,
            "dataset_size": round((self._folder / HDF5_NAME).stat().st_size / 1e6, 1),
            "observation_space": observation_json,
            "action_space": action_json,
            "algorithm_name": algorithm,
        }
        # An environment that was built from code has no description in JSON.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            metadata["env_spec"] = env_spec.to_json()
        (self._folder / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")

    def close(self) -> None:
        self._file.close()


def _store(group: h5py.Group, name: str, values: Any, space: spaces.Space) -> None:
    if isinstance(space, spaces.Dict):
        for key, inner in space.items():
            _store(group.require_group(name), key, values[key], inner)
    elif isinstance(space, spaces.Tuple):
        for index, inner in enumerate(space):
            _store(group.require_group(name), f"_index_{index}", values[index], inner)
    else:
        is_image = space.dtype == np.uint8 and values.ndim > 2
        compression = "gzip" if is_image else None
        group.create_dataset(name, data=values.astype(space.dtype), compression=compression)
