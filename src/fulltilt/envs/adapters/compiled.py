"""A `JaxEnv` or a `BatchedJaxEnv`. Training compiles it, and evaluation steps it from the host."""

from collections.abc import Collection, Mapping

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import ACTION_MASK, StepSpec
from fulltilt.envs import contract
from fulltilt.envs.adapters.base import Adapter, required_space
from fulltilt.envs.batch import EnvBatch, StepResult
from fulltilt.envs.jax_batch import BatchState, JaxStep, NativeBatch, batch_of, where_rows
from fulltilt.envs.jax_env import BatchedJaxEnv, JaxEnv
from fulltilt.envs.jax_info import Logged
from fulltilt.envs.reader import InfoReader
from fulltilt.system import backend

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

    def find_action_masks(self, spec: StepSpec) -> str | None:
        batch = batch_of(self._env, spec.with_mask())
        jax.eval_shape(lambda: batch.reset(jax.random.split(jax.random.key(0), self.num_envs or 2)))
        return batch.mask_source


class _SteppedFromHost(EnvBatch):
    def __init__(self, env: JaxEnv | BatchedJaxEnv, count: int, spec: StepSpec) -> None:
        self.count, self.spec = count, spec
        self._batch = batch = batch_of(env, spec)
        self.reader = InfoReader(batch.name, spec, count)
        self.takes_seeds = not isinstance(batch, NativeBatch)
        split = jax.vmap(jax.random.split, out_axes=1)

        def reset(seeds: Array) -> tuple[_Carry, Parts]:
            now, later = split(jax.vmap(jax.random.key)(seeds))
            envs, parts = batch.reset(now)
            return (envs, later), parts

        def step(carry: _Carry, action: Array) -> tuple[_Carry, tuple[JaxStep, Logged | None]]:
            envs, keys = carry
            now, later = split(keys)
            envs, result = batch.step(envs, action, now)
            logged = envs.logged
            if isinstance(batch, NativeBatch):
                envs = batch.restarted(envs, result.terminated | result.truncated)
            return (envs, later), (result, logged)

        self._reset, self._step, self._merge = jax.jit(reset), jax.jit(step), jax.jit(where_rows)
        # A `JaxEnv` is stepped beside the policy, with no round trip to a GPU for each step. A
        # `BatchedJaxEnv` may have thousands of copies, or run nowhere else.
        self._device = None if isinstance(batch, NativeBatch) else backend.host_device()
        self._carry: _Carry | None = None
        self._after_reset: Parts = ()

    def info_keys(self) -> Collection[object]:
        return self._batch.info_keys

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        if self._carry is None:
            self._batch.follow(self.logged_keys, self.count, self.reader.warn)
            if self._batch.mask_source:
                self.reader.expect_masks(self._batch.mask_source)
        mask = np.isin(np.arange(self.count), list(seeds))
        # Unless it is reset here, the last step has already reset these copies.
        parts = self._after_reset
        if mask.all() or self.takes_seeds:
            each = np.array([seeds.get(i, 0) for i in range(self.count)])
            # The state stays where this puts it, and so the steps run there too.
            fresh, parts = self._reset(jax.device_put(each, self._device))
            self._carry = fresh if mask.all() else self._merge(mask, fresh, self._carry)
        stored, env_info = self._stored(jax.device_get(parts))
        self.reader.after_reset(env_info, stored, mask)
        return stored

    def step(self, actions: np.ndarray) -> StepResult:
        self._carry, result = self._step(self._carry, actions)
        (parts, reward, terminated, truncated, self._after_reset), logged = jax.device_get(result)
        (stored, env_info), ended = self._stored(parts), terminated | truncated
        self.reader.after_step((logged or {}) | env_info, stored, ended)
        return StepResult(stored, reward, terminated, truncated, ended.any())

    def _stored(self, parts: Parts) -> tuple[Parts, dict[str, np.ndarray]]:
        """The checked observation, with room for what the reader takes from the `info`."""
        spec = self.spec
        (observation, env_info), stored = spec.separate(parts), spec.empty_parts(self.count)
        nested = spec.observations.join(observation)
        contract.copy_observation(spec.observations, nested, stored, slice(None))
        env_info = env_info or {}
        if spec.mask and self._batch.mask_source is None:
            del env_info[ACTION_MASK]
        return stored, env_info
