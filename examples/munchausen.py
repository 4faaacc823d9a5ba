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
    Algorithm,
    FromReplay,
    Plan,
    Setting,
    Task,
    TimeStep,
    Trained,
    Transitions,
    track,
)


class State(NamedTuple):
    q: Trained[MLP]
    target: MLP


@dataclass(frozen=True, kw_only=True)
class MunchausenDQN(Algorithm):
    """Soft Q-learning that adds the log of the policy to the reward."""

    action_kinds = ("discrete",)

    hidden: Annotated[tuple[int, ...], Setting("Widths of the hidden layers.", low=1)] = (64, 64)
    batch_size: Annotated[int, Setting("Transitions in each update.", low=1)] = 64
    learning_rate: Annotated[float, Setting("Adam's step size.")] = 5e-4
    learning_starts: Annotated[int, Setting("Random steps before the first update.")] = 1_000
    buffer_size: Annotated[int, Setting("Transitions that replay holds.", low=1)] = 100_000
    gamma: Annotated[float, Setting("Discount of future rewards.", high=1)] = 0.99
    temperature: Annotated[float, Setting("Of the softmax policy.", low=1e-6)] = 0.03
    alpha: Annotated[float, Setting("Weight of the log of the policy.", high=1)] = 0.9
    epsilon: Annotated[float, Setting("Chance of a random action.", high=1)] = 0.1

    def plan(self) -> Plan:
        return Plan(
            stages=(FromReplay(self.update, self.batch_size, self.gamma),),
            buffer_size=self.buffer_size,
            learning_starts=self.learning_starts,
            random_steps=self.learning_starts,
        )

    def init(self, key: Array, task: Task) -> State:
        q = MLP(task.observations.size, self.hidden, task.actions.choices, key=key)
        return State(Trained.of(q), q)

    def policy(self, state: State) -> MLP:
        return state.q.net

    def act(
        self, policy: MLP, memory: Any, step: TimeStep, key: Array, explore: bool
    ) -> tuple[Array, Any, Any]:
        q = policy(step.observation)
        action = q.argmax(-1)
        if explore:
            whether, which = jax.random.uniform(key, (2, len(q)))
            action = jnp.where(whether < self.epsilon, (which * q.shape[-1]).astype(int), action)
        return action, memory, ()

    def update(self, state: State, batch: Transitions, key: Array) -> tuple[State, dict]:
        def soft_value(q: Array) -> Array:
            return self.temperature * jax.nn.logsumexp(q / self.temperature, axis=-1)

        def taken(q: Array) -> Array:
            return jnp.take_along_axis(q, batch.action[:, None], axis=-1)[:, 0]

        now, after = state.target(batch.observation), state.target(batch.next_observation)
        scaled_log_policy = jnp.clip(taken(now) - soft_value(now), -1, 0)
        target = batch.reward + self.alpha * scaled_log_policy + batch.discount * soft_value(after)

        def loss(net: MLP) -> tuple[Array, dict]:
            q = taken(net(batch.observation))
            error = jnp.mean((q - target) ** 2)
            return error, {"critic_loss": error, "q": q.mean()}

        q, metrics = state.q.descend(loss, self.learning_rate)
        return State(q, track(state.target, q.net, 0.01)), metrics
