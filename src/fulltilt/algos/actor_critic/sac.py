"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.algos.common.critics import actor_optimiser, mean_q, reduce_critics, regress_critics
from fulltilt.algos.common.gaussian_actors import squashed_action, state_dependent_gaussian
from fulltilt.algos.common.max_entropy import (
    MaxEntropySettings,
    init_log_temperature,
    tune_temperature,
)
from fulltilt.algos.common.off_policy import Scaled, make_networks, make_scaler, replay_plan
from fulltilt.algos.common.optimisers import make_optimiser
from fulltilt.extend import (
    MLP,
    Critics,
    Metrics,
    Plan,
    Scaler,
    Task,
    TimeStep,
    TrainState,
    Transitions,
    polyak_update,
)


class State(NamedTuple):
    actor: TrainState[MLP]
    critics: TrainState[Critics]
    target_critics: Critics
    log_temperature: TrainState[Array]
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class SAC(MaxEntropySettings):
    """Soft actor-critic: off-policy, for bounded continuous actions.

    Example:
        >>> run = ft.train(ft.SAC(), "Pendulum-v1", steps=20_000)
    """

    state_family = "sac"

    def plan(self) -> Plan:
        return replay_plan(self, self.update)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        actor_key, critic_key = jax.random.split(key)
        networks, optimiser = make_networks(self, task), make_optimiser(self)
        critics = Critics.of(networks, self.num_critics, critic_key)
        return State(
            actor=TrainState.of(networks.mlp(2 * task.actions.size, actor_key), optimiser),
            critics=TrainState.of(critics, optimiser),
            target_critics=critics,
            log_temperature=init_log_temperature(self),
            scaler=make_scaler(self, task),
        )

    def policy(self, state: State) -> Scaled[MLP]:
        return Scaled(state.actor.net, state.scaler)

    def act(
        self, policy: Scaled[MLP], memory: PyTree, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        return squashed_action(policy(step.observation), key, explore), memory, ()

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        batch = state.scaler.batch(batch)
        noise, next_noise = jax.random.normal(key, (2, *batch.action.shape))
        temperature = jnp.exp(state.log_temperature.net)

        # The critics regress on r + gamma * (min Q'(s', a') - alpha * log pi(a' | s')), a' ~ pi.
        next_policy = state_dependent_gaussian(state.actor.net(batch.next_observation))
        next_action, next_log_prob = next_policy.squashed_sample(next_noise)
        next_q = state.target_critics(batch.next_observation, next_action)
        next_value = reduce_critics(next_q, self.critic_reduction) - temperature * next_log_prob
        target = batch.reward + batch.discount * next_value
        critics, metrics = regress_critics(self, state.critics, batch, target)

        # The actor minimises alpha * log pi(a | s) - min Q(s, a), with a reparameterised.
        def actor_loss(actor: MLP) -> tuple[Array, Metrics]:
            policy = state_dependent_gaussian(actor(batch.observation))
            action, log_prob = policy.squashed_sample(noise)
            q = reduce_critics(critics.net(batch.observation, action), self.critic_reduction)
            loss = jnp.mean(temperature * log_prob - q)
            return loss, {"actor_loss": loss, "entropy": -log_prob.mean()}

        actor, actor_metrics = state.actor.minimise(actor_loss, actor_optimiser(self))
        log_temperature = tune_temperature(
            self, state.log_temperature, actor_metrics["entropy"], batch.action.shape[-1]
        )
        target_critics = polyak_update(state.target_critics, critics.net, self.tau)
        state = State(actor, critics, target_critics, log_temperature, state.scaler)
        return state, metrics | actor_metrics | {"temperature": temperature}

    def critic(self, state: State) -> Scaled[Critics]:
        return Scaled(state.critics.net, state.scaler)

    def q_values(self, critic: Scaled[Critics], observation: Array, action: Array) -> Array:
        return mean_q(critic, observation, action)
