"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.bellman import WithCritics
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.distributions import squashed_sample
from fulltilt.nets.heads import Critics, wide_gaussian
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained, track

InitialTemperature = Annotated[
    float, Setting("Weight of the entropy at the start; it is then learned.", low=1e-12)
]


class State(NamedTuple):
    actor: Trained[MLP]
    critics: Trained[Critics]
    target_critics: Critics
    log_temperature: Trained[Array]
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class SAC(WithCritics):
    """Soft actor-critic: off-policy, for bounded continuous actions."""

    initial_temperature: InitialTemperature = 1.0
    target_entropy: Annotated[
        float,
        Setting("Entropy that the temperature aims for, for each action dimension.", low=-1000),
    ] = -1.0

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        (actor_key, critic_key), build = jax.random.split(key), self.builder(task)
        actor = Trained.of(build.mlp(2 * task.actions.size, actor_key))
        critics = Critics.of(build, self.num_critics, critic_key)
        log_temperature = Trained.of(jnp.log(jnp.float32(self.initial_temperature)))
        return State(actor, Trained.of(critics), critics, log_temperature, self.scaler(task))

    def choose(self, net: MLP, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        unsquashed = wide_gaussian(net, step.observation)
        return jnp.tanh(unsquashed.sample(key) if explore else unsquashed.mode())

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        noise, next_noise = jax.random.normal(key, (2, *batch.action.shape))
        next_action, next_log_prob = squashed_sample(
            wide_gaussian(state.actor.net, batch.next_observation), next_noise
        )
        next_q = self.reduce(state.target_critics(batch.next_observation, next_action))
        next_value = next_q - jnp.exp(state.log_temperature.net) * next_log_prob
        critics, metrics = self.fit_critics(state.critics, batch, next_value)
        state, actor_metrics = self.improve(state._replace(critics=critics), batch, noise)
        return state, metrics | actor_metrics

    def improve(self, state: State, batch: Transitions, noise: Array) -> tuple[State, Metrics]:
        """All that follows the critics' step: the actor, the temperature and the targets."""
        critics, temperature = state.critics.net, jnp.exp(state.log_temperature.net)

        def loss(actor: MLP) -> tuple[Array, Metrics]:
            action, log_prob = squashed_sample(wide_gaussian(actor, batch.observation), noise)
            q = self.reduce(critics(batch.observation, action))
            loss = jnp.mean(temperature * log_prob - q)
            return loss, {"actor_loss": loss, "entropy": -log_prob.mean()}

        actor, metrics = state.actor.descend(loss, self.learning_rate)
        excess_entropy = metrics["entropy"] - self.target_entropy * batch.action.shape[-1]
        log_temperature, _ = state.log_temperature.descend(
            lambda log_temperature: (log_temperature * excess_entropy, None), self.learning_rate
        )
        targets = track(state.target_critics, critics, self.tau)
        state = state._replace(actor=actor, target_critics=targets, log_temperature=log_temperature)
        return state, metrics | {"temperature": temperature}
