"""Whatever the user gave as an environment, as one thing that can make simulators."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from fulltilt.core import memory
from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec
from fulltilt.envs import atari, registry
from fulltilt.envs.jax_env import JaxEnv, JaxSimulators
from fulltilt.envs.simulators import EnvList, Simulators
from fulltilt.envs.twins import twin_of
from fulltilt.envs.vector import Vector, autoreset_mode
from fulltilt.envs.workers.worker import Recipe

_KINDS = (gym.Env, VectorEnv, JaxEnv, atari.Game)


class Environment:
    """An id, a function that makes an environment, or an environment itself.

    It closes the environments that it made, and never one that it was handed.
    """

    def __init__(self, source: Any, rules: atari.Rules | None = None) -> None:
        self._make: Callable[[], Any] | None = None
        if isinstance(source, str) and atari.names_a_game(source):
            self._make = functools.partial(atari.Game, source, rules or atari.Rules())
        elif isinstance(source, str):
            self._make = functools.partial(registry.make, source)
        elif callable(source) and not isinstance(source, _KINDS):
            self._make = source
        self._made: list[Any] = []
        self._first = self._new() if self._make else source
        self.in_use = False
        first = self._first
        if not isinstance(first, _KINDS):
            raise InputError(
                f"A {type(first).__name__} is not an environment. Give an id such as "
                "'CartPole-v1', a Gymnasium environment, a JaxEnv, or a function that makes one."
            )
        self.game = first if isinstance(first, atari.Game) else None
        self.id = source if isinstance(source, str) else None
        spec = getattr(first, "spec", None)
        self.name: str = self.id or (
            spec.id if spec else type(getattr(first, "unwrapped", first)).__name__
        )
        self.time_limit: int | None = getattr(spec or first, "max_episode_steps", None)
        # The number of copies, where it is not ours to choose.
        self.count: int | None = None
        if isinstance(first, VectorEnv):
            autoreset_mode(first)
            self.count, spaces = first.num_envs, "single_{}_space"
        else:
            self.count = None if self._make or isinstance(first, JaxEnv) else 1
            spaces = "{}_space"
        self.spec = spec
        self.spaces = [getattr(first, spaces.format(name)) for name in ("observation", "action")]
        self.observations = ObservationSpec.of(self.spaces[0])
        self.actions = ActionSpec.of(self.spaces[1])

    @property
    def has_copies(self) -> bool:
        """Whether each call of `simulators` gives environments of its own."""
        return self._make is not None or isinstance(self._first, JaxEnv)

    @property
    def cheap_to_copy(self) -> bool:
        """A function may start a heavy simulator, so it is called no more than it must be."""
        return self.id is not None or isinstance(self._first, JaxEnv)

    def attribute(self, name: str) -> Any:
        """From the outermost wrapper that has it, and None if none does."""
        env = self._first
        if isinstance(env, gym.Env):
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        return getattr(env, name, None)

    @property
    def test_sets(self) -> int:
        """How many sets of dynamics it has beside those for training."""
        in_training = isinstance(self._first, gym.Env) and self.attribute("test_set") == 0
        return len(self.attribute("test_sets") or ()) if in_training else 0

    @contextlib.contextmanager
    def on_test_set(self, number: int) -> Iterator[None]:
        """For the episodes that begin meanwhile, in the copies made so far. 0 changes nothing."""
        envs = (self._made or [self._first]) if number else []
        try:
            for env in envs:
                env.set_wrapper_attr("test_set", number)
            yield
        finally:
            for env in envs:
                env.set_wrapper_attr("test_set", 0)

    def compiled(self, twin: bool) -> JaxEnv | None:
        if isinstance(self._first, JaxEnv):
            return self._first
        return twin_of(self._first) if twin and self.id and not self.game else None

    def simulators(self, count: int) -> Simulators:
        if self.game:
            return atari.Emulators(self.game, count)
        if isinstance(self._first, JaxEnv):
            return JaxSimulators(self._first, count)
        if isinstance(self._first, VectorEnv):
            return Vector(self._take(), self.observations)
        return EnvList(memory.copies(self._take, self.count or count), self.observations)

    def recipe(self) -> Recipe | None:
        """How a worker makes copies, if it can."""
        if self.game:
            return Recipe(self.game, self.observations, self.actions)
        if self._make is None or not isinstance(self._first, gym.Env):
            return None
        make = registry.portable(self.spec) if self.id and self.spec else self._make
        return Recipe(make, self.observations, self.actions)

    def close(self) -> None:
        for env in self._made:
            if isinstance(env, gym.Env | VectorEnv):
                env.close()

    def _take(self) -> Any:
        if self.in_use and self._make:
            return self._new()
        self.in_use = True
        return self._first

    def _new(self) -> Any:
        assert self._make is not None
        env = self._make()
        if any(getattr(env, "unwrapped", env) is getattr(e, "unwrapped", e) for e in self._made):
            raise InputError(
                "The function returned the same environment twice. Make a new one on each call, "
                "or pass the environment itself."
            )
        self._made.append(env)
        return env
