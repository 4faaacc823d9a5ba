"""The little that is asked of objects which need not be Gymnasium's own."""

from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

GymEnv = gym.Env | VectorEnv


class Wrapping(Protocol):
    """Messages name the class of its innermost object."""

    @property
    def unwrapped(self) -> object: ...


class Steppable(Wrapping, Protocol):
    """A Gymnasium environment, single or vector, or an adapter's open simulator."""

    def reset(self, *arguments: Any, **keywords: Any) -> object: ...

    def step(self, action: Any, /) -> object: ...


class Renderer(Wrapping, Protocol):
    """Draws frames, which are checked by whoever asks for them."""

    def render(self) -> object: ...


class Shaped(Protocol):
    """An array, or only the description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...
