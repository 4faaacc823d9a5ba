"""Environments whose `info` follows from their time, and algorithms that check what they get."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from plain_envs import Gated, NestedReporter, Reporter, allowed_at, report

import fulltilt as ft
from fulltilt.core.algorithm import Algorithm
from fulltilt.core.plan import Plan, Stage
from fulltilt.samplers.rollouts import FromRollout
from fulltilt.samplers.transitions import TransitionSampler

INFO = {
    "turn": spaces.Discrete(2),
    "pair": spaces.Box(-np.inf, np.inf, (2,)),
    "cost": spaces.Box(0, np.inf, ()),
}


def jax_report(time):
    return {"turn": time % 2, "pair": jnp.stack([time, -time], -1), "cost": 10.0 * time}


def mistakes(info, time):
    expected = jax_report(time)
    return sum((info[key] != expected[key]).sum() for key in INFO)


@dataclass(frozen=True, kw_only=True)
class InfoAuditor(Algorithm):
    """Acts with info["turn"], so it earns 2 in 5 steps. It counts every value that is wrong."""

    num_envs: int = 2
    unrolls: int = 0
    history: int = 1
    reads_info: bool = True
    replays: bool = True

    def info_spaces(self, task):
        return INFO

    def plan(self):
        replay = Stage(self.from_replay, TransitionSampler(16, 1.0, extras=True))
        stages = (FromRollout(self.from_rollout), *[replay] * self.replays)
        return Plan(
            stages, self.num_envs, 4, buffer_size=400, unrolls=self.unrolls, history=self.history
        )

    def init(self, key, task):
        return {"unused": jnp.zeros(())}

    def time_of(self, observation):
        return observation[..., -1]

    def act(self, policy, memory, step, key, explore):
        time = self.time_of(step.observation)
        action = step.info["turn"] if self.reads_info else (time % 2 == 1).astype(int)
        return action, memory, {"time": time, "cost": step.info["cost"]}

    def from_rollout(self, state, rollout, key):
        time = rollout.extras["time"]
        wrong = mistakes(rollout.step.info, time) + mistakes(rollout.next_info, time + 1)
        wrong += (rollout.reward != time % 2).sum() + (rollout.step.first != (time == 0)).sum()
        return state, {"wrong_count": wrong, "ended_count": rollout.terminated.sum()}

    def from_replay(self, state, batch, key):
        time = self.time_of(batch.observation)
        wrong = mistakes(batch.info, time) + mistakes(batch.next_info, time + 1)
        wrong += (self.time_of(batch.next_observation) != time + 1).sum()
        wrong += (batch.extras["time"] != time).sum() + (batch.extras["cost"] != 10 * time).sum()
        return state, {"wrong_in_replay_count": wrong}


@dataclass(frozen=True, kw_only=True)
class TreeAuditor(InfoAuditor):
    """Reads `NestedReporter`'s observation as a tree. Its time is wrong if any array is."""

    observation_format = "tree"

    def time_of(self, observation):
        time, (category, image) = observation["time"][..., 0], observation["more"]
        assert (category.dtype, image.dtype) == (jnp.int32, jnp.uint8)
        error = jnp.abs(category - time) + jnp.abs(image[..., 1, 1] - time)
        if self.history > 1:
            # An episode's first frame stands in for those before it.
            error = error.sum(-1) + jnp.abs(time[..., -2] - jnp.maximum(time[..., -1] - 1, 0))
            time = time[..., -1]
        return time + 0.25 * jnp.minimum(error, 1)


class JaxReporter(ft.JaxEnv):
    observation_space, action_space = Reporter.observation_space, Reporter.action_space

    def __init__(self, change=dict):
        self.change = change

    def reset(self, key):
        return 0, self.observe(jnp.int32(0)), {"turn": 0, "text": "unused"}

    def step(self, time, action, key):
        time += 1
        info = self.change(jax_report(time) | {"text": "unused"})
        return time, self.observe(time), action, time == 5, info

    def observe(self, time):
        return time[None].astype(float)


