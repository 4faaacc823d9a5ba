"""Collecting a rollout from a compiled environment, inside the compiled training program."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from fulltilt.control_flow.loops import cond, scan
from fulltilt.core.errors import InputError, non_finite_environment
from fulltilt.core.experience import Rollout
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import ACTION_MASK
from fulltilt.engine.program import LearnerState, Observed, Program
from fulltilt.engine.rng import Stream, key_for
from fulltilt.envs import contract, info, logged, masks
from fulltilt.envs.classic_control.base import Port
from fulltilt.envs.jax_batch import BatchState, batch_of, where_rows
from fulltilt.envs.jax_env import BatchedJaxEnv, JaxEnv
from fulltilt.envs.reader import Reading
from fulltilt.system.target import compiling_for_gpu

_FEW_CHECKS = 8


class EnvState(NamedTuple):
    """All that collecting changes. The field names are part of the checkpoint format."""

    envs: BatchState
    # What each environment's next action is chosen from.
    seen: Observed
    # The policy's recurrent state.
    memory: PyTree
    # The return so far of each episode in progress.
    open_returns: Float[Array, " env"]
    # The number of finished episodes, the sum of their returns and of their lengths.
    totals: Float[Array, " 3"]
    # The first bad value: its step index, environment and check. The index is -1 if there is none.
    fault: Int[Array, " 3"]
    # For each logged key, if any: the number of finished episodes that gave it, and their sum.
    logged_totals: dict[str, Float[Array, " 2"]] | None = None
    # For self-play, the pool of earlier policies.
    opponents: PyTree = None


class CompiledCollector:
    """Pure functions that act in a `JaxEnv` or a `BatchedJaxEnv`."""

    def __init__(
        self,
        name: str,
        env: JaxEnv | BatchedJaxEnv,
        program: Program,
        reading: Reading,
        warn: Callable[[str], None],
    ) -> None:
        self.name, self.program = name, program
        # What stands for the environment in `trace_cache`. Nothing can for a user's own.
        is_port = isinstance(env, Port)
        self.identity = f"{type(env).__name__} {env.max_episode_steps}" if is_port else None
        self.batched = batch_of(env, program.env_spec)
        self.count = program.schedule.plan.num_envs
        self.batched.follow(reading.logged_keys, self.count, warn)
        if absent := [key for key in reading.logged_keys if key not in self.batched.logged_keys]:
            keys = self.batched.info_keys
            raise InputError(logged.never_given(name, absent, keys, "its reset or its step"))
        self._check_masks(warn if reading.warn_of_unused_masks else None)

    def init(self, seed: Array) -> EnvState:
        envs, parts = self.batched.reset(self._keys(key_for(seed, Stream.START)))
        return EnvState(
            envs=envs,
            seen=self._first_observed(self.batched.as_stored(parts)[0]),
            memory=self.program.init_memory(),
            open_returns=jnp.zeros(self.count),
            totals=jnp.zeros(3),
            fault=jnp.full(3, -1, "int32"),
            logged_totals=jax.tree.map(lambda _: jnp.zeros(2), envs.logged),
        )

    def collect(self, state: EnvState, learner: LearnerState) -> tuple[EnvState, Rollout]:
        """One rollout of the learner's policy."""
        program, batch = self.program.with_coefficients(learner.coefficients), self.batched
        length = program.schedule.plan.rollout_length
        policy = program.algo.policy(learner.state)
        ticks = learner.iteration * length + jnp.arange(length)

        def step(state: EnvState, tick: Array) -> tuple[EnvState, tuple[Rollout, Array]]:
            act_key = program.acting_key(learner.seed, tick)
            step_key, reset_key = (
                key_for(learner.seed, stream, tick) for stream in (Stream.STEP, Stream.RESET)
            )
            action, memory, extras = program.act(policy, state.memory, state.seen, tick, act_key)
            env_action = program.task.actions.to_env(action)
            envs, result = batch.step(state.envs, env_action, self._keys(step_key))
            next_observation, changed = batch.as_stored(result.observation)
            row = Rollout(
                step=program.time_step(state.seen, tick),
                memory=state.memory,
                extras=extras,
                action=action,
                reward=result.reward,
                terminated=result.terminated,
                truncated=result.truncated,
                next_observation=next_observation,
            )

            ended = result.terminated | result.truncated
            returns = state.open_returns + result.reward
            finished = jnp.stack([jnp.ones(self.count), returns, envs.steps.astype(float)], axis=1)
            totals = state.totals + jnp.where(ended[:, None], finished, 0).sum(0)
            add = functools.partial(_with_last_values, ended)
            logged_totals = jax.tree.map(add, state.logged_totals, envs.logged)

            envs, first_parts = batch.reset_ended(envs, result, self._keys(reset_key))
            first_parts, changed_at_reset = batch.as_stored(first_parts)
            continuing = Observed(
                next_observation, action, result.reward, first=jnp.zeros(self.count, bool)
            )
            observed = where_rows(ended, self._first_observed(first_parts), continuing)
            returns = jnp.where(ended, 0, returns)
            state = EnvState(envs, observed, memory, returns, totals, state.fault, logged_totals)
            return state, (row, changed | changed_at_reset)

        state, outputs = scan(step, state, ticks)
        rollout, changed = outputs
        fault = self._first_fault(state.fault, rollout, changed, ticks)
        return state._replace(fault=fault), rollout

    def raise_fault(self, fault: np.ndarray) -> None:
        """Reports a bad value. The block that met it is never saved, so it does no harm."""
        tick, env, check = fault.tolist()
        if tick < 0:
            return
        # The checks are in the order in which `_first_fault` stacks them.
        spec = self.program.env_spec
        names = [part.name for part in spec.parts]
        finite_checks = [*names, *names, "reward"]
        if check < len(finite_checks):
            steps_taken = tick if check < len(names) else tick + 1
            raise non_finite_environment(
                self.name, env, steps_taken * self.count, finite_checks[check]
            )
        source = str(self.batched.mask_source)
        if check >= len(finite_checks) + len(names):
            raise masks.empty(self.name, source)
        part = spec.parts[check - len(finite_checks)]
        if part is spec.mask:
            raise masks.misfit(self.name, source, "holds values other than 0 and 1")
        for key in spec.info:
            if key is part:
                raise info.misfit(self.name, key, "a value that is not a whole number in range")
        raise contract.unrepresentable(self.name, part.name, part.kind, "other values")

    def _check_masks(self, warn: Callable[[str], None] | None) -> None:
        """Compares what tracing found with what the run uses."""
        spec, source = self.program.env_spec, self.batched.mask_source
        if spec.mask and source is None:
            raise masks.required(self.name)
        is_read = any(part.key == ACTION_MASK for part in spec.info)
        if is_read or warn is None or not spec.actions.discrete_size:
            return
        if source:
            warn(masks.unused(self.name, source))
        elif ACTION_MASK in self.batched.info_keys:
            warn(masks.late(self.name))

    def _keys(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return jax.random.split(key, self.count)

    def _first_observed(self, parts: Parts) -> Observed:
        no_action = jnp.asarray(self.program.task.actions.empty(self.count))
        return Observed(parts, no_action, jnp.zeros(self.count), first=jnp.ones(self.count, bool))

    def _first_fault(
        self, fault: Array, rollout: Rollout, changed: Bool[Array, "time env part"], ticks: Array
    ) -> Array:
        """The earliest bad value so far. `changed` says where storing a part changed a value."""
        parts = self.program.env_spec.parts

        def invalid(arrays: Parts) -> list[Array]:
            pairs = zip(parts, arrays, strict=True)
            return [~part.flatten(part.valid(array)).all(-1) for part, array in pairs]

        # A policy that has diverged is to blame for what its actions cause.
        acted = jnp.isfinite(rollout.action).reshape(*rollout.reward.shape, -1).all(-1)
        from_reset = [x & rollout.step.first for x in invalid(rollout.step.observation)]
        from_step = [*invalid(rollout.next_observation), ~jnp.isfinite(rollout.reward)]
        from_step += jnp.unstack(changed, axis=-1)
        checks = [*from_reset, *(x & acted for x in from_step)]
        if self.program.env_spec.mask:
            allows_any = self.program.task.actions.allows_any
            before, after = rollout.step.observation[-1], rollout.next_observation[-1]
            checks.append(~(allows_any(before) & allows_any(after)))
        bad = jnp.stack(checks, axis=-1)

        def fault_at(index: Array) -> Array:
            time, env, check = jnp.unravel_index(index, bad.shape)
            return jnp.stack([ticks[time], env, check]).astype(jnp.int32)

        if compiling_for_gpu() and bad.size <= _FEW_CHECKS:
            # Written out, these join another kernel, where a search would be one of its own.
            for index, is_bad in enumerate(jnp.unstack(bad.ravel())):
                fault = jnp.where((fault[0] < 0) & is_bad, fault_at(jnp.int32(index)), fault)
            return fault
        return cond((fault[0] < 0) & bad.any(), lambda: fault_at(jnp.argmax(bad)), lambda: fault)


def _with_last_values(ended: Bool[Array, " env"], totals: Array, values: Array) -> Array:
    """A logged key's count and sum, with the episodes that have just ended."""
    counts = ended & ~jnp.isnan(values)
    return totals + jnp.stack([counts.sum(), jnp.where(counts, values, 0).sum()])
