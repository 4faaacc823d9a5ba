"""Advantage-weighted actor-critic (Nair et al., 2020, arXiv:2006.09359)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.bellman import WithCritics
from fulltilt.core.algorithm import Metrics, Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.settings import Setting
from fulltilt.maths.values import advantage_weights
from fulltilt.nets.heads import BoundedGaussian, Critics
from fulltilt.nets.normalisers import Scaler
from fulltilt.nets.optimiser import Trained, track


class State(NamedTuple):
    actor: Trained[BoundedGaussian]
    critics: Trained[Critics]
    target_critics: Critics
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class AdvantageWeighted(WithCritics):
    """The actor clones the logged actions, and weighs the better ones more."""

    beta: Annotated[
        float, Setting("An action's weight is exp(beta x advantage); 0 gives plain cloning.")
    ] = 3.0
    max_weight: Annotated[float, Setting("Limit on that weight.", low=1)] = 100.0

    def choose(
        self, net: BoundedGaussian, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> Array:
        return net.act(step.observation, key, explore)

    def cloning_loss(self, log_prob: Array, advantage: Array) -> tuple[Array, Metrics]:
        weight = advantage_weights(self.beta * advantage, self.max_weight)
        loss = -(weight * log_prob).mean()
        return loss, {"actor_loss": loss, "weight": weight.mean()}


@dataclass(frozen=True, kw_only=True)
class AWAC(AdvantageWeighted):
    """Advantage-weighted actor-critic: offline and then online, for continuous actions."""

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        (actor_key, critic_key), build = jax.random.split(key), self.builder(task)
        actor = Trained.of(BoundedGaussian.of(build, actor_key))
        critics = Critics.of(build, self.num_critics, critic_key)
        return State(actor, Trained.of(critics), critics, self.scaler(task))

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        own_key, next_key = jax.random.split(key)
        next_action = state.actor.net.act(batch.next_observation, next_key, True)
        next_value = self.reduce(state.target_critics(batch.next_observation, next_action))
        critics, metrics = self.fit_critics(state.critics, batch, next_value)

        def loss(actor: BoundedGaussian) -> tuple[Array, Metrics]:
            gaussian = actor(batch.observation)
            own = jax.lax.stop_gradient(gaussian.sample(own_key).clip(-1, 1))
            logged_q, own_q = (
                self.reduce(critics.net(batch.observation, a)) for a in (batch.action, own)
            )
            return self.cloning_loss(gaussian.log_prob(batch.action), logged_q - own_q)

        actor, actor_metrics = state.actor.descend(loss, self.learning_rate)
        targets = track(state.target_critics, critics.net, self.tau)
        return State(actor, critics, targets, state.scaler), metrics | actor_metrics
