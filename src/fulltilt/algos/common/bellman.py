"""What algorithms with an ensemble of critics share."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from fulltilt.algos.common.off_policy import OffPolicy, Scaled
from fulltilt.algos.common.settings import Tau
from fulltilt.core.experience import Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths import losses
from fulltilt.nets.heads import Critics
from fulltilt.optim.train_state import Trained

NumCritics = Annotated[int, Setting("Independent estimates of Q.", low=1, high=100)]


def bellman_loss(q: Float[Array, "member batch"], target: Array) -> tuple[Array, Metrics]:
    """The squared error, summed over the critics."""
    error = jnp.mean((q - target[None]) ** 2, axis=1).sum()
    return error, losses.critic_metrics(error, q, target)


@dataclass(frozen=True, kw_only=True)
class WithCritics(OffPolicy):
    """The state has `critics`."""

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    needs_bounded_actions = True

    tau: Tau = 0.005
    num_critics: NumCritics = 2
    critic_reduction: Annotated[
        losses.Reduction, Setting("How the critics' values combine (mix: 3/4 min and 1/4 max).")
    ] = "min"

    def reduce(self, q: Float[Array, "member *batch"]) -> Array:
        return losses.reduce(q, self.critic_reduction)

    def fit_critics(
        self, critics: Trained[Critics], batch: Transitions, next_value: Float[Array, " batch"]
    ) -> tuple[Trained[Critics], Metrics]:
        target = batch.reward + batch.discount * next_value
        return critics.descend(
            lambda net: bellman_loss(net(batch.observation, batch.action), target),
            self.learning_rate,
        )

    def critic(self, state: Any) -> Scaled:
        return Scaled(state.critics.net, state.scaler)

    def q_values(self, critic: Scaled, observation: Array, action: Array) -> Array:
        critics, seen = critic.net, critic.scaler(observation)
        continuous = jnp.issubdtype(action.dtype, jnp.floating)
        q = critics(seen, action) if continuous else critics.table(seen)
        return q.mean(0) / critic.scaler.reward_scale
