"""The vanilla policy gradient (Williams, 1992), with a baseline and generalised advantages."""

from dataclasses import dataclass

from jaxtyping import Array

from fulltilt.algos.common.policy_gradient import Actor, Objective, PolicyGradient, adam_step
from fulltilt.algos.common.settings import LearningRate
from fulltilt.core.plan import Metrics


@dataclass(frozen=True, kw_only=True)
class VPG(PolicyGradient):
    """The vanilla policy gradient: one Adam step for each rollout, for any kind of action."""

    learning_rate: LearningRate = 1e-3

    def ascend(self, actor: Actor, objective: Objective, seen: Array) -> tuple[Actor, Metrics]:
        return adam_step(actor, objective, seen, self.learning_rate)
