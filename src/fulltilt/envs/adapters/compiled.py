"""A `JaxEnv` or a `BatchedJaxEnv`. Training compiles it, and evaluation steps it from the host."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import StepSpec
from fulltilt.envs import contract, info
from fulltilt.envs.adapters.base import Adapter, required_space
from fulltilt.envs.batch import EnvBatch, StepResult
from fulltilt.envs.jax_batch import BatchState, JaxStep, NativeBatch, batch_of, where_rows
from fulltilt.envs.jax_env import BatchedJaxEnv, JaxEnv

# The copies' state, and a key for each from which its later keys are split.
_Carry = tuple[BatchState, PRNGKeyArray]


class JaxAdapter(Adapter):
    deterministic = True

    def __init__(self, env: JaxEnv | BatchedJaxEnv) -> None:
        self._env = env
        self.observation_space = required_space(env, "observation_space")
        self.action_space = required_space(env, "action_space")
        self.max_episode_steps = env.max_episode_steps
        self.num_envs = env.num_envs if isinstance(env, BatchedJaxEnv) else None

    @property
    def described(self) -> JaxEnv | BatchedJaxEnv:
        return self._env

    def compiled_env(self) -> JaxEnv | BatchedJaxEnv:
        return self._env

    def open_batch(self, count: int, spec: StepSpec) -> EnvBatch:
        return _SteppedFromHost(self._env, count, spec)


class _SteppedFromHost(EnvBatch):
    def __init__(self, env: JaxEnv | BatchedJaxEnv, count: int, spec: StepSpec) -> None:
        self.count, self.spec, self._name = count, spec, type(env).__name__
        batch = batch_of(env, spec)
        self.takes_seeds = not isinstance(batch, NativeBatch)
        split = jax.vmap(jax.random.split, out_axes=1)

        def reset(seeds: Array) -> tuple[_Carry, Parts]:
            now, later = split(jax.vmap(jax.random.key)(seeds))
            envs, parts = batch.reset(now)
            return (envs, later), parts

        def step(carry: _Carry, action: Array) -> tuple[_Carry, JaxStep]:
            envs, keys = carry
            now, later = split(keys)
            envs, result = batch.step(envs, action, now)
            return (envs, later), result

        self._reset, self._step, self._merge = jax.jit(reset), jax.jit(step), jax.jit(where_rows)
        self._carry: _Carry | None = None
        self._after_reset: Parts = ()

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        mask = np.isin(np.arange(self.count), list(seeds))
        if not (mask.all() or self.takes_seeds):
            # The last step has already reset these copies.
            return self._checked(self._after_reset)
        fresh, parts = self._reset(np.array([seeds.get(i, 0) for i in range(self.count)]))
        self._carry = fresh if mask.all() else self._merge(mask, fresh, self._carry)
        return self._checked(jax.device_get(parts))

    def step(self, actions: np.ndarray) -> StepResult:
        self._carry, result = self._step(self._carry, actions)
        parts, reward, terminated, truncated, self._after_reset = jax.device_get(result)
        any_ended = (terminated | truncated).any()
        return StepResult(self._checked(parts), reward, terminated, truncated, any_ended)

    def _checked(self, parts: Parts) -> Parts:
        spec = self.spec
        (observation, declared), stored = spec.separate(parts), spec.empty_parts(self.count)
        nested = spec.observations.join(observation)
        contract.copy_observation(spec.observations, nested, stored, slice(None))
        if declared:
            info.copy_batch(self._name, spec, declared, stored, reset=np.zeros(self.count, bool))
        return stored