class NestedJaxReporter(JaxReporter):
    observation_space = NestedReporter.observation_space

    def observe(self, time):
        return {"time": super().observe(time), "more": (time, jnp.full((2, 2), time, "uint8"))}


class BatchedJaxReporter(ft.BatchedJaxEnv):
    """Its even copies end after 5 steps, and its odd ones after 3."""

    observation_space, action_space = Reporter.observation_space, Reporter.action_space

    def reset(self, key, num_envs):
        return {"time": jnp.zeros(num_envs, int), "calls": 0}, jnp.zeros((num_envs, 1))

    def step(self, state, action, key):
        final = state["time"] + 1
        ended = final == 5 - 2 * (jnp.arange(len(final)) % 2)
        time = jnp.where(ended, 0, final)
        info = jax_report(time) | {"final_obs": final[:, None], "final_info": jax_report(final)}
        state = {"time": time, "calls": state["calls"] + 1}
        return state, time[:, None], action, ended, ended & False, info


def rows_of(times):
    return {key: np.array([report(time)[key] for time in times]) for key in INFO}


MASKS = jnp.array([allowed_at(time) for time in range(6)])


class JaxGated(ft.JaxEnv):
    """`Gated`, compiled. A forbidden action earns NaN, which stops the run."""

    action_space, max_episode_steps = Gated.action_space, 5

    def __init__(self, where="info", table=MASKS):
        self.where, self.table = where, table
        self.observation_space = Gated(where).observation_space
        if where == "method":
            self.action_masks = lambda time: table[time]

    def reset(self, key):
        return 0, *self.report(jnp.int32(0))

    def step(self, time, action, key):
        observation, info = self.report(time + 1)
        reward = jnp.where(MASKS[time, action], action, jnp.nan)
        late = {"action_mask": self.table[time]} if self.where == "step" else {}
        return time + 1, observation, reward, False, info | late

    def report(self, time):
        observation, mask = time[None].astype(float), {"action_mask": self.table[time]}
        info = {"time": time, "early": jnp.where(time == 1, 0.5, jnp.nan), "is_success": time == 5}
        if self.where == "observation":
            return {"time": observation, **mask}, info
        return observation, info | (mask if self.where == "info" else {})


class BatchedJaxGated(ft.BatchedJaxEnv):
    """Its even copies end after 5 steps, and its odd ones after 3."""

    observation_space, action_space = Gated().observation_space, Gated.action_space

    def reset(self, key, num_envs):
        time = jnp.zeros(num_envs, int)
        return time, time[:, None], {"action_mask": MASKS[time]}

    def step(self, before, action, key):
        final, reward = before + 1, jnp.where(MASKS[before, action], action, jnp.nan)
        ended = final == 5 - 2 * (jnp.arange(len(final)) % 2)
        time = jnp.where(ended, 0, final)
        info = {"action_mask": MASKS[time], "time": time, "final_info": {"time": final}}
        return (
            time,
            time[:, None],
            reward,
            ended,
            ended & False,
            info | {"final_obs": final[:, None]},
        )


@dataclass(frozen=True, kw_only=True)
class Greedy(Algorithm):
    """Values action a at a, and takes the highest that is allowed. It has nothing to compile."""

    supports_action_masks = True
    num_envs: int = 2
    unrolls: int = 0

    def plan(self):
        return Plan((FromRollout(self.update),), self.num_envs, 4, unrolls=self.unrolls)

    def init(self, key, task):
        return jnp.arange(3.0)

    def q_values(self, critic, observation, action):
        return jnp.broadcast_to(critic[None], (len(action), 3))

    def act(self, policy, memory, step, key, explore):
        q = self.q_values(policy, None, step.first)
        allowed = True if step.action_mask is None else step.action_mask
        return jnp.where(allowed, q, -1).argmax(1), memory, ()

    def update(self, state, rollout, key):
        return state, {}
