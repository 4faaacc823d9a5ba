"""Gymnasium's vector environments, in each of their three ways of resetting."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec, Parts
from fulltilt.envs.simulators import Outcome, receive


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first, because vector environments may share one metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InputError(
            f"The vector environment's autoreset mode is {mode!r}, so the ends of its episodes "
            "cannot be read. Set metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None


class Vector:
    def __init__(self, env: VectorEnv, spec: ObservationSpec) -> None:
        self.env, self.spec, self.count = env, spec, env.num_envs
        self.mode = autoreset_mode(env)
        # Other classes may ignore `reset_mask` and restart everything, and some wrappers refuse it.
        plain = type(env) in (SyncVectorEnv, AsyncVectorEnv)
        self.takes_seeds = plain or self.mode == AutoresetMode.DISABLED
        self._seeds_each = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.resetting: np.ndarray | None = None
        self._latest = spec.empty(self.count)

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        mask = np.isin(np.arange(self.count), list(seeds))
        seed: Any = [seeds.get(i) for i in range(self.count)]
        if not self._seeds_each:
            seed = seeds[0] if mask.all() else None
        if mask.all():
            self.resetting = None
            return self._copy(self.env.reset(seed=seed)[0])
        if self.takes_seeds:
            return self._copy(self.env.reset(seed=seed, options={"reset_mask": mask})[0])
        if self.mode == AutoresetMode.NEXT_STEP:
            self.resetting = mask
        return self._latest

    def step(self, actions: np.ndarray) -> Outcome:
        seen, reward, terminated, truncated, info = self.env.step(actions)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        self.resetting = None
        self._latest = observation = self._copy(seen)
        ended = terminated | truncated
        if self.mode == AutoresetMode.SAME_STEP and ended.any():
            observation = self._copy(seen)
            for i in np.flatnonzero(ended):
                receive(self.spec, info["final_obs"][i], observation, i)
        return Outcome(
            observation, np.array(reward, np.float32), terminated, truncated, ended.any()
        )

    def _copy(self, observation: Any) -> Parts:
        parts = self.spec.empty(self.count)
        receive(self.spec, observation, parts, slice(None))
        return parts
