"""The vanilla policy gradient (Williams, 1992), with a baseline and generalised advantages."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from fulltilt.algos.policy_gradient import Actor, Objective, PolicyGradient
from fulltilt.core.algorithm import Metrics
from fulltilt.core.settings import LearningRate
from fulltilt.nets.optimiser import if_finite


def adam_step(
    actor: Actor, objective: Objective, seen: Array, rate: float
) -> tuple[Actor, Metrics]:
    stepped, _ = actor.descend(lambda net: (-objective(net), None), rate)
    stepped, finite = if_finite(stepped, actor)
    kl = actor.net(seen).kl(stepped.net(seen)).mean()  # type: ignore[arg-type]
    return stepped, {"kl": kl, "nan_count": jnp.float32(~finite)}


@dataclass(frozen=True, kw_only=True)
class VPG(PolicyGradient):
    """The vanilla policy gradient: one Adam step for each rollout, for any kind of action."""

    learning_rate: LearningRate = 1e-3

    def ascend(self, actor: Actor, objective: Objective, seen: Array) -> tuple[Actor, Metrics]:
        return adam_step(actor, objective, seen, self.learning_rate)
