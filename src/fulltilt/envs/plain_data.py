"""Plain data as JSON, such that it comes back with the same types and the same bits."""

import base64
from typing import Any

import numpy as np

_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}
_ARRAY_KINDS = "biuf"


def to_json(value: object) -> object:
    """Each container or array becomes a dict that names its type. Other objects raise TypeError."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _ARRAY_KINDS:
        shape = value.shape if isinstance(value, np.ndarray) else None
        content = base64.b64encode(value.tobytes()).decode()
        return {"type": "array", "dtype": value.dtype.str, "shape": shape, "bytes": content}
    if type(value) is dict:
        return {"type": "dict", "items": [[to_json(k), to_json(v)] for k, v in value.items()]}
    if isinstance(value, list | tuple | set) and type(value) in _CONTAINERS.values():
        return {"type": type(value).__name__, "items": [to_json(item) for item in value]}
    raise TypeError(f"a {type(value).__name__} is not plain data")


def from_json(data: Any) -> Any:
    """The inverse of `to_json`."""
    if not isinstance(data, dict):
        return data
    if data["type"] == "dict":
        return {from_json(key): from_json(value) for key, value in data["items"]}
    if data["type"] != "array":
        return _CONTAINERS[data["type"]](map(from_json, data["items"]))
    if np.dtype(data["dtype"]).kind not in _ARRAY_KINDS:
        raise ValueError(f"an array of {data['dtype']} is not plain data")
    array = np.frombuffer(base64.b64decode(data["bytes"]), data["dtype"]).copy()
    return array[0] if data["shape"] is None else array.reshape(data["shape"])
