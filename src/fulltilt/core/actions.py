"""Action spaces, and the maps between their units and an algorithm's, for NumPy or JAX arrays."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from gymnasium import spaces

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import flat_tuple, tuples

# Networks with an output for each combination of discrete values take no more than this many.
MOST_CHOICES = 10_000


@dataclass(frozen=True)
class ActionSpec:
    """An action space, and the map between its units and an algorithm's.

    Algorithms act with flat vectors in [-1, 1], or with indices that count from 0.
    `low` and `high` are inclusive, and None where a continuous action has no bound.
    """

    kind: Literal["continuous", "discrete", "multi-discrete"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]
    # For a table: what it calls each choice of each discrete value, and the columns' names. A
    # label that is a number is the action in the environment's units. For text, its index is.
    labels: tuple[tuple[str | float, ...], ...] = ()
    columns: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, space: spaces.Space) -> Self:
        dtype = str(space.dtype)
        match space:
            case spaces.Box() if np.issubdtype(dtype, np.floating):
                # Some environments write "no bound" as the largest float32.
                low, high = (
                    tuple(bound if abs(bound) < 1e30 else None for bound in flat_tuple(bounds))
                    for bounds in (space.low, space.high)
                )
                return cls("continuous", space.shape, dtype, low, high)
            case spaces.Discrete():
                last = int(space.start) + int(space.n) - 1
                return cls("discrete", (), dtype, flat_tuple(space.start), (last,))
            case spaces.MultiDiscrete():
                high = flat_tuple(space.start + space.nvec - 1)
                return cls("multi-discrete", space.shape, dtype, flat_tuple(space.start), high)
        raise InputError(
            f"The action space {space} is not supported. Wrap the environment to take a Box of "
            "floats, a Discrete or a MultiDiscrete."
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        spec = cls(**{name: tuples(value) for name, value in data.items()})
        rebuilt, labelled = cls.of(spec.space()), tuple(map(len, spec.labels))
        same = (rebuilt.kind, rebuilt.shape) == (spec.kind, spec.shape)
        if not same or (labelled and labelled != spec.counts):
            raise ValueError("its actions contradict themselves")
        return spec

    @property
    def size(self) -> int:
        """The number of values in one action."""
        return len(self.low)

    @property
    def width(self) -> int:
        """The length of an action as features, or of the logits that choose it."""
        return self.size if self.kind == "continuous" else sum(self.counts)

    @property
    def bounded(self) -> bool:
        return None not in self.low + self.high

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of choices for each value of a discrete action."""
        return flat_tuple(np.array(self.high, int) - np.array(self.low, int) + 1)

    @property
    def choices(self) -> int:
        """The number of discrete actions, counting each combination of values as one."""
        if math.prod(self.counts) > MOST_CHOICES:
            raise InputError(
                f"There are {self}, and the limit is {MOST_CHOICES:,} combinations. Group rare "
                "actions together, or treat them as continuous."
            )
        return math.prod(self.counts)

    def to_choice(self, action: Any) -> Any:
        """Discrete actions as single indices, with the last value varying fastest."""
        if self.kind == "discrete":
            return action
        return sum(action[..., i] * stride for i, stride in enumerate(self._strides))

    def from_choice(self, choice: Any) -> Any:
        """The inverse of `to_choice`."""
        if self.kind == "discrete":
            return choice
        values = [choice // s % n for s, n in zip(self._strides, self.counts, strict=True)]
        return choice.__array_namespace__().stack(values, axis=-1)

    @property
    def has_text(self) -> bool:
        return any(isinstance(labels[0], str) for labels in self.labels)

    def labelled(self, action: np.ndarray) -> np.ndarray:
        """Like `to_env`, but with text where the log held text."""
        if not self.has_text:
            return self.to_env(action)
        indices = action.reshape(-1, self.size).T
        named = [np.array(x, object)[i] for x, i in zip(self.labels, indices, strict=True)]
        return np.stack(named, axis=-1).reshape(-1, *self.shape)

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
        xp = np if on_host else action.__array_namespace__()
        if self.labels:
            columns = [xp.asarray(values)[flat[:, i]] for i, values in enumerate(self.values)]
            flat = xp.stack(columns, axis=-1)
        elif self.kind == "continuous":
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
        if self.labels:
            found = [np.searchsorted(values, flat[:, i]) for i, values in enumerate(self.values)]
            flat = np.stack(found, axis=-1)
        elif self.kind == "continuous":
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
    def values(self) -> list[np.ndarray]:
        """For each discrete value, its choices in the environment's units, in rising order."""
        if not self.labels:
            return [
                low + np.arange(n) for low, n in zip(self.bounds[0][0], self.counts, strict=True)
            ]
        return [np.arange(len(x)) if isinstance(x[0], str) else np.array(x) for x in self.labels]

    @property
    def _strides(self) -> list[int]:
        return [math.prod(self.counts[i + 1 :]) for i in range(self.size)]

    @functools.cached_property
    def _scaled(self) -> bool:
        return bool(self._scale[0].any() or (self._scale[1] != 1).any())

    @functools.cached_property
    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.bounds
        bounded = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        return np.asarray((high + low) / 2, "float32"), np.asarray((high - low) / 2, "float32")
