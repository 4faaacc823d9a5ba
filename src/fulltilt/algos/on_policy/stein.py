"""PPO with a KL penalty and a Stein control variate (Liu et al., 2018, arXiv:1710.11198)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.algos.common.policy_gradient import (
    GradientVariance,
    Samples,
    ratio_of,
    refuse_images,
    samples_of,
    standardised,
)
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Count, Setting
from fulltilt.maths.control_variates import gradient_variance, stein_gradients, with_slope
from fulltilt.maths.distributions import Gaussian
from fulltilt.maths.shuffling import minibatch_indices
from fulltilt.nets.late_critic import LateCritic
from fulltilt.nets.mlp import MLP, redrawn
from fulltilt.nets.normalisers import RunningMoments
from fulltilt.optim.train_state import Trained, if_finite
from fulltilt.samplers.rollouts import FromRollout
from fulltilt.system import sharding

_VALUE_EPOCHS, _VALUE_BATCH = 10, 256
_MOST_PENALTY = 35


class Actor(eqx.Module):
    mlp: MLP
    # Adam moves this at the rate of the weights, and the log variance moves `pace` times as far.
    spread: Array
    pace: int = eqx.field(static=True)

    def __call__(self, observation: Array) -> Gaussian:
        mean = self.mlp(observation)
        return Gaussian(mean, jnp.broadcast_to((self.pace * self.spread - 1) / 2, mean.shape))


class Policy(NamedTuple):
    actor: Actor
    moments: RunningMoments


class State(NamedTuple):
    actor: Trained[Actor]
    value: Trained[MLP]
    phi: Trained[LateCritic]
    moments: RunningMoments
    penalty: Array
    times: Array
    # The last rollout's observations, times and returns, which the value is fitted to once more.
    previous: tuple[Array, Array, Array]


class Corrected(NamedTuple):
    """Samples with phi taken off their advantage, and phi's slope in the action."""

    samples: Samples
    slope: Array


def surrogate(actor: Actor, rows: Corrected) -> Array:
    """Its gradient is the estimate of the policy's."""
    samples, policy = rows.samples, actor(rows.samples.observation)
    fixed = jax.lax.stop_gradient(policy)
    in_mean, in_variance = stein_gradients(fixed, samples.action, samples.advantage, rows.slope)
    terms = in_mean * policy.mean + in_variance * jnp.exp(2 * policy.log_std)
    return jnp.mean(ratio_of(fixed, samples) * terms.sum(-1))


def corrected(phi: LateCritic | None, samples: Samples) -> Corrected:
    if phi is None:
        return Corrected(samples, jnp.zeros_like(samples.action))
    inputs = _timed(samples.observation, samples.time)
    value, slope = with_slope(lambda action: phi(inputs, action), samples.action)
    return Corrected(samples._replace(advantage=samples.advantage - value), slope)


