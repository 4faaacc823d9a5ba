"""Gymnasium's vector environments, in each of their three ways of resetting."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.envs import contract, sharing
from fulltilt.envs.simulators import Outcome

# What Gymnasium 1, Gymnasium 0.29 and SuperSuit call an episode's last observation in `info`.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_GIVE_ONE = "Or give a function that makes one environment, and set num_envs."

# For each AsyncVectorEnv without shared memory, the workers whose last step ended an episode. It
# outlives a `Vector`, since the same environment may be trained in and then evaluated in.
_ENDED_LAST = weakref.WeakKeyDictionary[AsyncVectorEnv, np.ndarray]()


def require_conventions(env: VectorEnv) -> None:
    """Refuse a vector environment whose steps could not be read, or would be wrong."""
    missing = [
        f"its {name} to the space of one copy"
        for name in ("single_observation_space", "single_action_space")
        if getattr(env, name, None) is None
    ]
    if _autoreset_mode(env) is None:
        missing.append(
            "its metadata['autoreset_mode'] to the gymnasium.vector.AutoresetMode that it follows "
            "(SAME_STEP if the step that ends an episode returns the next one's first observation)"
        )
    if missing:
        raise InputError(
            f"{type(env).__name__} does not follow Gymnasium's conventions for vector "
            f"environments. Set {', and '.join(missing)}. {_GIVE_ONE}"
        )
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        layers = [key for copy in base.envs for key in sharing.layers(copy)]
        if len(set(layers)) < len(layers):
            raise InputError(
                "The vector environment holds the same environment twice, so its copies would "
                "take each other's steps. Let each of its functions make a new one."
            )
    elif isinstance(base, AsyncVectorEnv) and base.shared_memory:
        _check_a_copy(base)


def _check_a_copy(env: AsyncVectorEnv) -> None:
    """Shared memory casts floats to bytes before they can be checked, so a copy is reset here.

    Gymnasium also makes and closes a copy in this process, to learn the spaces.
    """
    spec = ObservationSpec.of(env.single_observation_space)
    if any(part.kind == "pixels" for part in spec.parts):
        try:
            copy = env.env_fns[0]()
        except Exception:
            # It allows no instance beside those in the workers, which is no fault.
            return
        with contextlib.closing(copy):
            contract.reset(copy, spec, spec.empty(1), 0, seed=0)


def _autoreset_mode(env: VectorEnv) -> AutoresetMode | None:
    # The attribute comes first, because vector environments may share one metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        return None


class Vector:
    """A vector environment, whose copies all step together."""

    def __init__(self, env: VectorEnv, spec: ObservationSpec) -> None:
        self.env, self.spec, self.count = env, spec, env.num_envs
        self.mode, base = _autoreset_mode(env), env.unwrapped
        # Other classes may ignore `reset_mask` and restart everything, and some wrappers refuse it.
        self.takes_seeds = type(env) is AsyncVectorEnv or self.mode == AutoresetMode.DISABLED
        self._seeds_each = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._piped = base if isinstance(base, AsyncVectorEnv) and not base.shared_memory else None
        self.resetting: np.ndarray | None = None
        self._latest = spec.empty(self.count)

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        mask = np.isin(np.arange(self.count), list(seeds))
        if not (mask.all() or self.takes_seeds):
            if self.mode == AutoresetMode.NEXT_STEP:
                self.resetting = mask
            return self._latest
        arguments: dict[str, Any] = {"seed": [seeds.get(i) for i in range(self.count)]}
        if not self._seeds_each:
            arguments["seed"] = seeds[0] if mask.all() else None
        if not mask.all():
            arguments["options"] = {"reset_mask": mask}
        if self._piped and self.mode == AutoresetMode.NEXT_STEP:
            _finish_autoresets(self._piped, mask)
        self.resetting, observation = None, self.spec.empty(self.count)
        contract.reset(self.env, self.spec, observation, slice(None), **arguments)
        pairs = zip(observation, self._latest, strict=True)
        if not self._seeds_each and any((new[~mask] != old[~mask]).any() for new, old in pairs):
            raise InputError(
                f"{type(self.env).__name__}.reset changed copies that were in the middle of an "
                "episode. Reset only those in options['reset_mask'], and return the last "
                f"observation of the others. {_GIVE_ONE}"
            )
        self._latest = observation
        return observation

    def step(self, actions: np.ndarray) -> Outcome:
        env, count = self.env, self.count
        # An environment may keep its action or change it in place.
        values, reward, terminated, truncated, info = contract.step(env, actions.copy())
        reward = contract.rewards(env, reward, count)
        terminated = contract.flags(env, "terminated", terminated, count)
        truncated = contract.flags(env, "truncated", truncated, count)
        self.resetting, ended = None, terminated | truncated
        self._latest = observation = self.spec.empty(count)
        contract.receive(self.spec, values, observation, slice(None))
        if self._piped:
            _ENDED_LAST[self._piped] = ended.copy()
        if ended.any():
            observation = self._before_resets(observation, ended, info)
        return Outcome(observation, reward, terminated, truncated, ended.any())

    def _before_resets(self, observation: Parts, ended: np.ndarray, info: Any) -> Parts:
        """The observations that the step led to. In SAME_STEP mode the last ones are in `info`."""
        finals = {i: _final_observation(info, i) for i in np.flatnonzero(ended).tolist()}
        given, name = [final is not None for final in finals.values()], type(self.env).__name__
        if self.mode != AutoresetMode.SAME_STEP:
            # Gymnasium's own classes state their mode correctly, whatever a copy puts in its info.
            if any(given) and not self._seeds_each:
                raise InputError(
                    f"{name}.step puts an episode's last observation in its info, so it resets in "
                    "the same step. Set its metadata['autoreset_mode'] to AutoresetMode.SAME_STEP."
                )
            return observation
        if not all(given):
            raise InputError(
                f"{name}.step resets in the step that ends an episode, and does not give that "
                f"episode's last observation. Put it in info['final_obs'][copy]. {_GIVE_ONE}"
            )
        observation = tuple(part.copy() for part in observation)
        for i, final in finals.items():
            contract.receive(self.spec, final, observation, i)
        return observation


def _final_observation(info: Any, copy: int) -> Any:
    """From a dict with an array for each key, or from a list with a dict for each copy."""
    for key in _FINAL_KEYS:
        if isinstance(info, Mapping) and key in info:
            return info[key][copy]
        if isinstance(info, list | tuple) and copy < len(info) and key in info[copy]:
            return info[copy][key]
    return None


def _finish_autoresets(env: AsyncVectorEnv, mask: np.ndarray) -> None:
    """Have the workers in `mask` that are due to reset by themselves do it now.

    Without shared memory, Gymnasium's worker does not clear its autoreset flag when it is reset.
    It would ignore the next action, reset again and report a reward of 0. The flag is cleared by
    a step, which such a worker spends on the reset and does not pass on to its environment.
    """
    ended = _ENDED_LAST.get(env, np.zeros_like(mask))
    for i in np.flatnonzero(ended & mask):
        env.parent_pipes[i].send(("step", env.single_action_space.sample()))
        _, succeeded = env.parent_pipes[i].recv()
        if not succeeded:
            raise RuntimeError(f"Copy {i} failed to reset:\n{env.error_queue.get()[-1]}")
    ended[mask] = False
