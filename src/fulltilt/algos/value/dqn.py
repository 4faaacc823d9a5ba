"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.algos.common.off_policy import NStep, OffPolicy, Scaled
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.distributions import epsilon_greedy, pick
from fulltilt.maths.losses import critic_metrics
from fulltilt.maths.schedules import annealed, linear
from fulltilt.nets.heads import ActionValues
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained, copy_if


class State(eqx.Module):
    online: Trained[Any]
    target: Any
    planned_steps: Array
    scaler: Scaler
    updates_per_step: float = eqx.field(static=True)


class Policy(NamedTuple):
    q: Any
    planned_steps: Array


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """Deep Q-learning: off-policy, for discrete actions."""

    action_kinds = ("discrete",)
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        # The network, optimiser and schedule that Rainbow's canonical preset has.
        "atari": {
            "hidden": (512,),
            "batch_size": 32,
            "learning_rate": 6.25e-5,
            "anneal_learning_rate": False,
            "adam_epsilon": 1.5e-4,
            "huber_threshold": 1.0,
            "n_step": 1,
            "learning_starts": 20_000,
            "target_period": 2_000,
            "final_epsilon": 0.01,
            "exploration_share": 0.02,
        }
    }

    hidden: settings.Hidden = (64, 64)
    batch_size: settings.BatchSize = 128
    learning_rate: settings.LearningRate = 2e-3
    n_step: NStep = 5
    updates_per_step: settings.UpdatesPerStep = 0.25
    anneal_learning_rate: settings.AnnealLearningRate = True
    max_grad_norm: settings.MaxGradNorm = 10.0
    adam_epsilon: settings.AdamEpsilon = 1e-8
    huber_threshold: Annotated[
        float, Setting("Errors beyond this count linearly in the loss (0: all are squared).")
    ] = 0.0
    double: Annotated[bool, Setting("Let the online network choose the target's action.")] = True
    duelling: Annotated[bool, Setting("Split Q into a value and advantages.")] = True
    target_period: settings.TargetPeriod = 128
    final_epsilon: Annotated[float, Setting("Chance of a random action in the end.", high=1)] = 0.1
    exploration_share: Annotated[
        float, Setting("Share of the planned steps over which that chance falls from 1.", high=1)
    ] = 0.5

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        return self.state_of(
            ActionValues(self.builder(task), duelling=self.duelling, key=key), task
        )

    def state_of(self, q: Any, task: Task) -> State:
        pace = 1.0 if task.offline else self.updates_per_step
        return State(Trained.of(q), q, jnp.float32(task.steps), self.scaler(task), pace)

    def carry_over(self, earlier: State, fresh: State) -> State:
        # The learning rate's schedule counts Adam's steps, so both begin again.
        online = Trained.of(earlier.online.net)
        return replace(earlier, online=online, planned_steps=fresh.planned_steps)

    def acting_net(self, state: State) -> Policy:
        return Policy(state.online.net, state.planned_steps)

    def choose(self, net: Policy, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        q = net.q(step.observation)
        if not explore:
            return jnp.argmax(q, axis=-1)
        length = self.exploration_share * net.planned_steps
        return epsilon_greedy(q, linear(1.0, self.final_epsilon, step.elapsed, length), key)

    def logits(self, policy: Scaled, observation: Array) -> Array:
        return policy.net.q(policy.scaler(observation))

    def q_values(self, critic: Scaled, observation: Array, action: Array) -> Array:
        return self.logits(critic, observation) / critic.scaler.reward_scale

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        next_q = state.target(batch.next_observation)
        chooser = state.online.net(batch.next_observation) if self.double else next_q
        target = batch.reward + batch.discount * pick(next_q, jnp.argmax(chooser, axis=-1))

        def loss(net: ActionValues) -> tuple[Array, Metrics]:
            q = pick(net(batch.observation), batch.action)
            error = self.errors(q, target).mean()
            return error, critic_metrics(error, q[None], target)

        return self.descend(state, loss)

    def errors(self, q: Array, target: Array) -> Array:
        if self.huber_threshold:
            return optax.huber_loss(q, target, delta=self.huber_threshold)
        return optax.l2_loss(q, target)

    def descend(self, state: State, loss: Callable[[Any], Any]) -> tuple[State, Metrics]:
        planned = state.updates_per_step * state.planned_steps
        rate = self.learning_rate * annealed(self.anneal_learning_rate, state.online.steps, planned)
        online, metrics = state.online.descend(
            loss, rate, max_norm=self.max_grad_norm, epsilon=self.adam_epsilon
        )
        target_net = copy_if(online.steps % self.target_period == 0, state.target, online.net)
        return replace(state, online=online, target=target_net), metrics
