"""What Q-Prop and IPG share: a critic that learns from replay, and its place in the objective.

With the critic's advantage B, the policy raises

    share * mean(ratio * standardised(A - eta * B)) + mean(weight * Q(s, policy(s)))
"""

import dataclasses
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.algos.common.bellman import bellman_loss
from fulltilt.algos.common.policy_gradient import (
    Actor,
    Objective,
    Samples,
    State,
    adam_step,
    sampled_term,
    spread_of,
    standardised,
)
from fulltilt.algos.on_policy.trpo import TRPO
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Count, Setting
from fulltilt.maths.chunking import largest_divisor
from fulltilt.maths.control_variates import gradient_variance, with_slope
from fulltilt.nets.heads import StochasticPolicy
from fulltilt.nets.late_critic import LateCritic
from fulltilt.optim.train_state import Trained, track
from fulltilt.samplers.rollouts import FromRollout
from fulltilt.samplers.transitions import FromReplay
from fulltilt.system import sharding

Eta = Annotated[
    Literal["standard", "conservative", "aggressive", "adaptive"],
    Setting("Weight of the control variate. Conservative and aggressive are biased."),
]

# The batches of so many updates fit in the cache together.
_MOST_DRAWN_AHEAD = 50


class Critic(NamedTuple):
    trained: Trained[LateCritic]
    target: LateCritic
    # As it stood at the last step of the policy.
    earlier: LateCritic
    # The weight that would have been best on the last rollout.
    best_eta: Array
    replayed_states: Array | None = None


class Terms(NamedTuple):
    """The constants of the objective, with a row for each sample."""

    samples: Samples
    weight: Array
    # Where the critic's term is taken, if not at the samples.
    states: Array | None = None
    noise: Array | None = None


