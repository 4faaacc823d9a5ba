"""Observation and action spaces, and the maps between their units and an algorithm's.

The maps take NumPy or JAX arrays alike, with any leading axes, so that acting on the host,
compiled training and a saved policy all share one definition.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from gymnasium import spaces

from fulltilt.core.errors import InputError

# An observation as it is stored: one array for each part of the space.
Parts = tuple[Any, ...]

_STORED_AS = {"real": "float32", "pixels": "uint8", "binary": "uint8", "discrete": "int32"}


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())


def _tuples(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@dataclass(frozen=True)
class Part:
    """One array of an observation. `path` leads to it through Dict and Tuple spaces."""

    path: tuple[str | int, ...]
    kind: Literal["real", "pixels", "binary", "discrete"]
    shape: tuple[int, ...]
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_STORED_AS[self.kind])

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def size(self) -> int:
        return sum(self.sizes) if self.kind == "discrete" else math.prod(self.shape)

    def flatten(self, array: Any) -> Any:
        return array.reshape(*array.shape[: array.ndim - len(self.shape)], math.prod(self.shape))

    def encode(self, array: Any) -> Any:
        flat = self.flatten(array)
        if self.kind == "discrete":
            owner = np.repeat(np.arange(len(self.sizes)), self.sizes)
            ranges = [
                start + np.arange(n) for start, n in zip(self.starts, self.sizes, strict=True)
            ]
            flat = flat[..., owner] == np.concatenate(ranges).reshape(
                (1,) * (flat.ndim - 1) + (-1,)
            )
        return flat.astype(np.float32) / 255 if self.kind == "pixels" else flat.astype(np.float32)

    def valid(self, array: Any) -> Any:
        """For each value, whether it is finite or, if discrete, in range."""
        if self.kind != "discrete":
            return array.__array_namespace__().isfinite(array)
        low = np.broadcast_to(np.reshape(self.starts, self.shape), array.shape)
        return (array >= low) & (array < low + np.reshape(self.sizes, self.shape))


def _parts(space: spaces.Space, path: tuple[str | int, ...]) -> list[Part]:
    match space:
        case spaces.Dict():
            return [part for key in sorted(space) for part in _parts(space[key], (*path, key))]
        case spaces.Tuple():
            return [part for i, item in enumerate(space) for part in _parts(item, (*path, i))]
        case spaces.Box():
            is_image = space.dtype == np.uint8 and space.high.max() == 255
            return [Part(path, "pixels" if is_image else "real", space.shape)]
        case spaces.MultiBinary():
            return [Part(path, "binary", tuple(map(int, space.shape)))]
        case spaces.Discrete():
            return [Part(path, "discrete", (), _flat(space.start), _flat(space.n))]
        case spaces.MultiDiscrete():
            return [Part(path, "discrete", space.shape, _flat(space.start), _flat(space.nvec))]
    raise InputError(
        f"Observations of type {type(space).__name__} are not supported. Wrap the environment to "
        "give a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


@dataclass(frozen=True)
class ObservationSpec:
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, space: spaces.Space) -> Self:
        return cls(tuple(_parts(space, ())))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(tuple(Part(**{k: _tuples(v) for k, v in p.items()}) for p in data["parts"]))

    @property
    def size(self) -> int:
        """The length of an encoded observation."""
        return sum(part.size for part in self.parts)

    def __str__(self) -> str:
        return ", ".join(f"{part.kind} {part.name} of shape {part.shape}" for part in self.parts)

    def empty(self, *leading: int) -> Parts:
        return tuple(np.zeros((*leading, *part.shape), part.dtype) for part in self.parts)

    def split(self, observation: Any) -> Parts:
        """The arrays of an observation that is nested as the environment nests it."""
        found = []
        for part in self.parts:
            value = observation
            for key in part.path:
                value = value[key]
            found.append(value)
        return tuple(found)

    def join(self, parts: Parts) -> Any:
        """The inverse of `split`."""

        def nest(items: list[tuple[tuple[str | int, ...], Any]]) -> Any:
            if not items[0][0]:
                return items[0][1]
            keys = dict.fromkeys(path[0] for path, _ in items)
            nested = {k: nest([(p[1:], v) for p, v in items if p[0] == k]) for k in keys}
            return tuple(nested.values()) if isinstance(items[0][0][0], int) else nested

        return nest([(part.path, value) for part, value in zip(self.parts, parts, strict=True)])

    def encode(self, parts: Parts) -> Any:
        """Flat float32 features: pixels in [0, 1], discrete values one-hot, the rest as it is."""
        encoded = [part.encode(array) for part, array in zip(self.parts, parts, strict=True)]
        return encoded[0].__array_namespace__().concat(encoded, axis=-1)


@dataclass(frozen=True)
class ActionSpec:
    """Algorithms act with flat vectors in [-1, 1], or with indices that count from 0.

    `low` and `high` are inclusive, and None where a continuous action has no bound.
    """

    kind: Literal["continuous", "discrete", "multi-discrete"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]

    @classmethod
    def of(cls, space: spaces.Space) -> Self:
        dtype = str(space.dtype)
        match space:
            case spaces.Box() if np.issubdtype(dtype, np.floating):
                # Some environments write "no bound" as the largest float32.
                low, high = (
                    tuple(bound if abs(bound) < 1e30 else None for bound in _flat(bounds))
                    for bounds in (space.low, space.high)
                )
                return cls("continuous", space.shape, dtype, low, high)
            case spaces.Discrete():
                last = int(space.start) + int(space.n) - 1
                return cls("discrete", (), dtype, _flat(space.start), (last,))
            case spaces.MultiDiscrete():
                high = _flat(space.start + space.nvec - 1)
                return cls("multi-discrete", space.shape, dtype, _flat(space.start), high)
        raise InputError(
            f"The action space {space} is not supported. Wrap the environment to take a Box of "
            "floats, a Discrete or a MultiDiscrete."
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{name: _tuples(value) for name, value in data.items()})

    @property
    def size(self) -> int:
        """The number of values in one action."""
        return len(self.low)

    @property
    def bounded(self) -> bool:
        return None not in self.low + self.high

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of choices for each value of a discrete action."""
        return _flat(np.array(self.high, int) - np.array(self.low, int) + 1)

    def __str__(self) -> str:
        if self.kind == "continuous":
            return f"continuous actions of shape {self.shape}"
        return f"{self.kind} actions with {' x '.join(map(str, self.counts))} choices"

    def space(self) -> spaces.Space:
        low, high = (bounds.reshape(self.shape) for bounds in self.bounds)
        dtype = np.dtype(self.dtype).type
        if self.kind == "continuous":
            return spaces.Box(low, high, dtype=dtype)
        if self.kind == "discrete":
            return spaces.Discrete(self.counts[0], start=int(low))
        return spaces.MultiDiscrete(np.reshape(self.counts, self.shape), start=low)

    def empty(self, *leading: int) -> np.ndarray:
        """Zero actions, as an algorithm sees them."""
        trailing = () if self.kind == "discrete" else (self.size,)
        return np.zeros((*leading, *trailing), "float32" if self.kind == "continuous" else "int32")

    def to_env(self, action: Any) -> Any:
        """A batch of actions in the environment's units, shape and dtype, within its bounds."""
        low, high = self.bounds
        on_host = isinstance(action, np.ndarray)
        flat = action[:, None] if self.kind == "discrete" else action
        if self.kind == "continuous":
            xp = np if on_host else action.__array_namespace__()
            flat = flat * self._scale[1] + self._scale[0] if self._scaled else flat
            flat = xp.minimum(xp.maximum(flat, low), high)
        else:
            flat = flat + low
        # A compiled environment works in 32 bits, whatever it declares.
        flat = flat.astype(self.dtype if on_host else action.dtype, copy=False)
        return flat if len(self.shape) == 1 else flat.reshape(-1, *self.shape)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """The inverse of `to_env`."""
        flat = action.reshape(-1, self.size)
        if self.kind == "continuous":
            centre, radius = self._scale
            flat = (flat - centre) / np.where(radius > 0, radius, 1)
        else:
            flat = flat - self.bounds[0]
        like = self.empty(0)
        return flat.astype(like.dtype).reshape(-1, *like.shape[1:])

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low = [-np.inf if bound is None else bound for bound in self.low]
        high = [np.inf if bound is None else bound for bound in self.high]
        return np.array([low], self.dtype), np.array([high], self.dtype)

    @functools.cached_property
    def _scaled(self) -> bool:
        return bool(self._scale[0].any() or (self._scale[1] != 1).any())

    @functools.cached_property
    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.bounds
        bounded = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        return np.asarray((high + low) / 2, "float32"), np.asarray((high - low) / 2, "float32")
