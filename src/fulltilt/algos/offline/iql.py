"""Implicit Q-learning (Kostrikov et al., 2022, arXiv:2110.06169)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.advantage_weighted import AdvantageWeighted
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.losses import expectile_loss
from fulltilt.nets.heads import BoundedGaussian, Critics
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained, track


class State(NamedTuple):
    actor: Trained[BoundedGaussian]
    critics: Trained[Critics]
    target_critics: Critics
    value: Trained[MLP]
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class IQL(AdvantageWeighted):
    """Implicit Q-learning, which values only logged actions: offline, for continuous actions."""

    expectile: Annotated[
        float, Setting("Of the logged actions' values that V aims for (0.5: their mean).", high=1)
    ] = 0.7

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        (actor_key, critic_key, value_key), build = jax.random.split(key, 3), self.builder(task)
        actor = Trained.of(BoundedGaussian.of(build, actor_key))
        critics = Critics.of(build, self.num_critics, critic_key)
        value = Trained.of(build.mlp(1, value_key))
        return State(actor, Trained.of(critics), critics, value, self.scaler(task))

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        # All three losses read the networks as they stood before this update.
        q = self.reduce(state.target_critics(batch.observation, batch.action))
        next_value = state.value.net(batch.next_observation)[:, 0]

        def value_loss(value: MLP) -> tuple[Array, tuple[Array, Array]]:
            advantage = q - value(batch.observation)[:, 0]
            loss = expectile_loss(advantage, self.expectile).mean()
            return loss, (loss, advantage)

        value, (loss, advantage) = state.value.descend(value_loss, self.learning_rate)
        actor, actor_metrics = state.actor.descend(
            lambda net: self.cloning_loss(net(batch.observation).log_prob(batch.action), advantage),
            self.learning_rate,
        )
        critics, metrics = self.fit_critics(state.critics, batch, next_value)
        targets = track(state.target_critics, critics.net, self.tau)
        metrics |= {**actor_metrics, "value_loss": loss}
        return State(actor, critics, targets, value, state.scaler), metrics
