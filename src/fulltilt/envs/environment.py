"""Whatever the user gave as an environment, as one thing that can make simulators."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.step_spec import InfoPart
from fulltilt.envs import registry, sharing
from fulltilt.envs.adapters import atari
from fulltilt.envs.adapters.vector import Vector, require_conventions
from fulltilt.envs.classic_control import twin_of
from fulltilt.envs.jax_env import JaxEnv, JaxSimulators
from fulltilt.envs.simulators import EnvList, Simulators
from fulltilt.envs.workers.worker import Recipe
from fulltilt.system import memory

_KINDS = (gym.Env, VectorEnv, JaxEnv, atari.Game)


class OneInstanceError(InputError):
    """A second copy of the environment could not be made while the first was open."""


class Environment:
    """An id, a function that makes an environment, or an environment itself.

    It closes the environments that it made, and never one that it was handed.
    """

    # The keys of `info` that the algorithm declares.
    info: tuple[InfoPart, ...] = ()

    def __init__(self, source: Any, rules: atari.Rules | None = None) -> None:
        self._make: Callable[[], Any] | None = None
        if isinstance(source, str) and atari.names_a_game(source):
            self._make = functools.partial(atari.Game, source, rules or atari.Rules())
        elif isinstance(source, str):
            self._make = functools.partial(registry.make, source)
        elif callable(source) and not isinstance(source, _KINDS):
            self._make = source
        self.source = source
        # What a function only wraps or returns is the user's, like an object that was handed in.
        self._users_own = sharing.captured_by(source)
        first: Any = self._make() if self._make else source
        self._first: Any = first
        self._made: list[Any] = [first] if self._make else []
        # The copies that `simulators` has handed out.
        self.in_use: list[Any] = []
        if not isinstance(first, _KINDS):
            raise _not_an_environment(first)
        self.game = first if isinstance(first, atari.Game) else None
        self.id = source if isinstance(source, str) else None
        spec = getattr(first, "spec", None)
        self.name: str = self.id or (
            spec.id if spec else type(getattr(first, "unwrapped", first)).__name__
        )
        self.time_limit = _time_limit(first)
        # The number of copies, where it is not ours to choose.
        self.count: int | None = None
        if isinstance(first, VectorEnv):
            require_conventions(first)
            self.count, spaces = first.num_envs, "single_{}_space"
        else:
            self.count = None if self._make or isinstance(first, JaxEnv) else 1
            spaces = "{}_space"
        self.spec = spec
        self.spaces = [_space(first, spaces.format(name)) for name in ("observation", "action")]
        self.observations = ObservationSpec.of(self.spaces[0])
        self.actions = ActionSpec.of(self.spaces[1])

    @property
    def has_copies(self) -> bool:
        """Whether each call of `simulators` gives environments of its own."""
        return self._make is not None or isinstance(self._first, JaxEnv)

    @property
    def depends_only_on_seed(self) -> bool:
        """Whether copies playing side by side are known to give the episodes of one copy in turn.

        That holds for the ids of Gymnasium, fulltilt and Atari, and for a `JaxEnv`. Any other
        environment may ignore its seed, carry state between episodes or allow one instance.
        """
        if self.game or isinstance(self._first, JaxEnv):
            return True
        if not (self.id and self.spec and isinstance(self.spec.entry_point, str)):
            return False
        known = self.spec.entry_point.startswith(("gymnasium.envs.", "fulltilt.envs."))
        return known and not self.spec.additional_wrappers

    @property
    def normaliser(self) -> str | None:
        """The name of a wrapper that scales by running statistics, if it has one."""
        return next((type(x).__name__ for x in sharing.normalisers(self._first)), None)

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
        """Copies that step together. A vector environment has its own count."""
        if self.game:
            return atari.Emulators(self.game, count)
        if isinstance(self._first, JaxEnv):
            return JaxSimulators(self._first, count)
        if isinstance(self._first, VectorEnv):
            return self._wrapped(self._take())
        return EnvList(memory.copies(self._take, self.count or count), self.observations)

    def simulators_to_play(self, count: int, *, may_share: bool = False) -> list[Simulators]:
        """Copies for whole episodes. Each Atari game is apart, so that it can stop at its end.

        With `may_share`, the copy that is already in use serves if no other can be made.
        """
        if self.game:
            return [self.simulators(1) for _ in range(count)]
        try:
            return [self.simulators(count)]
        except OneInstanceError:
            if not may_share:
                raise
            return [self._wrapped(self._first)]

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
            is_own = not sharing.layers(env).keys() & self._users_own
            if is_own and isinstance(env, gym.Env | VectorEnv):
                env.close()

    def require_idle(self) -> None:
        """Refuse an environment in which a run has episodes open."""
        sharing.require_not_in_training(self._first)

    def _wrapped(self, env: Any) -> Simulators:
        if not isinstance(env, VectorEnv):
            return EnvList([env], self.observations)
        # Stepping its copies directly is quicker, and checks each before its values are cast.
        if type(env) is SyncVectorEnv:
            return EnvList(env.envs, self.observations)
        return Vector(env, self.observations)

    def _take(self) -> Any:
        env = self._first
        if self.in_use and self._make:
            env = self.another_copy()
            self._made.append(env)
        self.in_use.append(env)
        return env

    def another_copy(self) -> Any:
        """A new copy beside those that are open. The caller closes it."""
        assert self._make is not None
        remedy = "If there can be only one instance, set num_envs to 1."
        try:
            env = self._make()
        except Exception as error:
            raise OneInstanceError(
                f"{self.name} was made once, but making another copy raised {error!r}. {remedy}"
            ) from error
        if sharing.layers(env).keys() & sharing.layers(self._first):
            raise OneInstanceError(
                "The function returned or wrapped the same environment twice. Make a new one on "
                "each call. " + remedy
            )
        return env


def _time_limit(env: Any) -> int | None:
    """The most steps in an episode. The wrappers come first, since a `spec` may be out of date."""
    spec = getattr(env, "spec", None)
    declared = getattr(spec or env, "max_episode_steps", None)
    if isinstance(env, VectorEnv):
        if isinstance(env.unwrapped, SyncVectorEnv):
            limits = [limit for copy in env.unwrapped.envs if (limit := _time_limit(copy))]
            return max(limits) if len(limits) == env.num_envs else declared
        # `make_vec` passes a new limit on to the copies, and leaves the old one in its spec.
        return (spec and spec.kwargs.get("max_episode_steps")) or declared
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=declared)


def _space(env: Any, name: str) -> gym.Space:
    space = getattr(env, name, None)
    if not isinstance(space, gym.Space):
        raise InputError(
            f"{type(getattr(env, 'unwrapped', env)).__name__} has no {name} from Gymnasium. Set "
            "it in __init__, to a space such as gymnasium.spaces.Box or Discrete."
        )
    return space


def _not_an_environment(given: Any) -> InputError:
    remedy = (
        "Give an id such as 'CartPole-v1', a Gymnasium environment, a JaxEnv, or a function that "
        "makes one."
    )
    if hasattr(given, "num_envs"):
        remedy = (
            "For a vector environment of another library, give the function that makes one copy, "
            "and set num_envs."
        )
    elif hasattr(given, "possible_agents"):
        remedy = "Environments with several agents are not supported. Wrap it as a gymnasium.Env."
    elif hasattr(given, "reset") and hasattr(given, "step"):
        remedy = (
            "Derive its class from gymnasium.Env, with reset returning (observation, info) and "
            "step returning (observation, reward, terminated, truncated, info)."
        )
    return InputError(f"A {type(given).__name__} is not an environment. {remedy}")
