"""A new algorithm in one file: Munchausen DQN (Vieillard et al., 2020, arXiv:2007.14430).

From this folder: fulltilt train munchausen:MunchausenDQN CartPole-v1 --steps 50000
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fulltilt.extend import (
    MLP,
    Adam,
    Algorithm,
    FromReplay,
    Plan,
    Setting,
    Task,
    TimeStep,
    TrainState,
    Transitions,
    epsilon_greedy,
    masked,
    pick,
    polyak_update,
)


class State(NamedTuple):
    q: TrainState[MLP]
    target: MLP


@dataclass(frozen=True, kw_only=True)
class MunchausenDQN(Algorithm):
    """Soft Q-learning that adds the log of the policy to the reward."""

    action_kinds = ("discrete",)
    supports_action_masks = True

    hidden: Annotated[tuple[int, ...], Setting("Widths of the hidden layers.", low=1)] = (64, 64)
    num_envs: Annotated[int, Setting("Environments, or agents, that act side by side.", low=1)] = 1
    batch_size: Annotated[int, Setting("Transitions in each update.", low=1)] = 64
    learning_rate: Annotated[float, Setting("Adam's step size.")] = 5e-4
    learning_starts: Annotated[int, Setting("Random steps before the first update.")] = 1_000
    buffer_size: Annotated[int, Setting("Transitions that replay holds.", low=1)] = 100_000
    gamma: Annotated[float, Setting("Discount of future rewards.", high=1)] = 0.99
    temperature: Annotated[float, Setting("Temperature of the softmax policy.", low=1e-6)] = 0.03
    alpha: Annotated[float, Setting("Weight of the log of the policy.", high=1)] = 0.9
    epsilon: Annotated[float, Setting("Probability of a random action.", high=1)] = 0.1

    def plan(self) -> Plan:
        return Plan(
            stages=(FromReplay(self.update, self.batch_size, self.gamma),),
            num_envs=self.num_envs,
            buffer_size=self.buffer_size,
            learning_starts=self.learning_starts,
            random_steps=self.learning_starts,
        )

    def init(self, key: Array, task: Task) -> State:
        q = MLP(task.observations.size, self.hidden, task.actions.choices, key=key)
        return State(TrainState.of(q), q)

    def policy(self, state: State) -> MLP:
        return state.q.net

    def act(
        self, policy: MLP, memory: Any, step: TimeStep, key: Array, explore: bool
    ) -> tuple[Array, Any, Any]:
        q = masked(policy(step.observation), step.action_mask)
        action = epsilon_greedy(q, self.epsilon, key, step.action_mask) if explore else q.argmax(-1)
        return action, memory, ()

    def update(self, state: State, batch: Transitions, key: Array) -> tuple[State, dict]:
        def soft_value(q: Array) -> Array:
            return self.temperature * jax.nn.logsumexp(q / self.temperature, axis=-1)

        target_q = masked(state.target(batch.observation), batch.action_mask)
        next_q = masked(state.target(batch.next_observation), batch.next_action_mask)
        scaled_log_policy = jnp.clip(pick(target_q, batch.action) - soft_value(target_q), -1, 0)
        target = batch.reward + self.alpha * scaled_log_policy + batch.discount * soft_value(next_q)

        def loss(net: MLP) -> tuple[Array, dict]:
            q = pick(net(batch.observation), batch.action)
            error = jnp.mean((q - target) ** 2)
            return error, {"critic_loss": error, "q": q.mean()}

        q, metrics = state.q.minimise(loss, Adam(self.learning_rate))
        return State(q, polyak_update(state.target, q.net, 0.01)), metrics
