"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.bellman import fit_critics
from fulltilt.algos.off_policy import OffPolicy
from fulltilt.core.algorithm import Metrics, Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.settings import Setting, Tau
from fulltilt.maths.distributions import Gaussian, squashed_sample
from fulltilt.nets.heads import Critics
from fulltilt.nets.mlp import MLP
from fulltilt.nets.optimiser import Trained, track


class State(NamedTuple):
    actor: Trained[MLP]
    critics: Trained[Critics]
    target_critics: Critics
    log_temperature: Trained[Array]


def gaussian(actor: MLP, observation: Array) -> Gaussian:
    mean, log_std = jnp.split(actor(observation), 2, axis=-1)
    return Gaussian(mean, jnp.clip(log_std, -20, 2))


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic: off-policy, for bounded continuous actions."""

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    tau: Tau = 0.005
    initial_temperature: Annotated[
        float, Setting("Weight of the entropy at the start; it is then learned.", low=1e-12)
    ] = 1.0
    target_entropy: Annotated[
        float,
        Setting("Entropy that the temperature aims for, for each action dimension.", low=-1000),
    ] = -1.0

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        actor_key, critic_key = jax.random.split(key)
        actor = MLP(task.observations.size, self.hidden, 2 * task.actions.size, key=actor_key)
        critics = Critics(task, self.hidden, 2, key=critic_key)
        log_temperature = jnp.log(jnp.float32(self.initial_temperature))
        return State(Trained.of(actor), Trained.of(critics), critics, Trained.of(log_temperature))

    def policy(self, state: State) -> MLP:
        return state.actor.net

    def act(
        self, policy: MLP, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        unsquashed = gaussian(policy, step.observation)
        return jnp.tanh(unsquashed.sample(key) if explore else unsquashed.mode()), memory, ()

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        noise, next_noise = jax.random.normal(key, (2, *batch.action.shape))
        temperature = jnp.exp(state.log_temperature.net)

        next_action, next_log_prob = squashed_sample(
            gaussian(state.actor.net, batch.next_observation), next_noise
        )
        next_q = state.target_critics(batch.next_observation, next_action).min(0)
        critics, metrics = fit_critics(
            state.critics, batch, next_q - temperature * next_log_prob, self.learning_rate
        )

        def actor_loss(actor: MLP) -> tuple[Array, Metrics]:
            action, log_prob = squashed_sample(gaussian(actor, batch.observation), noise)
            loss = jnp.mean(temperature * log_prob - critics.net(batch.observation, action).min(0))
            return loss, {"actor_loss": loss, "entropy": -log_prob.mean()}

        actor, actor_metrics = state.actor.descend(actor_loss, self.learning_rate)
        excess_entropy = actor_metrics["entropy"] - self.target_entropy * batch.action.shape[-1]
        log_temperature, _ = state.log_temperature.descend(
            lambda log_temperature: (log_temperature * excess_entropy, None), self.learning_rate
        )
        target_critics = track(state.target_critics, critics.net, self.tau)
        metrics |= {**actor_metrics, "temperature": temperature}
        return State(actor, critics, target_critics, log_temperature), metrics
