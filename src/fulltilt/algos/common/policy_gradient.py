"""What VPG, TRPO and their kin share: a Gaussian or categorical policy, and its advantages."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Count, Setting
from fulltilt.maths.control_variates import gradient_variance
from fulltilt.maths.returns import episode_times, gae
from fulltilt.nets.baselines import LinearBaseline, NeuralBaseline
from fulltilt.nets.heads import StochasticPolicy
from fulltilt.nets.mlp import MLP, redrawn
from fulltilt.optim.train_state import Trained, if_finite
from fulltilt.samplers.rollouts import FromRollout

Actor = Trained[StochasticPolicy]
Objective = Callable[[StochasticPolicy], Array]
GradientVariance = Annotated[bool, Setting("Log the variance of the policy's gradient.")]

_LEAST_LOG_STD = math.log(1e-6)


class State(NamedTuple):
    actor: Actor
    baseline: LinearBaseline | NeuralBaseline
    # The steps that each environment's open episode has had.
    times: Array
    critic: Any = None


class Samples(NamedTuple):
    """A rollout as rows, one environment after another."""

    observation: Array
    time: Array
    action: Array
    # The distribution that each action was drawn from.
    behaviour: Any
    advantage: Array
    returns: Array


def samples_of(
    rollout: Rollout, times: Array, value: Callable[[Array, Array], Array], gamma: float, lam: float
) -> tuple[Array, Samples]:
    """The next `times`, and the rows. `value` knows the time, so a time limit is a true end."""
    times, time = episode_times(times, rollout.step.first)
    reward, ended = rollout.reward, rollout.terminated | rollout.truncated

    def rows(array: Array) -> Array:
        return array.swapaxes(0, 1).reshape(-1, *array.shape[2:])

    seen = rows(rollout.step.observation)
    now = value(seen, rows(time)).reshape(reward.shape[::-1]).T
    after = jnp.concatenate([now[1:], value(rollout.next_observation[-1], times)[None]])
    advantage, surplus = (
        gae(reward, now, after, ended, ended, gamma=gamma, lam=decay) for decay in (lam, 1)
    )
    columns = (time, rollout.action, rollout.extras, advantage, now + surplus)
    return times, Samples(seen, *jax.tree.map(rows, columns))


def spread_of(advantage: Array) -> Array:
    return advantage.std() + 1e-8


def standardised(samples: Samples) -> Samples:
    advantage = samples.advantage
    return samples._replace(advantage=(advantage - advantage.mean()) / spread_of(advantage))


def ratio_of(distribution: Any, samples: Samples) -> Array:
    log_ratio = distribution.log_prob(samples.action) - samples.behaviour.log_prob(samples.action)
    return jnp.exp(log_ratio)


def sampled_term(actor: Callable[[Array], Any], samples: Samples) -> Array:
    return jnp.mean(ratio_of(actor(samples.observation), samples) * samples.advantage)


def refuse_images(algo: Algorithm, task: Task) -> None:
    # Stacked and float images have always been taken, flattened, and the run says so.
    if any(part.is_image and not part.stacked_or_float_image for part in task.observations.parts):
        raise InputError(
            f"{type(algo).__name__} works on a whole rollout at once, which is too much for "
            "images. Use ppo or vtrace."
        )


def adam_step(
    actor: Actor, objective: Objective, seen: Array, rate: float
) -> tuple[Actor, Metrics]:
    stepped, _ = actor.descend(lambda net: (-objective(net), None), rate)
    stepped, finite = if_finite(stepped, actor)
    kl = actor.net(seen).kl(stepped.net(seen)).mean()  # type: ignore[arg-type]
    return stepped, {"kl": kl, "nan_count": jnp.float32(~finite)}


@dataclass(frozen=True, kw_only=True)
class PolicyGradient(Algorithm):
    hidden: Annotated[tuple[int, ...], Count("Widths of the policy's hidden layers.", low=1)] = (
        100,
        50,
    )
    baseline: Annotated[Literal["linear", "neural"], Setting("What values a state.")] = "linear"
    gamma: settings.Gamma = 0.99
    gae_lambda: settings.GaeLambda = 0.97
    num_envs: settings.NumEnvs = 5
    rollout_length: settings.RolloutLength = 1000
    gradient_variance: GradientVariance = False

    def plan(self) -> Plan:
        return Plan((FromRollout(self.update),), self.num_envs, self.rollout_length)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        refuse_images(self, task)
        (actor_key, baseline_key), size = jax.random.split(key), task.observations.size
        mlp = MLP(size, self.hidden, task.actions.width, key=actor_key, activation="tanh")
        mlp = redrawn(mlp, jax.nn.initializers.glorot_uniform(), actor_key)
        baseline = (LinearBaseline if self.baseline == "linear" else NeuralBaseline).of
        actor = Trained.of(StochasticPolicy(mlp, task.actions, 0.0))
        return State(actor, baseline(size, baseline_key), jnp.zeros(self.num_envs))

    def policy(self, state: State) -> StochasticPolicy:
        return state.actor.net

    def act(
        self, policy: Any, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        distribution = policy(step.observation)
        # The sample is stored and scored unclipped; only the environment's copy is clipped.
        return distribution.sample(key) if explore else distribution.mode(), memory, distribution

    def logits(self, policy: Any, observation: Array) -> Array:
        return policy(observation).logits

    def update(self, state: State, rollout: Rollout, key: PRNGKeyArray) -> tuple[State, Metrics]:
        times, samples = samples_of(
            rollout, state.times, state.baseline, self.gamma, self.gae_lambda
        )
        state, metrics = self.improve(state, samples, key)
        if (log_std := state.actor.net.log_std) is not None:
            floored = jnp.maximum(log_std, _LEAST_LOG_STD)
            state = eqx.tree_at(lambda state: state.actor.net.log_std, state, floored)
        baseline = state.baseline.fitted(samples.observation, samples.time, samples.returns)
        metrics["entropy"] = samples.behaviour.entropy().mean()
        return state._replace(baseline=baseline, times=times), metrics

    def improve(self, state: State, samples: Samples, key: PRNGKeyArray) -> tuple[State, Metrics]:
        samples = standardised(samples)
        actor, metrics = self.ascend(
            state.actor, lambda net: sampled_term(net, samples), samples.observation
        )
        if self.gradient_variance:
            metrics["gradient_variance"] = gradient_variance(sampled_term, state.actor.net, samples)
        return state._replace(actor=actor), metrics

    @abstractmethod
    def ascend(self, actor: Actor, objective: Objective, seen: Array) -> tuple[Actor, Metrics]:
        """One step that raises the objective. A step that fails changes nothing, and is counted."""
