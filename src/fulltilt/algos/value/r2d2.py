"""Recurrent replay distributed DQN (Kapturowski et al., 2019), as in SEED RL (arXiv:1910.06591)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.algos.common.off_policy import NStep
from fulltilt.algos.common.unrolled import Unrolled, Unrolls
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Rollout, Sequences, TimeStep
from fulltilt.core.plan import PRIORITY, Metrics, Plan, Stage
from fulltilt.core.settings import Count, Setting
from fulltilt.maths.distributions import epsilon_greedy, pick
from fulltilt.maths.returns import n_step_targets
from fulltilt.maths.schedules import annealed
from fulltilt.maths.value_transform import squash, unsquash
from fulltilt.nets.mlp import MLP
from fulltilt.nets.recurrent import Trunk
from fulltilt.optim.train_state import Trained, copy_if
from fulltilt.samplers.sequences import SequenceSampler


class Net(NamedTuple):
    trunk: Trunk
    value: MLP
    advantage: MLP

    def q(self, features: Array) -> Array:
        """Squashed."""
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdims=True)


class State(NamedTuple):
    online: Trained[Net]
    target: Net
    planned_steps: Array


@dataclass(frozen=True, kw_only=True)
class R2D2(Unrolled):
    """Recurrent Q-learning from a prioritised replay of unrolls: for discrete actions."""

    action_kinds = ("discrete",)
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "atari": {
            "hidden": (512,),
            "memory_size": 512,
            "num_envs": 64,
            "rollout_length": 80,
            "burn_in": 40,
            "n_step": 5,
            "batch_size": 64,
            "buffer_size": 100_000 * 80,
            "learning_starts": 5_000 * 80,
            "updates_per_step": 0.75 / (64 * 80),
            "learning_rate": 1e-4,
            "anneal_learning_rate": False,
            "adam_epsilon": 1e-3,
            "max_grad_norm": 80.0,
            "gamma": 0.997,
            "target_period": 2_500,
            "raw_games": True,
        }
    }

    memory: settings.Memory = "lstm"
    batch_size: Unrolls = 8
    learning_rate: settings.LearningRate = 1e-3
    burn_in: Annotated[int, Count("Earlier steps that only bring the memory up to date.")] = 4
    n_step: NStep = 10
    buffer_size: settings.BufferSize = 50_000
    learning_starts: Annotated[int, Setting("Steps before the first update.")] = 2_000
    updates_per_step: settings.UpdatesPerStep = 0.04
    adam_epsilon: settings.AdamEpsilon = 1e-5
    target_period: settings.TargetPeriod = 50
    epsilon: Annotated[
        float,
        Setting(
            "The first environment's chance of a random action. The last has its 8th power.", high=1
        ),
    ] = 0.4
    priority_exponent: Annotated[float, Setting("Priority is the error to this power.", high=2)] = (
        0.9
    )
    weight_exponent: Annotated[float, Setting("Share of that bias that is undone.", high=1)] = 0.6
    largest_share: Annotated[
        float, Setting("Weight of an unroll's largest error, against its mean one.", high=1)
    ] = 0.9
    raw_games: Annotated[bool, Setting("Atari: never clip rewards, or end at a lost life.")] = False

    def plan(self) -> Plan:
        sampler = SequenceSampler(
            self.batch_size, self.rollout_length, self.burn_in, self.first_priority
        )
        stage = Stage(self.update, sampler, updates_per_step=self.updates_per_step)
        return Plan(
            (stage,),
            self.num_envs,
            self.rollout_length,
            buffer_size=self.buffer_size,
            learning_starts=self.learning_starts,
            unrolls=min(self.batch_size, self.num_envs),
            raw_rewards=self.raw_games,
        )

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        trunk_key, value_key, advantage_key = jax.random.split(key, 3)
        trunk, hidden = self.trunk(task, trunk_key), self.hidden[-1:]
        value = MLP(trunk.size, hidden, 1, key=value_key)
        net = Net(trunk, value, MLP(trunk.size, hidden, task.actions.choices, key=advantage_key))
        return State(Trained.of(net), net, jnp.float32(task.steps))

    def policy(self, state: State) -> Net:
        return state.online.net

    def carry_over(self, earlier: State, fresh: State) -> State:
        # The learning rate's schedule counts Adam's steps, so both begin again.
        online = Trained.of(earlier.online.net)
        return earlier._replace(online=online, planned_steps=fresh.planned_steps)

    def act(
        self, policy: Net, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Any, Any]:
        features, memory = policy.trunk(memory, step)
        q = policy.q(features)
        action = epsilon_greedy(q, self.epsilons(step.env_index), key) if explore else q.argmax(-1)
        return action, memory, q

    def epsilons(self, env_index: Array) -> Array:
        return self.epsilon ** (1 + 7 * env_index.astype(float) / max(self.num_envs - 1, 1))

    def logits(self, policy: Net, observation: Array) -> Array:
        return policy.q(policy.trunk.perceive(observation))

    def q_values(self, critic: Net, observation: Array, action: Array) -> Array:
        return unsquash(self.logits(critic, observation))

    def update(self, state: State, batch: Sequences, key: PRNGKeyArray) -> tuple[State, Metrics]:
        rollout, next_q = batch.rollout, self.values(state.target, batch)[1]
        weights = (batch.priority.min() / batch.priority) ** self.weight_exponent

        def loss(net: Net) -> tuple[Array, Metrics]:
            q, chooser = self.values(net, batch)
            errors = self.errors(rollout, q, pick(next_q, chooser.argmax(-1)))
            return jnp.mean(weights * 0.5 * (errors**2).sum(0)), {
                "critic_loss": 0.5 * jnp.mean(errors**2),
                "q": unsquash(pick(q, rollout.action)).mean(),
                PRIORITY: self.priority(errors),
            }

        planned = self.updates_per_step * state.planned_steps
        rate = self.learning_rate * annealed(self.anneal_learning_rate, state.online.steps, planned)
        online, metrics = state.online.descend(
            loss, rate, max_norm=self.max_grad_norm, epsilon=self.adam_epsilon
        )
        target = copy_if(online.steps % self.target_period == 0, state.target, online.net)
        return state._replace(online=online, target=target), metrics

    def values(self, net: Net, batch: Sequences) -> tuple[Array, Array]:
        """Q of each trained step, and of what it led to."""
        features, memories = net.trunk.unroll(burnt_in(net.trunk, batch), batch.rollout.step)
        return net.q(features), net.q(net.trunk.following(batch.rollout, features, memories))

    def errors(self, rollout: Rollout, q: Array, next_value: Array) -> Float[Array, "time batch"]:
        targets = n_step_targets(
            rollout.reward,
            unsquash(next_value),
            rollout.terminated,
            rollout.truncated,
            gamma=self.gamma,
            n=self.n_step,
        )
        return squash(targets) - pick(q, rollout.action)

    def priority(self, errors: Float[Array, "time batch"]) -> Array:
        sizes, share = jnp.abs(errors), self.largest_share
        return (share * sizes.max(0) + (1 - share) * sizes.mean(0)) ** self.priority_exponent

    def first_priority(self, rollout: Rollout) -> Array:
        """From acting's values. Where the next one is unknown, a step's own stands in."""
        best, unknown = rollout.extras.max(-1), rollout.truncated.at[-1].set(True)
        next_value = jnp.where(unknown, best, jnp.roll(best, -1, 0))
        return self.priority(self.errors(rollout, rollout.extras, next_value))


def burnt_in(trunk: Trunk, batch: Sequences) -> Any:
    """The memory that enters the first trained step. It has no gradient."""
    if trunk.core is None or not len(batch.burn_in.first):
        return batch.memory
    memories = jax.lax.stop_gradient(trunk).unroll(batch.memory, batch.burn_in)[1]
    return jax.lax.stop_gradient(jax.tree.map(lambda x: x[-1], memories))
