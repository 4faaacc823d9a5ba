"""What V-trace and V-MPO share: a policy and a value on one trunk, and the scale of that value."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.unrolled import Unrolled
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Setting
from fulltilt.maths.distributions import Gaussian
from fulltilt.maths.schedules import annealed
from fulltilt.nets.heads import StochasticPolicy
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import PopArt
from fulltilt.nets.recurrent import Trunk
from fulltilt.samplers.rollouts import FromRollout


class Policy(NamedTuple):
    trunk: Trunk
    actor: StochasticPolicy


class Nets(NamedTuple):
    policy: Policy
    critic: MLP


class Outputs(NamedTuple):
    """For each step of a batch of unrolls. Values are in the reward's units."""

    distribution: Any
    value: Array
    next_value: Array


@dataclass(frozen=True, kw_only=True)
class ActorCritic(Unrolled):
    trace_decay: Annotated[float, Setting("Lambda, the decay of a return's trace.", high=1)] = 1.0
    value_weight: Annotated[float, Setting("Weight of half the squared error of values.")] = 0.5
    value_scale_rate: Annotated[
        float, Setting("Share by which the values' scale follows each batch (0: none).", high=1)
    ] = 0.01

    def plan(self) -> Plan:
        stage = FromRollout(self.update, batch_size=self.batch_size * self.rollout_length)
        return Plan((stage,), self.num_envs, self.rollout_length, unrolls=self.batch_size)

    def nets(self, task: Task, key: PRNGKeyArray) -> Nets:
        trunk_key, actor_key, critic_key = jax.random.split(key, 3)
        trunk = self.trunk(task, trunk_key)
        head = MLP(trunk.size, (), task.actions.width, key=actor_key, head_gain=0.01)
        critic = MLP(trunk.size, (), 1, key=critic_key, head_gain=0.01)
        return Nets(Policy(trunk, StochasticPolicy(head, task.actions, -0.5)), critic)

    def act(
        self, policy: Policy, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        features, memory = policy.trunk(memory, step)
        distribution = policy.actor(features)
        return distribution.sample(key) if explore else distribution.mode(), memory, distribution

    def logits(self, policy: Policy, observation: Array) -> Array:
        distribution = policy.actor(policy.trunk.perceive(observation))
        assert not isinstance(distribution, Gaussian)
        return distribution.logits

    def carry_over(self, earlier: Any, fresh: Any) -> Any:
        return earlier._replace(planned_steps=fresh.planned_steps)

    def outputs(self, nets: Nets, scale: PopArt, rollout: Rollout) -> Outputs:
        trunk, start = nets.policy.trunk, jax.tree.map(lambda x: x[0], rollout.memory)
        features, memories = trunk.unroll(start, rollout.step)
        following = trunk.following(rollout, features, memories)
        value, next_value = (scale.restore(nets.critic(x)[..., 0]) for x in (features, following))
        return Outputs(nets.policy.actor(features), value, jax.lax.stop_gradient(next_value))

    def rate(self, state: Any, rollout: Rollout) -> Array:
        elapsed = rollout.step.elapsed[0, 0]
        return self.learning_rate * annealed(
            self.anneal_learning_rate, elapsed, state.planned_steps
        )

    def rescaled(self, nets: Nets, scale: PopArt, targets: Array) -> tuple[Nets, PopArt]:
        if not self.value_scale_rate:
            return nets, scale
        scale, critic = scale.follow(targets, self.value_scale_rate, nets.critic)
        return nets._replace(critic=critic), scale

    @abstractmethod
    def update(self, state: Any, rollout: Rollout, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """One gradient step on a batch of unrolls."""
