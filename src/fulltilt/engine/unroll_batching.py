"""Cutting a synchronous rollout into batches of unrolls, for a plan that sets `unrolls`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.control_flow.loops import scan
from fulltilt.core.experience import Rollout
from fulltilt.core.plan import Metrics, Plan, Stage
from fulltilt.system import sharding


def for_synchronous_envs(plan: Plan) -> Plan:
    """The plan with rollouts long enough to cut into whole batches, which it takes in turn."""
    if not plan.on_policy or plan.unrolls in (0, plan.num_envs):
        return plan
    length, unrolls = plan.rollout_length, math.lcm(plan.unrolls, plan.num_envs)
    batches = unrolls // plan.unrolls

    def cut(rows: Array) -> Array:
        rest = rows.shape[2:]
        pieces = rows.reshape(unrolls // plan.num_envs, length, plan.num_envs, *rest).swapaxes(1, 2)
        return pieces.reshape(batches, plan.unrolls, length, *rest).swapaxes(1, 2)

    def in_batches(stage: Stage) -> Stage:
        def update(state: PyTree, rollout: Rollout, key: PRNGKeyArray) -> tuple[PyTree, Metrics]:
            state, metrics = scan(
                lambda state, row: stage.update(state, sharding.shard(row[0], axis=1), row[1]),
                state,
                (jax.tree.map(cut, rollout), jax.random.split(key, batches)),
            )
            return state, jax.tree.map(jnp.mean, metrics)

        gradient_steps = stage.gradient_steps * batches
        return dataclasses.replace(stage, update=update, gradient_steps=gradient_steps)

    stages = tuple(stage.to_stage() for stage in plan.stages)
    stages = tuple(in_batches(stage) if stage.sampler.on_policy else stage for stage in stages)
    return dataclasses.replace(
        plan, stages=stages, rollout_length=length * unrolls // plan.num_envs
    )
