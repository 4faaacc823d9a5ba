"""Advantage-weighted actor-critic (Nair et al., 2020, arXiv:2006.09359)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.advantage_weighted import AdvantageWeighted
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions
from fulltilt.core.plan import Metrics
from fulltilt.nets.heads import BoundedGaussian, Critics
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained, track


class State(NamedTuple):
    actor: Trained[BoundedGaussian]
    critics: Trained[Critics]
    target_critics: Critics
    scaler: Scaler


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
