"""Collecting a rollout from a compiled environment."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fulltilt.core.errors import non_finite_environment
from fulltilt.core.experience import Rollout
from fulltilt.core.spaces import Parts
from fulltilt.engine.program import LearnerState, Observed, Program
from fulltilt.engine.rng import Stream, key_for
from fulltilt.envs import contract
from fulltilt.envs.jax_env import Batched, JaxEnv, Timed, where_rows


class EnvState(NamedTuple):
    envs: Timed
    seen: Observed
    memory: Any
    open_returns: Array
    # The number of finished episodes, the sum of their returns and of their lengths.
    totals: Array
    # The first bad value: its tick, environment and field. The tick is -1 while there is none.
    fault: Array


class CompiledCollector:
    def __init__(self, name: str, env: JaxEnv, program: Program) -> None:
        self.name, self.batched, self.program = name, Batched(env), program
        self.count = program.schedule.plan.num_envs

    def init(self, seed: Array) -> EnvState:
        envs, seen, _ = self._reset(key_for(seed, Stream.START))
        memory = self.program.init_memory()
        return EnvState(
            envs, seen, memory, jnp.zeros(self.count), jnp.zeros(3), jnp.full(3, -1, "int32")
        )

    def collect(self, world: EnvState, learner: LearnerState) -> tuple[EnvState, Rollout]:
        program, length = self.program, self.program.schedule.plan.rollout_length
        policy = program.algo.policy(learner.state)
        ticks = learner.iteration * length + jnp.arange(length)

        def step(world: EnvState, tick: Array) -> tuple[EnvState, tuple[Rollout, Array]]:
            act_key, step_key, reset_key = (
                key_for(learner.seed, stream, tick)
                for stream in (Stream.ACT, Stream.STEP, Stream.RESET)
            )
            action, memory, extras = program.act(policy, world.memory, world.seen, tick, act_key)
            envs, (observation, reward, terminated, truncated) = self.batched.step(
                world.envs,
                program.task.actions.to_env(action),
                jax.random.split(step_key, self.count),
            )
            observation, changed = self.batched.stored(observation)
            asked = program.time_step(world.seen, tick)
            row = Rollout(
                asked, world.memory, extras, action, reward, terminated, truncated, observation
            )
            ended, returns = terminated | truncated, world.open_returns + reward
            finished = jnp.stack([jnp.ones(self.count), returns, envs.steps.astype(float)], axis=1)
            totals = world.totals + jnp.where(ended[:, None], finished, 0).sum(0)
            going = (envs, Observed(observation, action, reward, jnp.zeros(self.count, bool)))
            *fresh, changed_at_reset = self._reset(reset_key)
            envs, seen = where_rows(ended, tuple(fresh), going)
            world = EnvState(envs, seen, memory, jnp.where(ended, 0, returns), totals, world.fault)
            return world, (row, changed | changed_at_reset)

        world, outputs = jax.lax.scan(step, world, ticks)
        rollout, changed = outputs
        fault = self._first_fault(world.fault, rollout, changed, ticks)
        return world._replace(fault=fault), rollout

    def raise_fault(self, fault: np.ndarray) -> None:
        """A block that met a bad value is never saved, so what it did afterwards is harmless."""
        tick, env, field = fault.tolist()
        if tick >= 0:
            parts = self.program.task.observations.parts
            names = [part.name for part in parts]
            if field > 2 * len(parts):
                part = parts[field - 2 * len(parts) - 1]
                raise contract.unrepresentable(self.name, part.name, part.kind, "other values")
            name = [*names, *names, "reward"][field]
            steps = (tick + (field >= len(names))) * self.count
            raise non_finite_environment(self.name, env, steps, name)

    def _reset(self, key: Array) -> tuple[Timed, Observed, Array]:
        envs, observation = self.batched.reset(jax.random.split(key, self.count))
        observation, changed = self.batched.stored(observation)
        action = jnp.asarray(self.program.task.actions.empty(self.count))
        seen = Observed(observation, action, jnp.zeros(self.count), jnp.ones(self.count, bool))
        return envs, seen, changed

    def _first_fault(self, fault: Array, rollout: Rollout, changed: Array, ticks: Array) -> Array:
        """`changed` says, for each step, copy and part, whether storing it changed a value."""
        parts = self.program.task.observations.parts

        def invalid(observation: Parts) -> list[Array]:
            return [~p.flatten(p.valid(x)).all(-1) for p, x in zip(parts, observation, strict=True)]

        # A policy that has diverged is to blame for what its actions cause.
        acted = jnp.isfinite(rollout.action).reshape(*rollout.reward.shape, -1).all(-1)
        from_reset = [x & rollout.step.first for x in invalid(rollout.step.observation)]
        from_step = [*invalid(rollout.next_observation), ~jnp.isfinite(rollout.reward)]
        from_step += jnp.unstack(changed, axis=-1)
        bad = jnp.stack([*from_reset, *(x & acted for x in from_step)], axis=-1)

        def locate() -> Array:
            time, env, field = jnp.unravel_index(jnp.argmax(bad), bad.shape)
            return jnp.stack([ticks[time], env, field]).astype(jnp.int32)

        return jax.lax.cond((fault[0] < 0) & bad.any(), locate, lambda: fault)
