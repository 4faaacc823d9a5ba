"""Revisited behaviour-regularised actor-critic (Tarasov et al., 2023, arXiv:2305.09836)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from fulltilt.algos.actor_critic.td3 import TD3
from fulltilt.core.experience import Transitions
from fulltilt.core.settings import Setting
from fulltilt.maths.losses import unitless_mean
from fulltilt.nets.heads import Critics


@dataclass(frozen=True, kw_only=True)
class ReBRAC(TD3):
    """TD3 with both actor and critics held near the log: offline, for continuous actions."""

    critic_layer_norm = True
    reads = ("next_action",)
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {
            "hidden": (256, 256, 256),
            "batch_size": 1024,
            "actor_penalty": 0.001,
            "scale_rewards": False,
        }
    }

    actor_penalty: Annotated[
        float, Setting("Weight of the actor's squared distance to the logged action.")
    ] = 0.02
    critic_penalty: Annotated[
        float, Setting("Weight of the target action's squared distance to the next logged one.")
    ] = 0.01

    def next_value(self, targets: Critics, next_action: Array, batch: Transitions) -> Array:
        distance = jnp.sum((next_action - batch.next_action) ** 2, axis=-1)
        penalty = self.critic_penalty * jnp.where(batch.has_next_action, distance, 0)
        return super().next_value(targets, next_action, batch) - penalty

    def actor_loss(self, critics: Critics, action: Array, batch: Transitions) -> Array:
        distance = jnp.sum((action - batch.action) ** 2, axis=-1).mean()
        q = self.reduce(critics(batch.observation, action))
        return self.actor_penalty * distance - unitless_mean(q)