@dataclass(frozen=True, kw_only=True)
class CriticGuided(TRPO):
    eta: Eta = "standard"
    rescale: Annotated[
        bool, Setting("Divide the critic's term by the spread that the sampled term is divided by.")
    ] = False
    critic_first: Annotated[
        bool, Setting("Fit the critic while the rollout is collected, to earlier rollouts alone.")
    ] = False
    policy_step: Annotated[Literal["trpo", "vpg"], Setting("How the policy steps.")] = "trpo"
    critic_hidden: Annotated[
        tuple[int, ...], Count("Widths of the critic's hidden layers.", low=1)
    ] = (100, 100)
    learning_rate: settings.LearningRate = 1e-3
    tau: settings.Tau = 0.001
    batch_size: settings.BatchSize = 64
    updates_per_step: settings.UpdatesPerStep = 1.0
    buffer_size: settings.BufferSize = 1_000_000
    learning_starts: Annotated[int, Setting("Steps before the critic's first update.")] = 1_000

    def plan(self) -> Plan:
        steps = self.num_envs * self.rollout_length
        updates = math.ceil(round(steps * self.updates_per_step, 6))
        ahead = largest_divisor(updates, _MOST_DRAWN_AHEAD)
        fitting = FromReplay(
            self.fit_critic,
            self.batch_size * ahead,
            self.gamma,
            updates // ahead / steps,
            gradient_steps=ahead,
            early=self.critic_first,
        )
        return dataclasses.replace(
            super().plan(),
            stages=(fitting, FromRollout(self.update)),
            buffer_size=self.buffer_size,
            learning_starts=self.learning_starts,
        )

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        state, key = super().init(key, task), jax.random.fold_in(key, 2)
        draw = jax.nn.initializers.glorot_uniform()
        net = LateCritic.of(task.observations.size, self.critic_hidden, task.actions, key, draw)
        return state._replace(critic=Critic(Trained.of(net), net, net, jnp.zeros(())))

    def critic(self, state: State) -> LateCritic:
        return state.critic.trained.net

    def q_values(self, critic: LateCritic, observation: Array, action: Array) -> Array:
        continuous = critic.actions.kind == "continuous"
        return critic(observation, action) if continuous else critic.table(observation)

    def fit_critic(
        self, state: State, batches: Transitions, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        """An update on each `batch_size` rows. The policy stands still, so one pass serves all."""

        def update(critic: Any, rows: tuple[Transitions, Any]) -> tuple[Any, Metrics]:
            (trained, target), (batch, next_policy) = critic, sharding.shard(rows)
            value = batch.reward + batch.discount * target.under(
                batch.next_observation, next_policy
            )
            trained, metrics = trained.descend(
                lambda net: bellman_loss(net(batch.observation, batch.action)[None], value),
                self.learning_rate,
            )
            return (trained, track(target, trained.net, self.tau)), metrics

        rows = jax.tree.map(
            lambda x: x.reshape(-1, self.batch_size, *x.shape[1:]),
            (batches, state.actor.net(batches.next_observation)),
        )
        (trained, target), metrics = jax.lax.scan(update, state.critic[:2], rows)
        critic = state.critic._replace(trained=trained, target=target)
        return state._replace(critic=critic), jax.tree.map(jnp.mean, metrics)

    def improve(self, state: State, samples: Samples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        net, (key, terms_key) = state.critic.trained.net, jax.random.split(key)
        variate = self.variate(net if self.critic_first else state.critic.earlier, samples, key)
        eta = self.eta_of(samples.advantage, variate, state.critic.best_eta)
        residual = samples._replace(advantage=samples.advantage - eta * variate)
        terms, spread = (
            self.terms(state.critic, residual, eta, terms_key),
            spread_of(residual.advantage),
        )
        rescaled = terms._replace(weight=terms.weight / spread)

        def objective(actor: StochasticPolicy, terms: Terms) -> Array:
            states = terms.samples.observation if terms.states is None else terms.states
            value = net.under(states, actor(states), terms.noise)
            return sampled_term(actor, terms.samples) + jnp.mean(terms.weight * value)

        actor, metrics = self.ascend(
            state.actor,
            lambda actor: objective(actor, rescaled if self.rescale else terms),
            samples.observation,
        )
        if self.gradient_variance:
            policy, units = state.actor.net, (spread / spread_of(samples.advantage)) ** 2
            metrics |= {
                "gradient_variance": units * gradient_variance(objective, policy, rescaled),
                "plain_variance": gradient_variance(sampled_term, policy, standardised(samples)),
            }
        best_eta = jnp.nan_to_num(
            samples.advantage @ variate / (variate @ variate), posinf=0, neginf=0
        )
        critic = state.critic._replace(earlier=net, best_eta=best_eta)
        metrics |= {"eta": eta.mean(), "advantage_spread": spread}
        return state._replace(actor=actor, critic=critic), jax.tree.map(jnp.nan_to_num, metrics)

    def ascend(self, actor: Actor, objective: Objective, seen: Array) -> tuple[Actor, Metrics]:
        if self.policy_step == "vpg":
            return adam_step(actor, objective, seen, self.learning_rate)
        return super().ascend(actor, objective, seen)

    def variate(self, critic: LateCritic, samples: Samples, key: PRNGKeyArray) -> Array:
        """The critic's advantage, to first order about the policy's mean."""
        mean = samples.behaviour.mean
        _, slope = with_slope(lambda action: critic(samples.observation, action), mean)
        return jnp.sum(slope * (samples.action - mean), axis=-1)

    def eta_of(self, advantage: Array, variate: Array, best_eta: Array) -> Array:
        agreement = jnp.sign(advantage * variate)
        return {
            "standard": jnp.ones_like(agreement),
            "conservative": jnp.maximum(agreement, 0),
            "aggressive": agreement,
            "adaptive": jnp.full_like(agreement, best_eta),
        }[self.eta]

    @abstractmethod
    def terms(self, critic: Critic, residual: Samples, eta: Array, key: PRNGKeyArray) -> Terms:
        """From samples whose advantage has had the control variate taken off."""
