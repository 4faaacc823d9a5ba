"""Discrete batch-constrained Q-learning (Fujimoto et al., 2019, arXiv:1910.01708)."""

from dataclasses import dataclass
from typing import Annotated

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.bellman import NumCritics, WithCritics
from fulltilt.algos.common.discrete import Chooser, Epsilon, double_q_loss
from fulltilt.algos.common.off_policy import Scaled
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.distributions import Categorical
from fulltilt.nets.heads import Critics
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained, track


class State(eqx.Module):
    critics: Trained[Critics]
    target_critics: Critics
    behaviour: Trained[MLP]
    scaler: Scaler
    actions: ActionSpec = eqx.field(static=True)


@dataclass(frozen=True, kw_only=True)
class BCQ(WithCritics):
    """Q-learning among the actions that the log makes likely: offline, for discrete actions."""

    action_kinds = ("discrete", "multi-discrete")

    num_critics: NumCritics = 1
    threshold: Annotated[
        float, Setting("Least chance of an allowed action, over the likeliest one's.", high=1)
    ] = 0.3
    epsilon: Epsilon = 0.05

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        (behaviour_key, critic_key), build = jax.random.split(key), self.builder(task)
        behaviour = Trained.of(build.mlp(task.actions.choices, behaviour_key))
        critics = Critics.of(build, self.num_critics, critic_key)
        return State(Trained.of(critics), critics, behaviour, self.scaler(task), task.actions)

    def acting_net(self, state: State) -> Chooser:
        return Chooser(state.critics.net, state.actions, state.behaviour.net, self.threshold)

    def choose(self, net: Chooser, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        return net.act(step.observation, key, self.epsilon * explore)

    def logits(self, policy: Scaled, observation: Array) -> Array:
        return policy.net(policy.scaler(observation))

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        q_loss = double_q_loss(self, self.acting_net(state), state.target_critics, batch)
        critics, metrics = state.critics.descend(
            lambda net: q_loss(net.table(batch.observation)), self.learning_rate
        )

        def cloning_loss(net: MLP) -> tuple[Array, Metrics]:
            choice = state.actions.to_choice(batch.action)
            loss = -Categorical(net(batch.observation)).log_prob(choice).mean()
            return loss, {"cloning_loss": loss}

        behaviour, cloning = state.behaviour.descend(cloning_loss, self.learning_rate)
        targets = track(state.target_critics, critics.net, self.tau)
        return State(critics, targets, behaviour, state.scaler, state.actions), metrics | cloning
