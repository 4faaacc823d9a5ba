"""On-policy maximum a posteriori policy optimisation (Song et al., 2020, arXiv:1909.12238)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.algos.common.actor_critic import ActorCritic, Nets, Policy
from fulltilt.algos.common.unrolled import Unrolls
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Rollout
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Count, Setting
from fulltilt.maths.distributions import Gaussian
from fulltilt.maths.returns import gae
from fulltilt.nets.normalisers import PopArt
from fulltilt.optim.train_state import Trained, copy_if

# A multiplier is exp(_PACE * u), so that at the networks' learning rate it moves quickly enough.
_PACE, _WIDEST = 10, math.log(1e6)


class Learned(NamedTuple):
    nets: Nets
    # The u of the temperature, of the KL's multiplier, and of that for a Gaussian's spread.
    multipliers: Array


class State(NamedTuple):
    learned: Trained[Learned]
    # The old policy, which acts.
    target: Policy
    scale: PopArt
    planned_steps: Array


def better_half(advantage: Array, temperature: Array, bound: float) -> tuple[Array, Array]:
    """A weight for each sample, and the loss that sets their KL from uniform to `bound`."""
    kept = -(-advantage.size // 2)
    places = jnp.argsort(-advantage.ravel())[:kept]
    scaled = advantage.ravel()[places] / temperature
    weights = jnp.zeros(advantage.size).at[places].set(jax.nn.softmax(stop_gradient(scaled)))
    loss = temperature * (bound + jax.nn.logsumexp(scaled) - math.log(kept))
    return weights.reshape(advantage.shape), loss


def constrained(kl: Array, multiplier: Array, bound: float) -> Array:
    """The policy pays for its KL, at a price that rises while that is over the bound."""
    return multiplier * (bound - stop_gradient(kl)) + stop_gradient(multiplier) * kl


@dataclass(frozen=True, kw_only=True)
class VMPO(ActorCritic):
    """Fits the policy to its better actions within a trust region: for any kind of action."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "atari": {
            "torso": "resnet",
            "hidden": (256,),
            "memory": "lstm",
            "memory_size": 256,
            "num_envs": 128,
            "batch_size": 128,
            "rollout_length": 63,
            "learning_rate": 1e-4,
            "anneal_learning_rate": False,
            "value_scale_rate": 1e-4,
            "target_period": 100,
        }
    }

    num_envs: settings.NumEnvs = 32
    batch_size: Unrolls = 8
    learning_rate: settings.LearningRate = 2e-3
    target_period: Annotated[
        int, Count("Updates between copies to the policy that acts.", low=1)
    ] = 10
    weight_bound: Annotated[float, Setting("KL of the samples' weights from uniform.")] = 0.1
    kl_bound: Annotated[float, Setting("KL from the old policy (of a Gaussian's mean).")] = 0.01
    spread_bound: Annotated[float, Setting("KL of a Gaussian's spread from the old one.")] = 5e-5

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        nets = self.nets(task, key)
        learned = Trained.of(Learned(nets, jnp.zeros(3)))
        return State(learned, nets.policy, PopArt.of(), jnp.float32(task.steps))

    def policy(self, state: State) -> Policy:
        return state.target

    def update(self, state: State, rollout: Rollout, key: PRNGKeyArray) -> tuple[State, Metrics]:
        trained, (metrics, targets) = state.learned.descend(
            lambda learned: self.loss(learned, state.scale, rollout),
            self.rate(state, rollout),
            max_norm=self.max_grad_norm,
        )
        nets, scale = self.rescaled(trained.net.nets, state.scale, targets)
        multipliers = jnp.clip(trained.net.multipliers, -_WIDEST / _PACE, _WIDEST / _PACE)
        target = copy_if(trained.steps % self.target_period == 0, state.target, nets.policy)
        learned = trained.holding(Learned(nets, multipliers))
        return state._replace(learned=learned, target=target, scale=scale), metrics

    def loss(self, learned: Learned, scale: PopArt, rollout: Rollout) -> tuple[Array, Any]:
        new, value, next_value = self.outputs(learned.nets, scale, rollout)
        temperature, price, spread_price = jnp.exp(_PACE * learned.multipliers)
        advantage = gae(
            rollout.reward,
            stop_gradient(value),
            next_value,
            rollout.terminated,
            rollout.truncated,
            gamma=self.gamma,
            lam=self.trace_decay,
        )
        targets, old = advantage + stop_gradient(value), rollout.extras
        weights, temperature_loss = better_half(
            advantage / scale.spread, temperature, self.weight_bound
        )
        actor_loss = -jnp.sum(weights * new.log_prob(rollout.action))
        critic_loss = 0.5 * jnp.mean(((targets - value) / scale.spread) ** 2)
        total = actor_loss + temperature_loss + self.value_weight * critic_loss
        if isinstance(new, Gaussian):
            kl, spread_kl = (
                old.kl(moved).mean()
                for moved in (old._replace(mean=new.mean), old._replace(log_std=new.log_std))
            )
            total += constrained(spread_kl, spread_price, self.spread_bound)
        else:
            kl = old.kl(new).mean()
        total += constrained(kl, price, self.kl_bound)
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss, "value": value.mean()}
        metrics |= {"entropy": new.entropy().mean(), "kl": kl}
        return total, (metrics | {"temperature": temperature, "kl_multiplier": price}, targets)
