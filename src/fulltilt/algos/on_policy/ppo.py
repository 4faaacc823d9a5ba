"""Proximal policy optimisation with a clipped ratio (Schulman et al., 2017, arXiv:1707.06347)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Count, Setting
from fulltilt.maths.distributions import Gaussian
from fulltilt.maths.returns import gae, returns_so_far
from fulltilt.maths.schedules import annealed
from fulltilt.maths.shuffling import minibatch_indices
from fulltilt.nets.encoders.builder import Builder
from fulltilt.nets.heads import StochasticPolicy
from fulltilt.nets.mlp import MLP, Activation
from fulltilt.nets.normalisers import RunningMoments
from fulltilt.nets.recurrent import Cells, Trunk
from fulltilt.optim.train_state import Trained
from fulltilt.samplers.rollouts import FromRollout
from fulltilt.system import sharding


class Nets(NamedTuple):
    actor: StochasticPolicy
    critic: MLP
    # What both share: convolutions if there are images, or with memory a whole `Trunk`.
    torso: Any = None


class State(NamedTuple):
    nets: Trained[Nets]
    observation_moments: RunningMoments
    return_moments: RunningMoments
    open_returns: Array
    planned_steps: Array


class Policy(NamedTuple):
    actor: StochasticPolicy
    observation_moments: RunningMoments
    torso: Any = None


class Samples(NamedTuple):
    """Rows or, with memory, sequences with leading axes (sequence, time)."""

    # With memory, the whole `TimeStep`.
    observation: Any
    action: Array
    log_prob: Array
    advantage: Array
    value_target: Array
    memory: Any = ()


@dataclass(frozen=True, kw_only=True)
class PPO(Algorithm):
    """Proximal policy optimisation: on-policy, for any kind of action."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        # RL Baselines3 Zoo's tuned settings for HalfCheetah.
        "zoo-halfcheetah": {
            "hidden": (256, 256),
            "activation": "relu",
            "orthogonal_init": False,
            "initial_log_std": -2.0,
            "learning_rate": 2.0633e-5,
            "gamma": 0.98,
            "gae_lambda": 0.92,
            "rollout_length": 512,
            "epochs": 20,
            "clip": 0.1,
            "entropy_weight": 4.01762e-4,
            "value_weight": 0.58096,
            "max_grad_norm": 0.8,
            "normalise_observations": True,
            "normalise_rewards": True,
        },
        # The paper's settings for Atari, with a constant clip.
        "atari": {
            "hidden": (512,),
            "activation": "relu",
            "learning_rate": 2.5e-4,
            "anneal_learning_rate": True,
            "num_envs": 8,
            "rollout_length": 128,
            "minibatch_size": 256,
            "epochs": 3,
            "clip": 0.1,
            "entropy_weight": 0.01,
        },
    }

    hidden: settings.Hidden = (64, 64)
    activation: Annotated[Activation, Setting("Activation of the hidden layers.")] = "tanh"
    orthogonal_init: Annotated[bool, Setting("Start from orthogonal weights.")] = True
    initial_log_std: Annotated[
        float, Setting("Log spread of continuous actions at the start.", low=-20, high=2)
    ] = 0.0
    memory: settings.Memory = "none"
    memory_size: settings.MemorySize = 64
    sequence_length: Annotated[
        int, Count("With memory, the consecutive steps that a gradient goes back through.", low=1)
    ] = 16
    learning_rate: settings.LearningRate = 3e-4
    anneal_learning_rate: settings.AnnealLearningRate = False
    gamma: settings.Gamma = 0.99
    gae_lambda: settings.GaeLambda = 0.95
    num_envs: settings.NumEnvs = 1
    rollout_length: settings.RolloutLength = 2048
    minibatch_size: Annotated[int, Count("Steps in each update.", low=2)] = 64
    epochs: Annotated[int, Count("Passes over each rollout.", low=1)] = 10
    clip: Annotated[float, Setting("How far the probability ratio may move from 1.")] = 0.2
    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus.")] = 0.0
    value_weight: Annotated[float, Setting("Weight of the value loss.")] = 0.5
    max_grad_norm: settings.MaxGradNorm = 0.5
    normalise_observations: Annotated[
        bool, Setting("Standardise observations by running statistics.")
    ] = False
    normalise_rewards: Annotated[
        bool, Setting("Divide rewards by the running spread of the discounted return.")
    ] = False

    def plan(self) -> Plan:
        steps = self.num_envs * self.rollout_length
        if steps < self.minibatch_size:
            raise InputError(
                f"minibatch_size is {self.minibatch_size}, but a rollout has only {steps} steps "
                "(num_envs x rollout_length). Lower minibatch_size or raise rollout_length."
            )
        if self.rollout_length % self._span or self.minibatch_size % self._span:
            fitting = math.gcd(self.rollout_length, self.minibatch_size)
            raise InputError(
                f"sequence_length is {self._span}, which does not divide both rollout_length and "
                f"minibatch_size. Use {fitting}, or make those multiples of it."
            )
        gradient_steps = self.epochs * (steps // self.minibatch_size)
        stage = FromRollout(self.update, gradient_steps, self.minibatch_size)
        return Plan((stage,), num_envs=self.num_envs, rollout_length=self.rollout_length)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        if self.memory == "lstm":
            torso = Trunk(
                Builder(task, ()), self.memory_size, jax.random.fold_in(key, 2), bypass=True
            )
            size = torso.size
        else:
            torso, size = Builder(task, self.hidden).features(key)

        def mlp(key: PRNGKeyArray, outputs: int, gain: float) -> MLP:
            return MLP(
                size,
                self.hidden,
                outputs,
                key=key,
                activation=self.activation,
                head_gain=gain if self.orthogonal_init else None,
            )

        actor_key, critic_key = jax.random.split(key)
        actor_mlp = mlp(actor_key, task.actions.width, 0.01)
        actor = StochasticPolicy(actor_mlp, task.actions, self.initial_log_std)
        return State(
            Trained.of(Nets(actor, mlp(critic_key, 1, 1.0), torso)),
            RunningMoments.of(task.observations.size),
            RunningMoments.of(1),
            jnp.zeros(self.num_envs),
            jnp.float32(task.steps),
        )

    def policy(self, state: State) -> Policy:
        return Policy(state.nets.net.actor, state.observation_moments, state.nets.net.torso)

    def init_memory(self, task: Task, count: int) -> Any:
        return Cells.empty(count, self.memory_size) if self.memory == "lstm" else ()

    def act(
        self, policy: Policy, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        if self.memory == "lstm":
            features, memory = policy.torso(memory, self._scaled(policy.observation_moments, step))
            distribution = policy.actor(features)
        else:
            distribution = self._distribution(policy, step.observation)
        # The sample is stored and scored unclipped; only the environment's copy is clipped.
        action = distribution.sample(key) if explore else distribution.mode()
        return action, memory, distribution

    def logits(self, policy: Policy, observation: Array) -> Array:
        distribution = self._distribution(policy, observation)
        assert not isinstance(distribution, Gaussian)
        return distribution.logits

    def carry_over(self, earlier: State, fresh: State) -> State:
        return earlier._replace(planned_steps=fresh.planned_steps)

    def update(self, state: State, rollout: Rollout, key: PRNGKeyArray) -> tuple[State, Metrics]:
        reward = rollout.reward
        if self.normalise_rewards:
            state, reward = self._scale_rewards(state, rollout)
        samples = self._samples(state, rollout, reward)
        elapsed = rollout.step.elapsed[0, 0]
        rate = self.learning_rate * annealed(
            self.anneal_learning_rate, elapsed, state.planned_steps
        )

        def descend(nets: Trained[Nets], index: Array) -> tuple[Trained[Nets], Metrics]:
            minibatch = sharding.shard(jax.tree.map(lambda column: column[index], samples))
            return nets.descend(
                lambda net: self.loss(net, minibatch),
                rate,
                max_norm=self.max_grad_norm,
                epsilon=1e-5,
            )

        size = self.minibatch_size // self._span
        indices = minibatch_indices(key, len(samples.action), size, self.epochs)
        nets, metrics = jax.lax.scan(descend, state.nets, indices)
        state = state._replace(nets=nets)
        if self.normalise_observations:
            # Only now, so that the epochs saw the inputs that the actions were drawn from.
            moments = state.observation_moments.add(_rows(rollout.step.observation))
            state = state._replace(observation_moments=moments)
        return state, jax.tree.map(jnp.mean, metrics)

    def loss(self, nets: Nets, samples: Samples) -> tuple[Array, Metrics]:
        if self.memory == "lstm":
            steps = jax.tree.map(lambda x: x.swapaxes(0, 1), samples.observation)
            features = nets.torso.unroll(samples.memory, steps)[0].swapaxes(0, 1)
        else:
            features = _through(nets.torso, samples.observation)
        distribution = nets.actor(features)
        log_ratio = distribution.log_prob(samples.action) - samples.log_prob
        ratio = jnp.exp(log_ratio)
        advantage = samples.advantage - samples.advantage.mean()
        advantage /= samples.advantage.std(ddof=1) + 1e-8
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        actor_loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
        critic_loss = jnp.mean((nets.critic(features)[..., 0] - samples.value_target) ** 2)
        entropy = distribution.entropy().mean()
        total = actor_loss + self.value_weight * critic_loss
        if self.entropy_weight:
            total -= self.entropy_weight * entropy
        return total, {
            "actor_loss": actor_loss,
            "critic_loss": critic_loss,
            "entropy": entropy,
            "kl": jnp.mean(ratio - 1 - log_ratio),
        }

    @property
    def _span(self) -> int:
        return self.sequence_length if self.memory == "lstm" else 1

    def _distribution(self, policy: Policy, observation: Array) -> Any:
        scaled = self._features(policy.observation_moments, observation)
        return policy.actor(_through(policy.torso, scaled))

    def _features(self, moments: RunningMoments, observation: Array) -> Array:
        return moments.standardise(observation) if self.normalise_observations else observation

    def _scaled(self, moments: RunningMoments, step: TimeStep) -> TimeStep:
        return step._replace(observation=self._features(moments, step.observation))

    def _scale_rewards(self, state: State, rollout: Rollout) -> tuple[State, Array]:
        ended = rollout.terminated | rollout.truncated
        open_returns, returns = returns_so_far(
            state.open_returns, rollout.reward, ended, gamma=self.gamma
        )
        moments = state.return_moments.add(returns.reshape(-1, 1))
        reward = moments.scale(rollout.reward.reshape(-1, 1)).reshape(ended.shape)
        return state._replace(return_moments=moments, open_returns=open_returns), reward

    def _samples(self, state: State, rollout: Rollout, reward: Array) -> Samples:
        step, next_step = (
            self._scaled(state.observation_moments, jax.tree.map(_rows, raw))
            for raw in (rollout.step, rollout.next_step())
        )
        memory = jax.tree.map(_rows, rollout.memory)
        value, next_value = (
            x.reshape(reward.shape) for x in _values(state.nets.net, memory, step, next_step)
        )
        advantage = gae(
            reward,
            value,
            next_value,
            rollout.terminated,
            rollout.truncated,
            gamma=self.gamma,
            lam=self.gae_lambda,
        )
        log_prob = rollout.extras.log_prob(rollout.action)
        columns = (rollout.action, log_prob, advantage, advantage + value)
        if self.memory == "none":
            return Samples(step.observation, *map(_rows, columns))

        def sequences(rows: Array) -> Array:
            pieces = rows.reshape(-1, self._span, reward.shape[1], *rows.shape[1:])
            return _rows(pieces.swapaxes(1, 2))

        samples = jax.tree.map(sequences, Samples(step, *map(_rows, columns), memory))  # type: ignore[call-arg]
        return samples._replace(memory=jax.tree.map(lambda x: x[:, 0], samples.memory))


def _through(torso: Any, observation: Array) -> Array:
    return observation if torso is None else torso(observation)


def _values(nets: Nets, memory: Any, step: TimeStep, next_step: TimeStep) -> tuple[Array, Array]:
    """Of each row's step, and of what that led to."""

    def of(rows: Any) -> tuple[Array, Array]:
        memory, step, next_step = rows
        if isinstance(nets.torso, Trunk):
            features, memory = nets.torso(memory, step)
            return nets.critic(features), nets.critic(nets.torso(memory, next_step)[0])
        before, after = (_through(nets.torso, x.observation) for x in (step, next_step))
        return nets.critic(before), nets.critic(after)

    rows, size = (memory, step, next_step), math.gcd(len(step.first), 64)
    if nets.torso is None:
        return of(rows)
    # The patches of a whole rollout's images would take gigabytes.
    return jax.lax.map(of, jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows))


def _rows(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])
