"""TD3 with behaviour cloning (Fujimoto and Gu, 2021, arXiv:2106.06860)."""

from dataclasses import dataclass
from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array

from fulltilt.algos.actor_critic.td3 import TD3
from fulltilt.algos.common.settings import LearningRate
from fulltilt.core.experience import Transitions
from fulltilt.core.settings import Setting
from fulltilt.maths.losses import unitless_mean
from fulltilt.nets.heads import Critics


@dataclass(frozen=True, kw_only=True)
class TD3BC(TD3):
    """TD3 held near the logged actions: offline, for bounded continuous actions."""

    learning_rate: LearningRate = 3e-4
    alpha: Annotated[float, Setting("Weight of Q against cloning (0: cloning alone).")] = 2.5

    def actor_loss(self, critics: Critics, action: Array, batch: Transitions) -> Array:
        q = critics.first(batch.observation, action)
        return jnp.mean((action - batch.action) ** 2) - self.alpha * unitless_mean(q)
