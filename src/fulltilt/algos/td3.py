"""Twin delayed DDPG (Fujimoto et al., 2018, arXiv:1802.09477)."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.bellman import fit_critics
from fulltilt.algos.off_policy import OffPolicy
from fulltilt.core.algorithm import Metrics, Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.settings import LearningRate, Setting, Tau
from fulltilt.nets.heads import Critics
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.nets.optimiser import Trained, track

NumCritics = Annotated[int, Setting("Critics; the target takes the smallest.", low=1, high=100)]
PolicyDelay = Annotated[int, Setting("Updates for each step of the actor and the targets.", low=1)]
TargetNoise = Annotated[float, Setting("Standard deviation of the noise on the target's action.")]


class State(NamedTuple):
    actor: Trained[MLP]
    critics: Trained[Critics]
    target_actor: MLP
    target_critics: Critics
    scaler: Scaler
    # Kept so that updates which skip the actor still have a loss to report.
    actor_loss: Array


class Policy(NamedTuple):
    actor: MLP
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class TD3(OffPolicy):
    """Twin delayed DDPG: off-policy, for bounded continuous actions."""

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    learning_rate: LearningRate = 1e-3
    tau: Tau = 0.005
    exploration_noise: Annotated[
        float, Setting("Standard deviation of the noise on actions, whose range is -1 to 1.")
    ] = 0.1
    num_critics: NumCritics = 2
    policy_delay: PolicyDelay = 2
    target_noise: TargetNoise = 0.2
    target_noise_clip: Annotated[float, Setting("Limit on the target's noise.")] = 0.5

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        actor_key, critic_key = jax.random.split(key)
        actor = MLP(task.observations.size, self.hidden, task.actions.size, key=actor_key)
        critics = Critics(task, self.hidden, self.num_critics, key=critic_key)
        return State(
            Trained.of(actor), Trained.of(critics), actor, critics, Scaler.of(task), jnp.zeros(())
        )

    def policy(self, state: State) -> Policy:
        return Policy(state.actor.net, state.scaler)

    def act(
        self, policy: Policy, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        action = jnp.tanh(policy.actor(policy.scaler(step.observation)))
        if explore:
            action += self.exploration_noise * jax.random.normal(key, action.shape)
        return jnp.clip(action, -1, 1), memory, ()

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        batch = batch._replace(
            observation=state.scaler(batch.observation),
            next_observation=state.scaler(batch.next_observation),
        )
        next_action = jnp.tanh(state.target_actor(batch.next_observation))
        if self.target_noise:
            noise = self.target_noise * jax.random.normal(key, next_action.shape)
            noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
            next_action = jnp.clip(next_action + noise, -1, 1)
        next_q = state.target_critics(batch.next_observation, next_action).min(0)
        critics, metrics = fit_critics(state.critics, batch, next_q, self.learning_rate)

        def step_actor_and_targets(state: State) -> State:
            def loss(actor: MLP) -> tuple[Array, Array]:
                action = jnp.tanh(actor(batch.observation))
                value = self.actor_loss(critics.net.first(batch.observation, action), action, batch)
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

    def actor_loss(self, q: Array, action: Array, batch: Transitions) -> Array:
        return -q.mean()
