"""Conservative Q-learning (Kumar et al., 2020, arXiv:2006.04779).

For continuous actions it is built on SAC, as in the paper. For discrete ones it is built on double
DQN, as in d3rlpy, where the paper has QR-DQN.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.algos.common import fast
from fulltilt.algos.common.critics import bellman_loss, critic_optimiser, mean_q, reduce_critics
from fulltilt.algos.common.gaussian_actors import squashed_action
from fulltilt.algos.common.off_policy import Scaled, make_networks, make_scaler, replay_plan
from fulltilt.algos.common.optimisers import make_optimiser
from fulltilt.algos.offline.conservative import (
    ConservativeSettings,
    State,
    init_state,
    penalty_weight,
    propose_actions,
    score_proposals,
    soft_policy_step,
    tune_multiplier,
)
from fulltilt.algos.offline.discrete_q import (
    GreedyPolicy,
    discrete_action,
    double_q_target,
    huber_bellman_loss,
)
from fulltilt.extend import (
    ActionSpec,
    Critics,
    Metrics,
    Plan,
    Scaler,
    Task,
    TimeStep,
    TrainState,
    Transitions,
    masked,
    pick,
    polyak_update,
)


class DiscreteState(eqx.Module):
    critics: TrainState[Critics]
    target_critics: Critics
    scaler: Scaler
    log_multiplier: TrainState[Array]
    actions: ActionSpec = eqx.field(static=True)


@dataclass(frozen=True, kw_only=True)
class CQL(ConservativeSettings):
    """Conservative Q-learning lowers Q outside the dataset: for continuous or discrete actions.

    Example:
        >>> run = ft.train(ft.CQL(), "log.csv", steps=50_000)
    """

    action_kinds = ("continuous", "discrete", "multi-discrete")
    state_family = "sac"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "fast": fast.OFFLINE,
        "fast-gpu": fast.OFFLINE_GPU,
    }

    def plan(self) -> Plan:
        return replay_plan(self, self.update)

    def init(self, key: PRNGKeyArray, task: Task) -> State | DiscreteState:
        if task.actions.kind == "continuous":
            return init_state(self, key, task)
        critics = Critics.of(
            make_networks(self, task), self.num_critics, key, layer_norm=self.layer_norm
        )
        return DiscreteState(
            critics=TrainState.of(critics, make_optimiser(self)),
            target_critics=critics,
            scaler=make_scaler(self, task),
            log_multiplier=TrainState.of(jnp.zeros(()), make_optimiser(self)),
            actions=task.actions,
        )

    def policy(self, state: State | DiscreteState) -> Scaled:
        if isinstance(state, DiscreteState):
            return Scaled(GreedyPolicy(state.critics.net, state.actions), state.scaler)
        return Scaled(state.actor.net, state.scaler)

    def act(
        self, policy: Scaled, memory: PyTree, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        if isinstance(policy.net, GreedyPolicy):
            epsilon = self.epsilon if explore else 0
            return discrete_action(policy, step, epsilon, key), memory, ()
        return squashed_action(policy(step.observation), key, explore), memory, ()

    def update(
        self, state: State | DiscreteState, batch: Transitions, key: PRNGKeyArray
    ) -> tuple[State | DiscreteState, Metrics]:
        batch = state.scaler.batch(batch)
        if isinstance(state, DiscreteState):
            return self.update_discrete(state, batch)
        return self.update_continuous(state, batch, key)

    def update_continuous(
        self, state: State, batch: Transitions, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        proposals = propose_actions(self, state.actor.net, batch, key)
        weight = penalty_weight(self, state.log_multiplier)

        # The backup is r + gamma * min Q'(s', a'), with no entropy term. a' is the policy's mean
        # action or, with `max_backup`, the best of those proposed.
        next_q = state.target_critics(batch.next_observation, proposals.next_actions)
        next_value = reduce_critics(next_q, self.critic_reduction).max(0)
        target = batch.reward + batch.discount * next_value

        # CQL(H) adds weight * (log sum_a exp Q(s, a) - Q(s, dataset's a)) to the Bellman error.
        # The sum is estimated by importance sampling, from N actions each of the uniform
        # distribution, pi(. | s) and pi(. | s'). The estimate's constant, -log(3N), is left out.
        # The Bellman error has no factor of 1/2, so `weight` is twice the paper's alpha.
        def critic_loss(critics: Critics) -> tuple[Array, Metrics]:
            data_q, uniform_q, policy_q = score_proposals(critics, batch, proposals)
            uniform_log_prob = -batch.action.shape[-1] * math.log(2)
            weighted = [uniform_q - uniform_log_prob, policy_q - proposals.log_prob[None]]
            gaps = (jax.nn.logsumexp(jnp.concatenate(weighted, axis=1), axis=1) - data_q).mean(1)
            loss, metrics = bellman_loss(data_q, target)
            return loss + weight * gaps.sum(), metrics | {"gap": gaps.mean(), "gap_weight": weight}

        critics, metrics = state.critics.minimise(critic_loss, critic_optimiser(self))
        log_multiplier = tune_multiplier(self, state.log_multiplier, metrics["gap"])
        state = state._replace(critics=critics, log_multiplier=log_multiplier)
        state, actor_metrics = soft_policy_step(self, state, batch, proposals.actor_noise)
        return state, metrics | actor_metrics

    def update_discrete(
        self, state: DiscreteState, batch: Transitions
    ) -> tuple[DiscreteState, Metrics]:
        choice = state.actions.to_choice(batch.action)
        weight = penalty_weight(self, state.log_multiplier)
        policy = GreedyPolicy(state.critics.net, state.actions)
        target = double_q_target(policy, state.target_critics, batch, self.critic_reduction)

        # The sum over allowed actions is exact. The penalty is taken once, on the critics' mean.
        def critic_loss(critics: Critics) -> tuple[Array, Metrics]:
            table = critics.table(batch.observation)
            q = masked(table.mean(0), state.actions.choice_mask(batch.action_mask))
            gap = (jax.nn.logsumexp(q, axis=-1) - pick(q, choice)).mean()
            loss, metrics = huber_bellman_loss(table, choice, target)
            return loss + weight * gap, metrics | {"gap": gap, "gap_weight": weight}

        critics, metrics = state.critics.minimise(critic_loss, critic_optimiser(self))
        return DiscreteState(
            critics=critics,
            target_critics=polyak_update(state.target_critics, critics.net, self.tau),
            scaler=state.scaler,
            log_multiplier=tune_multiplier(self, state.log_multiplier, metrics["gap"]),
            actions=state.actions,
        ), metrics

    def logits(self, policy: Scaled[GreedyPolicy], observation: Array) -> Array:
        return policy(observation)

    def critic(self, state: State | DiscreteState) -> Scaled[Critics]:
        return Scaled(state.critics.net, state.scaler)

    def q_values(self, critic: Scaled[Critics], observation: Array, action: Array) -> Array:
        return mean_q(critic, observation, action)
