"""Rainbow (Hessel et al., 2018, arXiv:1710.02298).

The data-efficient settings are those of van Hasselt et al. (2019, arXiv:1906.05243).
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.value.dqn import DQN, Policy, State
from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import TimeStep, Transitions
from fulltilt.core.plan import PRIORITY, Metrics, Plan
from fulltilt.core.settings import Setting
from fulltilt.maths.categorical import project
from fulltilt.maths.distributions import pick
from fulltilt.maths.losses import critic_metrics, duelling
from fulltilt.maths.schedules import linear
from fulltilt.nets.activations import relu
from fulltilt.nets.encoders.builder import Builder, Torso
from fulltilt.nets.noisy import Noisy, draw

_ATARI = {
    "batch_size": 32,
    "anneal_learning_rate": False,
    "target_period": 2_000,
    "adam_epsilon": 1.5e-4,
    "value_range": (-10.0, 10.0),
    "huber_threshold": 1.0,
    "final_epsilon": 0.01,
    "exploration_share": 0.05,
}
_LARGEST_LOSS = 100


class Returns(eqx.Module):
    """For each action, logits of the atoms of its return or, with no atoms, its value."""

    torso: Any
    # The advantages' layers and, if duelling, the value's.
    streams: tuple[tuple[Noisy, ...], ...]
    support: tuple[float, float, int] | None = eqx.field(static=True)

    def __call__(self, observation: Array, key: PRNGKeyArray | None = None) -> Array:
        return self.values(self.outputs(observation, key))

    def fixed(self, key: PRNGKeyArray) -> "Returns":
        """The plain network that one draw of the noise makes."""
        noise = iter(draw(key, 1, sum(self.streams, ())))
        streams = tuple(tuple(layer.fixed(next(noise)) for layer in s) for s in self.streams)
        return Returns(self.torso, streams, self.support)

    def outputs(
        self, observation: Array, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch action atom"]:
        """With a key, each row has noise of its own."""
        features, ends = self.torso(observation) if self.torso else observation, []
        noise = iter([] if key is None else draw(key, len(features), sum(self.streams, ())))
        for stream in self.streams:
            x = features
            for depth, layer in enumerate(stream):
                x = layer(relu(x) if depth else x, next(noise, None))
            ends.append(x.reshape(x.shape[0], -1, self.support[2] if self.support else 1))
        advantage, *value = ends
        return duelling(value[0], advantage) if value else advantage

    def values(self, outputs: Float[Array, "*batch atom"]) -> Float[Array, "*batch"]:
        if self.support is None:
            return outputs.sum(-1)
        atoms = jnp.broadcast_to(jnp.linspace(*self.support), outputs.shape)
        return jnp.sum(jax.nn.softmax(outputs) * atoms, axis=-1)


@dataclass(frozen=True, kw_only=True)
class Rainbow(DQN):
    """DQN with six improvements, each of which can be turned off: for discrete actions."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "canonical": _ATARI
        | {
            "hidden": (512,),
            "learning_rate": 6.25e-5,
            "n_step": 3,
            "learning_starts": 20_000,
            "noise": 0.1,
        },
        "data-efficient": _ATARI
        | {
            "torso": "data-efficient",
            "hidden": (256,),
            "learning_rate": 1e-4,
            "n_step": 20,
            "buffer_size": 100_000,
            "learning_starts": 1_600,
            "updates_per_step": 1.0,
            "noise": 0.1,
        },
    }

    torso: Annotated[Torso, Setting("The convolutions for images.")] = "canonical"
    noisy: Annotated[bool, Setting("Explore by noise on the weights, not by epsilon.")] = True
    noise: Annotated[float, Setting("Its first size, over the root of a layer's inputs.")] = 0.5
    distributional: Annotated[bool, Setting("Learn each return's distribution.")] = True
    atoms: Annotated[int, Setting("Values that a distribution can take.", 2, 1001)] = 51
    value_range: Annotated[
        tuple[float, ...], Setting("The lowest and the highest of them.", low=-math.inf)
    ] = (-100.0, 100.0)
    prioritised: Annotated[bool, Setting("Replay steps with a large loss more often.")] = True
    priority_exponent: Annotated[float, Setting("Priority is the loss to this power.", high=2)] = (
        0.5
    )
    weight_exponent: Annotated[
        float, Setting("Share of that bias undone at first. It rises to 1 by the end.", high=1)
    ] = 0.4

    def plan(self) -> Plan:
        if len(self.value_range) != 2 or self.value_range[0] >= self.value_range[1]:
            raise InputError(f"value_range is {self.value_range}. Give a low and then a high.")
        plan = super().plan()
        stage = dataclasses.replace(plan.stages[0], prioritised=self.prioritised)  # type: ignore[type-var]
        return dataclasses.replace(plan, stages=(stage,))

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        build = Builder(task, self.hidden, self.history, self.encoder, self.torso)
        (torso, size), atoms = build.features(key), self.atoms if self.distributional else 1

        def stream(number: int, outputs: int) -> tuple[Noisy, ...]:
            widths = (size, *self.hidden, outputs * atoms)
            keys = jax.random.split(jax.random.fold_in(key, number), len(widths) - 1)
            noise = self.noise * self.noisy
            return tuple(Noisy.of(k, widths[i], widths[i + 1], noise) for i, k in enumerate(keys))

        outputs = [task.actions.counts[0]] + [1] * self.duelling
        low, high = self.value_range
        support = (low, high, atoms) if self.distributional else None
        streams = tuple(stream(*pair) for pair in enumerate(outputs))
        return self.state_of(Returns(torso, streams, support), task)

    def choose(self, net: Policy, step: TimeStep, key: PRNGKeyArray, explore: bool) -> Array:
        if explore and self.noisy:
            return jnp.argmax(net.q(step.observation, key), axis=-1)
        return super().choose(net, step, key, explore)

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        online_key, target_key = jax.random.split(key)
        following = state.target.fixed(target_key).outputs(batch.next_observation)
        next_q, weights = state.target.values(following), self.weights(state, batch)

        def loss(net: Returns) -> tuple[Array, Metrics]:
            net = net.fixed(online_key)
            chooser = jax.lax.stop_gradient(net)(batch.next_observation) if self.double else next_q
            best = jnp.argmax(chooser, axis=-1)
            target = batch.reward + batch.discount * pick(next_q, best)
            taken = _of_action(net.outputs(batch.observation), batch.action)
            q = net.values(taken)
            losses, surprise = self.errors(q, target), jnp.abs(q - target)
            if net.support:
                chances = jax.nn.softmax(_of_action(following, best))
                wanted = project(chances, batch.reward, batch.discount, *net.support[:2])
                losses = surprise = optax.softmax_cross_entropy(taken, wanted)
            return jnp.mean(weights * losses), {
                **critic_metrics(losses.mean(), q[None], target),
                PRIORITY: jnp.clip(surprise, 0, _LARGEST_LOSS) ** self.priority_exponent,
            }

        return self.descend(state, loss)

    def weights(self, state: State, batch: Transitions) -> Array:
        """Importance weights, over the largest in the batch."""
        if batch.priority is None:
            return jnp.ones_like(batch.reward)
        planned = self.updates_per_step * (state.planned_steps - self.learning_starts)
        exponent = linear(self.weight_exponent, 1.0, state.online.steps + 1, planned)
        return (batch.priority.min() / batch.priority) ** exponent


def _of_action(outputs: Float[Array, "batch action atom"], action: Array) -> Array:
    return pick(outputs.swapaxes(1, 2), action[:, None])
