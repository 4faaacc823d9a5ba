"""IMPALA's actor-critic with V-trace (Espeholt et al., 2018, arXiv:1802.01561)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.actor_critic import ActorCritic, Nets, Policy
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Rollout
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.returns import vtrace
from fulltilt.nets.normalisers import PopArt
from fulltilt.optim.train_state import Trained


class State(NamedTuple):
    nets: Trained[Nets]
    scale: PopArt
    planned_steps: Array


@dataclass(frozen=True, kw_only=True)
class VTrace(ActorCritic):
    """An actor-critic that corrects for a policy which lags: for any kind of action."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "atari": {
            "torso": "resnet",
            "hidden": (256,),
            "memory_size": 256,
            "num_envs": 32,
            "batch_size": 32,
            "learning_rate": 6e-4,
            "entropy_weight": 0.01,
            "value_scale_rate": 0.0,
        }
    }

    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus.")] = 0.003
    ratio_limit: Annotated[
        float, Setting("Most weight of a step that the new policy likes better.", low=1)
    ] = 1.0

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        return State(Trained.of(self.nets(task, key)), PopArt.of(), jnp.float32(task.steps))

    def policy(self, state: State) -> Policy:
        return state.nets.net.policy

    def update(self, state: State, rollout: Rollout, key: PRNGKeyArray) -> tuple[State, Metrics]:
        trained, (metrics, targets) = state.nets.descend(
            lambda nets: self.loss(nets, state.scale, rollout),
            self.rate(state, rollout),
            max_norm=self.max_grad_norm,
        )
        nets, scale = self.rescaled(trained.net, state.scale, targets)
        return state._replace(nets=trained.holding(nets), scale=scale), metrics

    def loss(self, nets: Nets, scale: PopArt, rollout: Rollout) -> tuple[Array, Any]:
        distribution, value, next_value = self.outputs(nets, scale, rollout)
        log_prob = distribution.log_prob(rollout.action)
        log_ratio = jax.lax.stop_gradient(log_prob) - rollout.extras.log_prob(rollout.action)
        targets, advantage = vtrace(
            rollout.reward,
            jax.lax.stop_gradient(value),
            next_value,
            rollout.terminated,
            rollout.truncated,
            jnp.exp(log_ratio),
            gamma=self.gamma,
            lam=self.trace_decay,
            limit=self.ratio_limit,
        )
        actor_loss = -jnp.mean(advantage / scale.spread * log_prob)
        critic_loss = 0.5 * jnp.mean(((targets - value) / scale.spread) ** 2)
        entropy = distribution.entropy().mean()
        total = actor_loss + self.value_weight * critic_loss - self.entropy_weight * entropy
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
        metrics |= {"kl": rollout.extras.kl(distribution).mean(), "value": value.mean()}
        return total, (metrics, targets)
