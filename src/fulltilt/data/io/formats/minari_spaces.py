"""Spaces as Minari writes them: strings of JSON inside its metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import MALFORMED, InputError
from fulltilt.core.spaces import ObservationSpec
from fulltilt.data.io import limits
from fulltilt.system.json_values import Json


def declared(
    folder: Path, attributes: Mapping[str, Any]
) -> tuple[ObservationSpec | None, ActionSpec | None]:
    """The spaces in `metadata.json` or, before Minari 0.5, in the HDF5 file's attributes."""
    path = folder / "metadata.json"
    try:
        metadata = attributes
        if path.is_file():
            limits.require(path.stat().st_size, limits.JSON_LINE_BYTES, "bytes of metadata", "")
            metadata = json.loads(path.read_bytes())
        observation_json, action_json = (
            metadata.get(f"{name}_space") for name in ("observation", "action")
        )
        return (
            ObservationSpec.of(_space(json.loads(observation_json), 0))
            if observation_json
            else None,
            ActionSpec.of(_space(json.loads(action_json), 0)) if action_json else None,
        )
    except InputError:
        raise
    except MALFORMED as e:
        raise InputError(f"its metadata is damaged ({e!r}). Save or download it again.") from e


def _space(data: dict[str, Any], depth: int) -> spaces.Space:
    limits.require_shallow(depth)
    match data["type"]:
        case "Box":
            dtype = np.dtype(data["dtype"]).type
            low, high = (np.array(data[k], dtype).reshape(data["shape"]) for k in ("low", "high"))
            return spaces.Box(low, high, dtype=dtype)
        case "Discrete":
            return spaces.Discrete(data["n"], start=data.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Text":
            return spaces.Text(1)
        case "Dict":
            return spaces.Dict({k: _space(v, depth + 1) for k, v in data["subspaces"].items()})
        case "Tuple":
            return spaces.Tuple([_space(item, depth + 1) for item in data["subspaces"]])
    raise InputError(
        f"it has a space of type {data['type']}, which fulltilt cannot learn from. Load it with "
        "Minari, and give the numbers to Dataset.from_arrays."
    )


def described(space: spaces.Space) -> dict[str, Json]:
    """A space as the JSON object that Minari stores."""
    data: dict[str, Json]
    match space:
        case spaces.Box():
            data = {"shape": space.shape, "low": space.low.tolist(), "high": space.high.tolist()}
        case spaces.Discrete():
            data = {"n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            data = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.MultiBinary():
            data = {"n": np.array(space.n).tolist()}
        case spaces.Dict():
            return {"type": "Dict", "subspaces": {k: described(v) for k, v in space.items()}}
        case _:
            assert isinstance(space, spaces.Tuple)
            return {"type": "Tuple", "subspaces": [described(item) for item in space]}
    return {"type": type(space).__name__, "dtype": str(space.dtype), **data}
