"""Q-Prop (Gu et al., 2017, arXiv:1611.02247), and its bias (Tucker et al., arXiv:1802.10031)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.critic_guided import Critic, CriticGuided, Eta, Terms
from fulltilt.algos.common.policy_gradient import Samples, standardised


@dataclass(frozen=True, kw_only=True)
class QProp(CriticGuided):
    """TRPO with an off-policy critic as its control variate, for continuous actions.

    Q-Prop's published gain comes from a bias in its released code, which standardises the sampled
    term and not the critic's, and so mostly follows the critic. The default is that preset,
    `released`, because it is the one that learns faster than TRPO. `rescaled` puts both terms on
    one scale, and `unbiased` also removes two smaller biases.
    """

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "released": {},
        "rescaled": {"rescale": True},
        "unbiased": {"rescale": True, "eta": "adaptive", "critic_first": True},
    }

    eta: Eta = "conservative"

    def terms(self, critic: Critic, residual: Samples, eta: Array, key: PRNGKeyArray) -> Terms:
        return Terms(standardised(residual), eta)
