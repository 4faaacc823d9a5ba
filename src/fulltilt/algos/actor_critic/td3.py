"""Twin delayed DDPG (Fujimoto et al., 2018, arXiv:1802.09477)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.bellman import WithCritics
from fulltilt.algos.common.settings import LearningRate
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Count, Setting
from fulltilt.nets.heads import Critics
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained, track

PolicyDelay = Annotated[int, Count("Updates for each step of the actor and the targets.", low=1)]
TargetNoise = Annotated[float, Setting("Standard deviation of the noise on the target's action.")]


class State(NamedTuple):
    actor: Trained[MLP]
    critics: Trained[Critics]
    target_actor: MLP
    target_critics: Critics
    scaler: Scaler
    # Kept so that updates which skip the actor still have a loss to report.
    actor_loss: Array


@dataclass(frozen=True, kw_only=True)
class TD3(WithCritics):
    """Twin delayed DDPG: off-policy, for bounded continuous actions."""

    critic_layer_norm: ClassVar[bool] = False

    learning_rate: LearningRate = 1e-3
    exploration_noise: Annotated[
        float, Setting("Standard deviation of the noise on actions, whose range is -1 to 1.")
    ] = 0.1
    policy_delay: PolicyDelay = 2
    target_noise: TargetNoise = 0.2
    target_noise_clip: Annotated[float, Setting("Limit on the target's noise.")] = 0.5

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        (actor_key, critic_key), build = jax.random.split(key), self.builder(task)
        actor = build.mlp(task.actions.size, actor_key)
        critics = Critics.of(build, self.num_critics, critic_key, layer_norm=self.critic_layer_norm)
        return State(
            Trained.of(actor), Trained.of(critics), actor, critics, self.scaler(task), jnp.zeros(())
        )

    def choose(self, net: MLP, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        action = jnp.tanh(net(step.observation))
        if explore:
            action += self.exploration_noise * jax.random.normal(key, action.shape)
        return jnp.clip(action, -1, 1)

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        next_action = jnp.tanh(state.target_actor(batch.next_observation))
        if self.target_noise:
            noise = self.target_noise * jax.random.normal(key, next_action.shape)
            noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
            next_action = jnp.clip(next_action + noise, -1, 1)
        next_value = self.next_value(state.target_critics, next_action, batch)
        critics, metrics = self.fit_critics(state.critics, batch, next_value)

        def step_actor_and_targets(state: State) -> State:
            def loss(actor: MLP) -> tuple[Array, Array]:
                value = self.actor_loss(critics.net, jnp.tanh(actor(batch.observation)), batch)
                return value, value

            actor, actor_loss = state.actor.descend(loss, self.learning_rate)
            return state._replace(
                actor=actor,
                target_actor=track(state.target_actor, actor.net, self.tau),
                target_critics=track(state.target_critics, critics.net, self.tau),
                actor_loss=actor_loss,
            )

        if self.policy_delay == 1:
            state = step_actor_and_targets(state)
        else:
            due = critics.steps % self.policy_delay == 0
            state = jax.lax.cond(due, step_actor_and_targets, lambda state: state, state)
        return state._replace(critics=critics), metrics | {"actor_loss": state.actor_loss}

    def next_value(self, targets: Critics, next_action: Array, batch: Transitions) -> Array:
        return self.reduce(targets(batch.next_observation, next_action))

    def actor_loss(self, critics: Critics, action: Array, batch: Transitions) -> Array:
        return -critics.first(batch.observation, action).mean()
