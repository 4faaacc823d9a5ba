"""Discrete batch-constrained Q-learning (Fujimoto et al., 2019, arXiv:1910.01708)."""

from dataclasses import dataclass
from typing import Annotated

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.algos.common import settings
from fulltilt.algos.common.critics import CriticReduction, NumCritics, mean_q
from fulltilt.algos.common.off_policy import (
    OffPolicySettings,
    Scaled,
    make_networks,
    make_scaler,
    replay_plan,
)
from fulltilt.algos.common.optimisers import make_optimiser
from fulltilt.algos.offline.discrete_q import (
    Epsilon,
    GreedyPolicy,
    discrete_action,
    double_q_target,
    huber_bellman_loss,
)
from fulltilt.extend import (
    MLP,
    ActionSpec,
    Categorical,
    Critics,
    Metrics,
    Plan,
    Scaler,
    Setting,
    Task,
    TimeStep,
    TrainState,
    Transitions,
    masked,
    polyak_update,
)


class State(eqx.Module):
    critics: TrainState[Critics]
    target_critics: Critics
    # The logits of the policy that made the dataset.
    behaviour: TrainState[MLP]
    scaler: Scaler
    actions: ActionSpec = eqx.field(static=True)


@dataclass(frozen=True, kw_only=True)
class BCQ(OffPolicySettings):
    """Q-learning among the actions that the dataset makes likely: offline, for discrete actions.

    Example:
        >>> run = ft.train(ft.BCQ(), "log.csv", steps=50_000)
    """

    action_kinds = ("discrete", "multi-discrete")

    tau: settings.Tau = 0.005
    num_critics: NumCritics = 1
    critic_reduction: CriticReduction = "min"
    layer_norm: settings.LayerNorm = False
    threshold: Annotated[
        float,
        Setting("Least probability of an allowed action, relative to the likeliest.", high=1),
    ] = 0.3
    epsilon: Epsilon = 0.05

    def plan(self) -> Plan:
        return replay_plan(self, self.update)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        behaviour_key, critic_key = jax.random.split(key)
        networks, optimiser = make_networks(self, task), make_optimiser(self)
        critics = Critics.of(networks, self.num_critics, critic_key, layer_norm=self.layer_norm)
        return State(
            critics=TrainState.of(critics, optimiser),
            target_critics=critics,
            behaviour=TrainState.of(networks.mlp(task.actions.choices, behaviour_key), optimiser),
            scaler=make_scaler(self, task),
            actions=task.actions,
        )

    def policy(self, state: State) -> Scaled[GreedyPolicy]:
        greedy = GreedyPolicy(state.critics.net, state.actions, state.behaviour.net, self.threshold)
        return Scaled(greedy, state.scaler)

    def act(
        self, policy: Scaled, memory: PyTree, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        epsilon = self.epsilon if explore else 0
        return discrete_action(policy, step, epsilon, key), memory, ()

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        batch = state.scaler.batch(batch)
        choice = state.actions.to_choice(batch.action)
        optimiser = make_optimiser(self, self.learning_rate)

        # Double Q-learning, whose next action is the best that the behaviour model allows.
        policy = self.policy(state).net
        target = double_q_target(policy, state.target_critics, batch, self.critic_reduction)
        critics, metrics = state.critics.minimise(
            lambda net: huber_bellman_loss(net.table(batch.observation), choice, target), optimiser
        )

        # The behaviour model clones the dataset's actions.
        def cloning_loss(net: MLP) -> tuple[Array, Metrics]:
            logits = masked(net(batch.observation), state.actions.choice_mask(batch.action_mask))
            loss = -Categorical(logits).log_prob(choice).mean()
            return loss, {"cloning_loss": loss}

        behaviour, cloning_metrics = state.behaviour.minimise(cloning_loss, optimiser)
        target_critics = polyak_update(state.target_critics, critics.net, self.tau)
        state = State(critics, target_critics, behaviour, state.scaler, state.actions)
        return state, metrics | cloning_metrics

    def logits(self, policy: Scaled[GreedyPolicy], observation: Array) -> Array:
        return policy(observation)

    def critic(self, state: State) -> Scaled[Critics]:
        return Scaled(state.critics.net, state.scaler)

    def q_values(self, critic: Scaled[Critics], observation: Array, action: Array) -> Array:
        return mean_q(critic, observation, action)
