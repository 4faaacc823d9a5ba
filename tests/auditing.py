"""An algorithm that checks the unrolls that it is given, and a check that processes have ended."""

import contextlib
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import psutil

from fulltilt.core.algorithm import Algorithm
from fulltilt.core.plan import Plan
from fulltilt.samplers.rollouts import FromRollout


@dataclass(frozen=True, kw_only=True)
class Auditor(Algorithm):
    """Counts each environment's steps in its memory, and adds up what is amiss in its unrolls."""

    num_envs: int = 5
    unrolls: int = 2

    def plan(self):
        return Plan((FromRollout(self.update),), self.num_envs, 4, unrolls=self.unrolls)

    def init(self, key, task):
        return dict.fromkeys(["next", "unrolls", "gaps", "wrong"], jnp.zeros(self.num_envs))

    def init_memory(self, task, count):
        return jnp.zeros(count), jnp.zeros(count)

    def act(self, policy, memory, step, key, explore):
        age = jnp.where(step.first, 0, memory[1] + 1)
        return step.env_index % 2, (memory[0] + 1, age), age

    def update(self, state, rollout, key):
        step, ended = rollout.step, rollout.terminated | rollout.truncated
        env, observation, next_observation = (
            step.env_index[0],
            step.observation,
            rollout.next_observation,
        )
        checks = [
            rollout.extras == observation[..., 0],
            (next_observation == observation.at[..., 0].add(1)).all(-1),
            rollout.reward == env[None] % 2,
            step.last_reward == jnp.where(step.first, 0, rollout.reward),
            step.first[1:] == ended[:-1],
            ended[:-1] | (observation[1:] == next_observation[:-1]).all(-1),
        ]
        wrong = sum((~check).sum(0) for check in checks)

        def audit(state, unroll):
            env, start, wrong = unroll
            added = {"unrolls": 1, "gaps": start != state["next"][env], "wrong": wrong}
            state |= {name: state[name].at[env].add(jnp.float32(x)) for name, x in added.items()}
            return state | {"next": state["next"].at[env].set(start + 4)}, None

        return jax.lax.scan(audit, state, (env, rollout.memory[0][0], wrong))[0], {}


def assert_all_end(processes):
    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
