"""Batches of a compiled environment as pure functions, with their results checked while tracing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import StepSpec
from fulltilt.envs import info
from fulltilt.envs.jax_env import BatchedJaxEnv, JaxEnv

Tree = TypeVar("Tree")


class BatchState(NamedTuple):
    """The state of every copy. The field names are part of the checkpoint format."""

    state: PyTree
    # The length of each copy's episode so far.
    steps: Int[Array, " env"]


class JaxStep(NamedTuple):
    """One step of every copy. Observations keep the dtypes that the environment gave."""

    # The next observation, before any reset, and then the declared `info`.
    observation: Parts
    reward: Float[Array, " env"]
    terminated: Bool[Array, " env"]
    truncated: Bool[Array, " env"]
    # From an environment that resets itself: the same after its resets.
    after_reset: Parts = ()


class JaxBatch(ABC):
    """Copies of a compiled environment. Each method takes a key for each copy."""

    def __init__(self, env: Any, spec: StepSpec) -> None:
        self.env, self.spec, self._name = env, spec, type(env).__name__

    @abstractmethod
    def reset(self, keys: PRNGKeyArray) -> tuple[BatchState, Parts]:
        """Starts an episode in every copy."""

    @abstractmethod
    def step(
        self, envs: BatchState, action: Array, keys: PRNGKeyArray
    ) -> tuple[BatchState, JaxStep]:
        """Steps every copy. `reset_ended` comes before the next step."""

    @abstractmethod
    def reset_ended(
        self, envs: BatchState, step: JaxStep, keys: PRNGKeyArray
    ) -> tuple[BatchState, Parts]:
        """Starts new episodes where `step` ended one. Only those rows of the parts are new."""

    def as_stored(self, parts: Parts) -> tuple[Parts, Bool[Array, "env part"]]:
        """The parts in the dtypes that they are stored in, and where that cast changed a value."""
        cast, changed = [], []
        for part, value in zip(self.spec.parts, parts, strict=True):
            cast.append(value.astype(part.dtype))
            if part.kind == "real" or value.dtype == part.dtype:
                changed.append(jnp.zeros(len(value), bool))
            else:
                changed.append(part.flatten(cast[-1] != value).any(-1))
        return tuple(cast), jnp.stack(changed, axis=1)

    def _first_state(self, state: PyTree, count: int) -> BatchState:
        # A state made of Python numbers is weakly typed, which its successors would not be.
        state = jax.tree.map(lambda x: jax.lax.convert_element_type(x, jnp.result_type(x)), state)
        return BatchState(state, jnp.zeros(count, jnp.int32))

    def _next_state(self, envs: BatchState, state: PyTree) -> BatchState:
        before, after = (jax.tree.map(jax.typeof, tree) for tree in (envs.state, state))
        if jax.tree.map(_layout, before) != jax.tree.map(_layout, after):
            raise InputError(
                f"{self._name}.step changes the state from {before} to {after}. Give it the "
                "shapes and dtypes that reset gives."
            )
        return BatchState(state, envs.steps + 1)

    def _unpack(self, method: str, result: object, *names: str) -> tuple[Any, ...]:
        """The named values and then `info`, which the environment may leave out."""
        if isinstance(result, tuple | list):
            if len(result) == len(names):
                return (*result, {})
            if len(result) == len(names) + 1 and isinstance(result[-1], Mapping):
                return tuple(result)
        time_limit = " Its time limit is its max_episode_steps." if "truncated" not in names else ""
        raise InputError(
            f"{self._name}.{method} must return ({', '.join(names)}), and may add a dict of info "
            f"after those.{time_limit if method == 'step' else ''}"
        )

    def _declared(self, env_info: Mapping[str, ArrayLike], *, reset: bool) -> dict[str, Array]:
        """The declared keys that are present, as arrays. The rest of `info` may be anything."""
        arrays = {}
        for part in self.spec.info:
            if part.key in env_info:
                try:
                    arrays[part.key] = jnp.asarray(env_info[part.key])
                except (TypeError, ValueError) as error:
                    raise InputError(f"{self._name} must give {part.name} as one array.") from error
            elif not reset:
                raise info.missing_key(self._name, part, env_info)
        return arrays

    def _parts(self, observation: PyTree, declared: Mapping[str, Array], count: int) -> Parts:
        spec, remedy = self.spec.observations, "Correct its observation_space."
        try:
            parts = list(spec.split(observation))
        except (LookupError, TypeError) as error:
            raise InputError(f"{self._name} does not give a {spec}. {remedy}") from error
        for part, value in zip(spec.parts, parts, strict=True):
            if not isinstance(value, jax.Array):
                raise InputError(f"{self._name} must give its {part.name} as one array.")
            if value.shape[:1] != (count,):
                raise InputError(
                    f"{self._name} gives an {part.name} of shape {value.shape} for {count} copies. "
                    "Give it a leading axis with a row for each."
                )
            if value.shape[1:] != part.shape:
                raise InputError(
                    f"{self._name} gives an {part.name} of shape {value.shape[1:]}, but its space "
                    f"has shape {part.shape}. {remedy}"
                )
        for key in self.spec.info:
            shape = (count, *key.shape)
            value = declared.get(key.key, jnp.broadcast_to(key.default[None], shape))
            info.require_shape(self._name, key, value.shape, shape)
            parts.append(value.reshape(shape))
        return tuple(parts)

    def _per_copy(self, name: str, value: object, count: int, dtype: jax.typing.DTypeLike) -> Array:
        if not isinstance(value, jax.Array) or value.size != count:
            raise InputError(f"{self._name}.step must give one value as {name}, for each copy.")
        return value.reshape(count).astype(dtype)


class VmappedBatch(JaxBatch):
    """Copies of a `JaxEnv` under `jax.vmap`, with its time limit."""

    def reset(self, keys: PRNGKeyArray) -> tuple[BatchState, Parts]:
        def reset_one(key: PRNGKeyArray) -> tuple[PyTree, ...]:
            *values, env_info = self._unpack("reset", self.env.reset(key), "state", "observation")
            return *values, self._declared(env_info, reset=True)

        state, observation, declared = jax.vmap(reset_one)(keys)
        return self._first_state(state, len(keys)), self._parts(observation, declared, len(keys))

    def step(
        self, envs: BatchState, action: Array, keys: PRNGKeyArray
    ) -> tuple[BatchState, JaxStep]:
        def step_one(state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
            names = ("state", "observation", "reward", "terminated")
            *values, env_info = self._unpack("step", self.env.step(state, action, key), *names)
            return *values, self._declared(env_info, reset=False)

        state, observation, reward, terminated, declared = jax.vmap(step_one)(
            envs.state, action, keys
        )
        envs, count, limit = self._next_state(envs, state), len(keys), self.env.max_episode_steps
        return envs, JaxStep(
            reward=self._per_copy("the reward", reward, count, jnp.float32),
            terminated=self._per_copy("`terminated`", terminated, count, bool),
            truncated=envs.steps >= limit if limit else jnp.zeros(count, bool),
            observation=self._parts(observation, declared, count),
        )

    def reset_ended(
        self, envs: BatchState, step: JaxStep, keys: PRNGKeyArray
    ) -> tuple[BatchState, Parts]:
        fresh, parts = self.reset(keys)
        return where_rows(step.terminated | step.truncated, fresh, envs), parts


class NativeBatch(JaxBatch):
    """The copies of a `BatchedJaxEnv`. It is given only the first copy's key."""

    def reset(self, keys: PRNGKeyArray) -> tuple[BatchState, Parts]:
        result = self.env.reset(keys[0], len(keys))
        state, observation, env_info = self._unpack("reset", result, "state", "observation")
        parts = self._parts(observation, self._declared(env_info, reset=True), len(keys))
        return self._first_state(state, len(keys)), parts

    def step(
        self, envs: BatchState, action: Array, keys: PRNGKeyArray
    ) -> tuple[BatchState, JaxStep]:
        names, count = ("state", "observation", "reward", "terminated", "truncated"), len(keys)
        state, observation, reward, terminated, truncated, env_info = self._unpack(
            "step", self.env.step(envs.state, action, keys[0]), *names
        )
        terminated = self._per_copy("`terminated`", terminated, count, bool)
        truncated = self._per_copy("`truncated`", truncated, count, bool)
        final_parts = self._final_parts(env_info, count)
        after_reset = self._parts(observation, self._declared(env_info, reset=False), count)
        ended = terminated | truncated
        before_reset = tuple(
            jnp.where(ended.reshape(count, *[1] * (final.ndim - 1)), final, latest)
            for final, latest in zip(final_parts, after_reset, strict=True)
        )
        reward = self._per_copy("the reward", reward, count, jnp.float32)
        step = JaxStep(before_reset, reward, terminated, truncated, after_reset)
        return self._next_state(envs, state), step

    def reset_ended(
        self, envs: BatchState, step: JaxStep, keys: PRNGKeyArray
    ) -> tuple[BatchState, Parts]:
        steps = jnp.where(step.terminated | step.truncated, 0, envs.steps)
        return envs._replace(steps=steps), step.after_reset

    def _final_parts(self, env_info: Mapping[str, Any], count: int) -> Parts:
        if "final_obs" not in env_info:
            raise InputError(
                f"{self._name}.step resets by itself, and does not give the observations from "
                "before that. Put them in info['final_obs'], with a row for each copy."
            )
        final_info = env_info.get("final_info", {})
        for part in self.spec.info:
            if part.key not in final_info:
                raise InputError(
                    f"{self._name}.step resets by itself, and does not give {part.name} from "
                    f"before that. Put it in info['final_info'][{part.key!r}], for every copy."
                )
        return self._parts(env_info["final_obs"], self._declared(final_info, reset=False), count)


def batch_of(env: JaxEnv | BatchedJaxEnv, spec: StepSpec) -> JaxBatch:
    return NativeBatch(env, spec) if isinstance(env, BatchedJaxEnv) else VmappedBatch(env, spec)


def where_rows(mask: Bool[Array, " env"], new: Tree, old: Tree) -> Tree:
    """For each copy, its rows of the pytree `new` where the mask is set, and of `old` elsewhere."""

    def select(take_new: Array, new_row: Tree, old_row: Tree) -> Tree:
        return jax.tree.map(lambda a, b: jax.lax.select(take_new, a, b), new_row, old_row)

    return jax.vmap(select)(mask, new, old)


def _layout(array: jax.ShapeDtypeStruct) -> str:
    return f"{array.dtype}{array.shape}"
