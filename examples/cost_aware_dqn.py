"""An algorithm with its own sampler, an `info` key, an Optax optimiser and batch statistics.

A machine earns more when it is pushed, but wears if it is pushed under a high load. The environment
reports that wear as `info["cost"]`, and the reward knows nothing of it. The algorithm is Q-learning
on `reward - cost_weight * cost`. Costly steps are rare, so its sampler replays them more often.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import fulltilt as ft
from fulltilt.extend import (
    MLP,
    Algorithm,
    Metrics,
    Plan,
    ReplayBuffer,
    Setting,
    Stage,
    Task,
    TimeStep,
    TrainState,
    Transitions,
    TransitionSampler,
    epsilon_greedy,
    pick,
    polyak_update,
)


class Machine(gym.Env):
    """Action 1 pushes the machine. The observation is its load, in raw units up to 1,000."""

    observation_space = gym.spaces.Box(0, 1000, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.steps = 0
        return self.next_load(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        cost = float(action == 1 and self.load > 800)
        self.steps += 1
        return self.next_load(), 1.0 if action else 0.5, False, self.steps == 50, {"cost": cost}

    def next_load(self) -> np.ndarray:
        self.load = self.np_random.uniform(0, 1000)
        return np.array([self.load], np.float32)


@dataclass(frozen=True)
class CostlyStepsSampler(TransitionSampler):
    """Draws a step that had a cost `boost` times as often as one that had none."""

    boost: float = 4.0

    def draw(self, buffer: ReplayBuffer, size: int, key: Array) -> Array:
        cost = buffer.rows.next_info["cost"]
        holds_data = jnp.arange(len(cost))[:, None] < buffer.filled
        weights = jnp.where(holds_data, jnp.where(cost > 0, self.boost, 1.0), 0.0)
        return jax.random.choice(key, cost.size, (size,), p=weights.ravel())


class Statistics(NamedTuple):
    """Batch normalisation's mean and variance of the observation. No gradient changes them."""

    mean: Array
    variance: Array

    def normalise(self, observation: Array) -> Array:
        return (observation - self.mean[None]) * jax.lax.rsqrt(self.variance[None] + 1e-5)


class State(NamedTuple):
    q: TrainState[MLP]
    target: MLP


@dataclass(frozen=True, kw_only=True)
class CostAwareDQN(Algorithm):
    """Q-learning on the reward less a weighted cost, which comes from the environment's `info`."""

    action_kinds = ("discrete",)

    cost_weight: Annotated[float, Setting("Reward that one unit of cost is worth.")] = 2.0
    learning_rate: Annotated[float, Setting("RAdam's step size.")] = 3e-3
    gamma: Annotated[float, Setting("The discount factor.", high=1)] = 0.5

    def info_spaces(self, task: Task) -> Mapping[str, gym.Space]:
        return {"cost": gym.spaces.Box(0, np.inf, ())}

    def plan(self) -> Plan:
        stage = Stage(self.update, CostlyStepsSampler(batch_size=64, gamma=self.gamma))
        return Plan((stage,), buffer_size=2_000, learning_starts=200, random_steps=200)

    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(10.0), optax.radam(self.learning_rate))

    def init(self, key: Array, task: Task) -> State:
        size = task.observations.size
        q = MLP(size, (64, 64), task.actions.choices, key=key)
        statistics = Statistics(jnp.zeros(size), jnp.ones(size))
        return State(TrainState.of(q, self.optimiser(), statistics=statistics), q)

    def policy(self, state: State) -> tuple[MLP, Statistics]:
        return state.q.net, state.q.statistics

    def act(
        self, policy: tuple[MLP, Statistics], memory: Any, step: TimeStep, key: Array, explore: bool
    ) -> tuple[Array, Any, Any]:
        net, running = policy
        q = net(running.normalise(step.observation))
        return epsilon_greedy(q, 0.2, key) if explore else q.argmax(-1), memory, ()

    def update(self, state: State, batch: Transitions, key: Array) -> tuple[State, Metrics]:
        # Learning normalises by the batch's own statistics, and acting by their running average.
        both = jnp.concatenate([batch.observation, batch.next_observation])
        statistics = Statistics(both.mean(0), both.var(0))
        running = polyak_update(state.q.statistics, statistics, 0.01)

        cost = batch.next_info["cost"]
        next_value = state.target(statistics.normalise(batch.next_observation)).max(-1)
        target = batch.reward - self.cost_weight * cost + batch.discount * next_value

        def loss(net: MLP) -> tuple[Array, Metrics]:
            q = pick(net(statistics.normalise(batch.observation)), batch.action)
            error = jnp.mean((q - target) ** 2)
            return error, {"critic_loss": error, "batch_cost": cost.mean()}

        q, metrics = state.q.minimise(loss, self.optimiser())
        target_net = polyak_update(state.target, q.net, 0.01)
        return State(q.replace(statistics=running), target_net), metrics


if __name__ == "__main__":
    ft.train(CostAwareDQN(), Machine, steps=2_000, out="runs/machine")
    run = ft.resume("runs/machine", steps=4_000, source=Machine, algo=CostAwareDQN)
    for load in (100, 500, 700, 900):
        print(f"At a load of {load}, the policy {'pushes' if run.policy([load]) else 'eases off'}.")
