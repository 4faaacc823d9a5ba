"""Behaviour cloning (Pomerleau, 1988)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.off_policy import Sampled, Scaled
from fulltilt.algos.common.settings import LearningRate
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Setting
from fulltilt.maths.distributions import Categorical, Gaussian
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained
from fulltilt.samplers.transitions import FromReplay


class Clone(eqx.Module):
    mlp: MLP
    actions: ActionSpec = eqx.field(static=True)

    def __call__(self, observation: Array) -> Categorical | Gaussian:
        output = self.mlp(observation)
        if self.actions.kind != "continuous":
            return Categorical(output)
        mean, log_std = jnp.split(output, [self.actions.size], axis=-1)
        return Gaussian(jnp.tanh(mean), jnp.clip(log_std, -5, 2) if log_std.shape[-1] else 0 * mean)


class State(NamedTuple):
    actor: Trained[Clone]
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class BC(Sampled):
    """Behaviour cloning, which copies the logged actions: offline, for any actions."""

    needs_bounded_actions = True
    needs_dataset = True
    validation_metric = "cloning_loss"

    learning_rate: LearningRate = 1e-3
    stochastic: Annotated[
        bool, Setting("Fit a Gaussian to continuous actions by likelihood, not just their mean.")
    ] = False

    def plan(self) -> Plan:
        return Plan((FromReplay(self.scaled_update, self.batch_size, 1.0),), history=self.history)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        actions = task.actions
        continuous = actions.kind == "continuous"
        outputs = actions.size * (1 + self.stochastic) if continuous else actions.choices
        actor = Clone(self.builder(task).mlp(outputs, key), actions)
        scaler = Scaler.of(task, self.history, observations=self.scale_observations)
        return State(Trained.of(actor), scaler)

    def choose(self, net: Clone, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        clone = net(step.observation)
        if isinstance(clone, Categorical):
            return net.actions.from_choice(clone.sample(key) if explore else clone.mode())
        return clone.sample(key).clip(-1, 1) if explore and self.stochastic else clone.mean

    def logits(self, policy: Scaled, observation: Array) -> Array:
        return policy.net(policy.scaler(observation)).logits

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def loss(net: Clone) -> tuple[Array, Metrics]:
            clone = net(batch.observation)
            if isinstance(clone, Categorical):
                error = -clone.log_prob(net.actions.to_choice(batch.action)).mean()
            elif self.stochastic:
                error = -clone.log_prob(batch.action).mean()
            else:
                error = jnp.mean((clone.mean - batch.action) ** 2)
            return error, {"cloning_loss": error}

        actor, metrics = state.actor.descend(loss, self.learning_rate)
        return state._replace(actor=actor), metrics
