"""What AWAC and IQL share: an actor that is fitted by weighted cloning."""

from dataclasses import dataclass
from typing import Annotated

from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.bellman import WithCritics
from fulltilt.core.experience import TimeStep
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.losses import advantage_weights
from fulltilt.nets.heads import BoundedGaussian


@dataclass(frozen=True, kw_only=True)
class AdvantageWeighted(WithCritics):
    """The actor clones the logged actions, and weighs the better ones more."""

    beta: Annotated[
        float, Setting("An action's weight is exp(beta x advantage); 0 gives plain cloning.")
    ] = 3.0
    max_weight: Annotated[float, Setting("Limit on that weight.", low=1)] = 100.0

    def choose(
        self, net: BoundedGaussian, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> Array:
        return net.act(step.observation, key, explore)

    def cloning_loss(self, log_prob: Array, advantage: Array) -> tuple[Array, Metrics]:
        weight = advantage_weights(self.beta * advantage, self.max_weight)
        loss = -(weight * log_prob).mean()
        return loss, {"actor_loss": loss, "weight": weight.mean()}
