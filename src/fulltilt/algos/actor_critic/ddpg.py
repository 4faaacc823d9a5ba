"""Deep deterministic policy gradient (Lillicrap et al., 2016, arXiv:1509.02971)."""

from dataclasses import dataclass

from fulltilt.algos.actor_critic.td3 import TD3, PolicyDelay, TargetNoise
from fulltilt.algos.common.bellman import NumCritics


@dataclass(frozen=True, kw_only=True)
class DDPG(TD3):
    """Deep deterministic policy gradient: TD3 with one critic, no delay and no target noise."""

    num_critics: NumCritics = 1
    policy_delay: PolicyDelay = 1
    target_noise: TargetNoise = 0.0