@dataclass(frozen=True, kw_only=True)
class Stein(Algorithm):
    """PPO with a KL penalty and a learned control variate, phi, for continuous actions.

    The released order fits phi to the very samples that it then corrects, which is biased.
    """

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)

    fit: Annotated[
        Literal["minvar", "fitq", "none"],
        Setting(
            "Fit phi to lower the variance, or to the advantage. With none, this is plain PPO."
        ),
    ] = "minvar"
    order: Annotated[
        Literal["released", "unbiased"], Setting("Fit phi before the policy's steps, or after.")
    ] = "released"
    hidden: Annotated[
        tuple[int, ...] | None,
        Count("Widths of the policy's hidden layers. Default: from the task's size.", low=1),
    ] = None
    learning_rate: Annotated[
        float | None, Setting("The policy's step size. Default: from its widths.", low=1e-12)
    ] = None
    gamma: settings.Gamma = 0.995
    gae_lambda: settings.GaeLambda = 0.98
    num_envs: settings.NumEnvs = 10
    rollout_length: settings.RolloutLength = 1000
    epochs: Annotated[int, Count("Most steps of the policy on each rollout.", low=1)] = 20
    target_kl: Annotated[
        float, Setting("The divergence for each rollout that the penalty aims at.", low=1e-12)
    ] = 0.003
    phi_hidden: Annotated[tuple[int, ...], Count("Widths of phi's hidden layers.", low=1)] = (
        100,
        100,
    )
    phi_steps: Annotated[int, Count("Steps of phi on each whole rollout.", low=1)] = 500
    phi_learning_rate: Annotated[float, Setting("Phi's step size.", low=1e-12)] = 5e-4
    gradient_variance: GradientVariance = False

    def plan(self) -> Plan:
        stage = FromRollout(self.update, _VALUE_EPOCHS * self._value_batches)
        return Plan((stage,), self.num_envs, self.rollout_length)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        refuse_images(self, task)
        size, actions, keys = task.observations.size, task.actions, jax.random.split(key, 3)

        def mlp(inputs: int, hidden: tuple[int, ...], outputs: int, key: PRNGKeyArray) -> MLP:
            draw = jax.nn.initializers.variance_scaling(1, "fan_in", "normal")
            return redrawn(MLP(inputs, hidden, outputs, key=key, activation="tanh"), draw, key)

        def tapering(last: int) -> tuple[int, ...]:
            return 10 * (size + 1), math.isqrt(10 * (size + 1) * last), last

        hidden = tapering(10 * actions.size) if self.hidden is None else self.hidden
        pace = max(1, 10 * (size, *hidden)[-1] // 48)
        actor = Actor(mlp(size, hidden, actions.size, keys[0]), jnp.zeros(actions.size), pace)
        phi = LateCritic.of(size + 1, self.phi_hidden, actions, keys[1])
        shrink = 0.003 * math.sqrt(phi.rest.head.weight.size)
        phi = eqx.tree_at(
            lambda x: jax.tree.leaves(x.rest.head), phi, replace_fn=lambda x: shrink * x
        )
        column = jnp.zeros(self.num_envs * self.rollout_length)
        return State(
            Trained.of(actor),
            Trained.of(mlp(size + 1, tapering(5), 1, keys[2])),
            Trained.of(phi),
            RunningMoments.of(size),
            jnp.ones(()),
            jnp.zeros(self.num_envs),
            (jnp.zeros((len(column), size)), column, column),
        )

    def policy(self, state: State) -> Policy:
        return Policy(state.actor.net, state.moments)

    def act(
        self, policy: Policy, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        gaussian = policy.actor(_scaled(policy.moments, step.observation))
        return gaussian.sample(key) if explore else gaussian.mean, memory, gaussian

    def update(self, state: State, rollout: Rollout, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def value(observation: Array, time: Array) -> Array:
            return state.value.net(_timed(_scaled(state.moments, observation), time))[:, 0]

        # Returns are then of the size of one reward.
        reward = rollout.reward * (1 - self.gamma if self.gamma < 0.999 else 1)
        times, raw = samples_of(
            rollout._replace(reward=reward), state.times, value, self.gamma, self.gae_lambda
        )
        samples = standardised(raw._replace(observation=_scaled(state.moments, raw.observation)))
        stepped, metrics = self.improve(state, samples)
        stepped = stepped._replace(moments=state.moments.add(raw.observation), times=times)
        stepped, metrics["critic_loss"] = self.fit_value(stepped, raw, key)
        return stepped, metrics | {"entropy": samples.behaviour.entropy().mean()}

    def improve(self, state: State, samples: Samples) -> tuple[State, Metrics]:
        phi, used, metrics = state.phi, None, {}
        if self.fit != "none":
            phi, metrics["phi_loss"] = self.fit_phi(state.phi, samples)
            used = phi.net if self.order == "released" else state.phi.net
        rows = corrected(used, samples)
        if self.gradient_variance:
            for name, x in (("gradient", rows), ("plain", corrected(None, samples))):
                metrics[f"{name}_variance"] = gradient_variance(surrogate, state.actor.net, x)
        actor, kl = self.step_policy(state.actor, rows, state.penalty)
        (actor, kl), finite = if_finite((actor, kl), (state.actor, jnp.zeros(())))
        change = 1.5 ** (jnp.float32(kl > 2 * self.target_kl) - (kl < self.target_kl / 2) * finite)
        penalty = jnp.clip(state.penalty * change, 1 / _MOST_PENALTY, _MOST_PENALTY)
        metrics |= {"kl": kl, "kl_penalty": penalty, "nan_count": jnp.float32(~finite)}
        return state._replace(actor=actor, phi=phi, penalty=penalty), metrics

    def step_policy(
        self, actor: Trained[Actor], rows: Corrected, penalty: Array
    ) -> tuple[Trained[Actor], Array]:
        samples, rate = rows.samples, self.learning_rate or _rate(9e-4, actor.net.mlp)

        def divergence(net: Actor) -> Array:
            return samples.behaviour.kl(net(samples.observation)).mean()

        def loss(net: Actor) -> tuple[Array, None]:
            kl, gain = divergence(net), surrogate(net, rows) / samples.action.shape[1]
            return penalty * kl + 50 * jnp.maximum(0, kl - 2 * self.target_kl) ** 2 - gain, None

        def step(last: tuple[Trained[Actor], Array]) -> tuple[Trained[Actor], Array]:
            stepped, _ = last[0].descend(loss, rate)
            return stepped, divergence(stepped.net)

        return jax.lax.while_loop(
            lambda last: (
                (last[0].steps - actor.steps < self.epochs) & (last[1] <= 4 * self.target_kl)
            ),
            step,
            (actor, jnp.zeros(())),
        )

    def fit_phi(self, phi: Trained[LateCritic], samples: Samples) -> tuple[Any, Array]:
        def loss(net: LateCritic) -> tuple[Array, Array]:
            rows = corrected(net, samples)
            if self.fit == "fitq":
                return (jnp.mean(rows.samples.advantage**2),) * 2
            gradients = stein_gradients(
                samples.behaviour, samples.action, rows.samples.advantage, rows.slope
            )
            return (jnp.stack(gradients).var(1).sum(),) * 2

        fitted, losses = jax.lax.scan(
            lambda phi, _: phi.descend(loss, self.phi_learning_rate), phi, length=self.phi_steps
        )
        return if_finite((fitted, losses[-1]), (phi, jnp.zeros(())))[0]

    def fit_value(self, state: State, samples: Samples, key: PRNGKeyArray) -> tuple[State, Array]:
        latest, rate = (
            (samples.observation, samples.time, samples.returns),
            _rate(1e-3, state.value.net),
        )
        observation, time, returns = (
            jnp.concatenate([new, jnp.where(state.value.steps > 0, old, new)])
            for new, old in zip(latest, state.previous, strict=True)
        )
        inputs = _timed(_scaled(state.moments, observation), time)

        def descend(value: Trained[MLP], index: Array) -> tuple[Trained[MLP], Array]:
            seen, target = sharding.shard((inputs[index], returns[index]))
            return value.descend(lambda net: (jnp.mean((net(seen)[:, 0] - target) ** 2),) * 2, rate)

        size = min(_VALUE_BATCH, len(samples.time))
        epochs = minibatch_indices(key, len(time), size, _VALUE_EPOCHS).reshape(
            _VALUE_EPOCHS, -1, size
        )
        indices = epochs[:, : self._value_batches].reshape(-1, size)
        value, losses = jax.lax.scan(descend, state.value, indices)
        return state._replace(value=value, previous=latest), losses.mean()

    @property
    def _value_batches(self) -> int:
        return max(1, self.num_envs * self.rollout_length // _VALUE_BATCH)


def _scaled(moments: RunningMoments, observation: Array) -> Array:
    return (observation - moments.mean[None]) / (3 * (jnp.sqrt(moments.variance[None]) + 0.1))


def _timed(observation: Array, time: Array) -> Array:
    return jnp.column_stack([observation, time / 1000])


def _rate(base: float, mlp: MLP) -> float:
    """Over the root of the middle layer's width."""
    layers = mlp.hidden or (mlp.head,)
    return base / math.sqrt(len(layers[len(layers) // 2].bias))
