"""Trust region policy optimisation (Schulman et al., 2015, arXiv:1502.05477)."""

from dataclasses import dataclass
from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array

from fulltilt.algos.common.policy_gradient import Actor, Objective, PolicyGradient
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Count, Setting
from fulltilt.maths import trust_region
from fulltilt.nets import products


@dataclass(frozen=True, kw_only=True)
class TRPO(PolicyGradient):
    """Trust region policy optimisation: on-policy, for any kind of action."""

    max_kl: Annotated[float, Setting("Limit on the mean divergence of a step.", low=1e-12)] = 0.01
    cg_iterations: Annotated[int, Count("Iterations of conjugate gradient.", low=1)] = 10
    cg_damping: Annotated[float, Setting("Added to the diagonal of the Fisher matrix.")] = 1e-5
    line_search_tries: Annotated[
        int, Count("Lengths of a step that are tried, each 0.8 of the last.", low=1)
    ] = 15

    def ascend(self, actor: Actor, objective: Objective, seen: Array) -> tuple[Actor, Metrics]:
        region = trust_region.Region(
            self.max_kl, self.cg_iterations, self.cg_damping, self.line_search_tries
        )
        # Conjugate gradient needs products that are linear, and rounded ones are not.
        with products.precision("float32"):
            net, outcome = trust_region.ascend(actor.net, objective, lambda net: net(seen), region)
        return actor.holding(net), {
            "kl": outcome.kl,
            "objective_gain": outcome.gain,
            "line_search_tries": outcome.tries,
            "rejected_count": jnp.float32(outcome.finite & ~outcome.accepted),
            "nan_count": jnp.float32(~outcome.finite),
        }
