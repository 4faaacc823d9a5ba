"""What algorithms with an ensemble of Q-functions share."""

import functools
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from fulltilt.algos.common import settings
from fulltilt.algos.common.off_policy import OffPolicySettings, Scaled
from fulltilt.algos.common.optimisers import Optimiser, make_optimiser
from fulltilt.extend import Critics, Metrics, Setting, TrainState, Transitions, critic_metrics

NumCritics = Annotated[int, Setting("Q-functions in the ensemble.", low=1, high=100)]
Reduction = Literal["min", "mix", "mean", "max"]
CriticReduction = Annotated[
    Reduction, Setting("How the critics' values combine (mix: 3/4 min and 1/4 max).")
]


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(OffPolicySettings):
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    needs_bounded_actions = True

    actor_learning_rate: settings.ActorLearningRate = None
    critic_learning_rate: settings.CriticLearningRate = None
    tau: settings.Tau = 0.005
    num_critics: NumCritics = 2
    critic_reduction: CriticReduction = "min"
    layer_norm: settings.LayerNorm = False


def actor_optimiser(algo: ActorCriticSettings) -> Optimiser:
    own = algo.actor_learning_rate
    return make_optimiser(algo, algo.learning_rate if own is None else own)


def critic_optimiser(algo: ActorCriticSettings) -> Optimiser:
    own = algo.critic_learning_rate
    return make_optimiser(algo, algo.learning_rate if own is None else own)


def reduce_critics(q: Float[Array, "member *batch"], how: Reduction) -> Float[Array, "*batch"]:
    """One value from the ensemble's. "mix" is the soft minimum of Fujimoto et al. (2019)."""
    if how == "mean":
        return q.mean(0)
    # The gradient of `q.min(0)` divides by the number of values that equal the least. That can be
    # 0, when XLA works `q` out twice and rounds it differently.
    low, high = (functools.reduce(pick, q) for pick in (jnp.minimum, jnp.maximum))
    if how == "mix":
        return 0.75 * low + 0.25 * high
    return low if how == "min" else high


def bellman_loss(q: Float[Array, "member batch"], target: Array) -> tuple[Array, Metrics]:
    """The mean squared error, summed over the critics."""
    loss = jnp.sum((q - target[None]) ** 2) / q.shape[1]
    return loss, critic_metrics(loss, q, target)


def regress_critics(
    algo: ActorCriticSettings,
    critics: TrainState[Critics],
    batch: Transitions,
    target: Float[Array, " batch"],
) -> tuple[TrainState[Critics], Metrics]:
    """One gradient step of every critic's Q(s, a) towards the target."""
    return critics.minimise(
        lambda net: bellman_loss(net(batch.observation, batch.action), target),
        critic_optimiser(algo),
    )


def mean_q(critics: Scaled[Critics], observation: Array, action: Array) -> Array:
    """The ensemble's mean in the reward's own units, as `Algorithm.q_values` gives it."""
    observation = critics.scaler(observation)
    continuous = jnp.issubdtype(action.dtype, jnp.floating)
    q = critics.net(observation, action) if continuous else critics.net.table(observation)
    return q.mean(0) / critics.scaler.reward_scale
