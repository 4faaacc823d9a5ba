"""Conservative Q-learning (Kumar et al., 2020, arXiv:2006.04779)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.actor_critic import sac
from fulltilt.algos.common.bellman import bellman_loss
from fulltilt.algos.common.discrete import Chooser, Epsilon, double_q_loss
from fulltilt.algos.common.off_policy import Scaled
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.maths.distributions import Gaussian, pick, squashed_sample
from fulltilt.nets.heads import Critics, wide_gaussian
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.optim.train_state import Trained, track


class State(NamedTuple):
    """SAC's state, and the Lagrange multiplier."""

    actor: Trained[MLP]
    critics: Trained[Critics]
    target_critics: Critics
    log_temperature: Trained[Array]
    scaler: Scaler
    log_multiplier: Trained[Array]


class DiscreteState(eqx.Module):
    critics: Trained[Critics]
    target_critics: Critics
    scaler: Scaler
    log_multiplier: Trained[Array]
    actions: ActionSpec = eqx.field(static=True)


@dataclass(frozen=True, kw_only=True)
class CQL(sac.SAC):
    """Conservative Q-learning, which pushes unlogged actions down: offline, for any actions."""

    action_kinds: ClassVar[tuple[str, ...]] = ("continuous", "discrete", "multi-discrete")

    initial_temperature: sac.InitialTemperature = 0.1
    conservative_weight: Annotated[
        float, Setting("Weight of the gap between all actions' values and the logged one's.")
    ] = 1.0
    target_gap: Annotated[
        float | None,
        Setting("Learn a factor on that weight that holds the gap here.", low=-math.inf),
    ] = None
    action_samples: Annotated[
        int, Setting("Continuous actions drawn from each of three proposals.", low=1, high=1000)
    ] = 4
    max_backup: Annotated[
        bool, Setting("Back up the best of the sampled continuous actions, not the mean action.")
    ] = False
    epsilon: Epsilon = 0.05

    def init(self, key: PRNGKeyArray, task: Task) -> Any:
        log_multiplier = Trained.of(jnp.zeros(()))
        if task.actions.kind == "continuous":
            return State(*super().init(key, task), log_multiplier)
        critics, scaler = Critics.of(self.builder(task), self.num_critics, key), self.scaler(task)
        return DiscreteState(Trained.of(critics), critics, scaler, log_multiplier, task.actions)

    def acting_net(self, state: Any) -> Any:
        if isinstance(state, DiscreteState):
            return Chooser(state.critics.net, state.actions)
        return state.actor.net

    def choose(self, net: Any, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        if isinstance(net, Chooser):
            return net.act(step.observation, key, self.epsilon * explore)
        return super().choose(net, step, key, explore)

    def logits(self, policy: Scaled, observation: Array) -> Array:
        return policy.net(policy.scaler(observation))

    def update(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        if isinstance(state, DiscreteState):
            return self._update_discrete(state, batch)
        uniform_key, normal_key = jax.random.split(key)
        count, shape = self.action_samples, batch.action.shape
        noise = jax.random.normal(normal_key, (2 * count + 1, *shape))
        here, next_ = (
            wide_gaussian(state.actor.net, x) for x in (batch.observation, batch.next_observation)
        )
        both = Gaussian(
            *(jnp.stack(pair).repeat(count, 0) for pair in zip(here, next_, strict=True))
        )
        proposed, log_prob = squashed_sample(both, noise[1:])
        uniform = jax.random.uniform(uniform_key, (count, *shape), minval=-1, maxval=1)

        next_actions = proposed[count:] if self.max_backup else jnp.tanh(next_.mean)[None]
        next_value = self.reduce(state.target_critics(batch.next_observation, next_actions)).max(0)
        target = batch.reward + batch.discount * next_value

        def loss(net: Critics) -> tuple[Array, Metrics]:
            # Every action is scored at this observation, also those drawn for the next one.
            q = net(batch.observation, jnp.concatenate([batch.action[None], uniform, proposed]))
            logged, from_uniform, from_policy = jnp.split(q, [1, 1 + count], axis=1)
            weighted = [
                from_uniform + shape[-1] * math.log(2),
                self.calibrate(from_policy, batch) - log_prob[None],
            ]
            gaps = jax.nn.logsumexp(jnp.concatenate(weighted, axis=1), axis=1) - logged[:, 0]
            return self._penalised(bellman_loss(logged[:, 0], target), gaps.mean(1), state)

        critics, metrics = state.critics.descend(loss, self.learning_rate)
        state = state._replace(critics=critics, log_multiplier=self._multiplier(state, metrics))
        state, actor_metrics = self.improve(state, batch, noise[0])
        return state, metrics | actor_metrics

    def calibrate(self, q: Float[Array, "member sample batch"], batch: Transitions) -> Array:
        """The values of the policy's proposals, as the penalty is to see them."""
        return q

    def _update_discrete(
        self, state: DiscreteState, batch: Transitions
    ) -> tuple[DiscreteState, Metrics]:
        q_loss = double_q_loss(self, self.acting_net(state), state.target_critics, batch)

        def loss(net: Critics) -> tuple[Array, Metrics]:
            table = net.table(batch.observation)
            q = table.mean(0)
            gap = jax.nn.logsumexp(q, axis=-1) - pick(q, state.actions.to_choice(batch.action))
            return self._penalised(q_loss(table), gap.mean(keepdims=True), state)

        critics, metrics = state.critics.descend(loss, self.learning_rate)
        targets = track(state.target_critics, critics.net, self.tau)
        multiplier = self._multiplier(state, metrics)
        return DiscreteState(critics, targets, state.scaler, multiplier, state.actions), metrics

    def _penalised(
        self, bellman: tuple[Array, Metrics], gaps: Array, state: Any
    ) -> tuple[Array, Metrics]:
        weight = self.conservative_weight * jnp.minimum(jnp.exp(state.log_multiplier.net), 1e6)
        metrics = bellman[1] | {"gap": gaps.mean(), "gap_weight": weight}
        return bellman[0] + weight * gaps.sum(), metrics

    def _multiplier(self, state: Any, metrics: Metrics) -> Trained[Array]:
        if self.target_gap is None:
            return state.log_multiplier
        excess = metrics["gap"] - self.target_gap
        return state.log_multiplier.descend(lambda x: (-x * excess, None), self.learning_rate)[0]
