"""Double Q-learning over every combination of discrete values, as CQL and BCQ use it."""

from collections.abc import Callable
from typing import Annotated, Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.common.bellman import WithCritics
from fulltilt.core.actions import ActionSpec
from fulltilt.core.experience import Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.distributions import epsilon_greedy, pick
from fulltilt.maths.losses import critic_metrics
from fulltilt.nets.heads import Critics
from fulltilt.nets.mlp import MLP

Epsilon = Annotated[float, Setting("Chance of a random discrete action when exploring.", high=1)]


class Chooser(eqx.Module):
    """Scores each choice by the critics' mean. A model of the log can rule some out."""

    critics: Critics
    actions: ActionSpec = eqx.field(static=True)
    behaviour: MLP | None = None
    threshold: float = eqx.field(static=True, default=0.0)

    def __call__(self, observation: Array) -> Float[Array, "batch choice"]:
        q = self.critics.table(observation).mean(0)
        if self.behaviour is None:
            return q
        logits = self.behaviour(observation)
        allowed = logits - logits.max(-1, keepdims=True) >= jnp.log(self.threshold)
        return jnp.where(allowed, q, -jnp.inf)

    def act(self, observation: Array, key: PRNGKeyArray, epsilon: float) -> Array:
        q = self(observation)
        choice = epsilon_greedy(q, epsilon, key) if epsilon else jnp.argmax(q, axis=-1)
        return self.actions.from_choice(choice)


def double_q_loss(
    algo: WithCritics, chooser: Chooser, targets: Critics, batch: Transitions
) -> Callable[[Any], tuple[Array, Metrics]]:
    """Huber's loss, as a function of the critics' table for the batch's observations."""
    best = jnp.argmax(chooser(batch.next_observation), axis=-1)
    next_value = algo.reduce(pick(targets.table(batch.next_observation), best[None]))
    target = batch.reward + batch.discount * next_value

    def loss(table: Float[Array, "member batch choice"]) -> tuple[Array, Metrics]:
        q = pick(table, chooser.actions.to_choice(batch.action)[None])
        error = optax.huber_loss(q - target[None]).mean(1).sum()
        return error, critic_metrics(error, q, target)

    return loss
