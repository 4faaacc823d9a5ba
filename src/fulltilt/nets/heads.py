"""Policies and value functions built on an MLP."""

import itertools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.core.algorithm import Task
from fulltilt.core.spaces import ActionSpec
from fulltilt.maths.distributions import Categorical, Gaussian, Independent
from fulltilt.nets.mlp import MLP


class Critics(eqx.Module):
    """Independent estimates of Q(observation, action) for continuous actions."""

    # Separate networks run faster on a CPU than stacked ones, whose narrow heads XLA handles badly.
    members: tuple[MLP, ...]

    def __init__(self, task: Task, hidden: Sequence[int], count: int, *, key: PRNGKeyArray) -> None:
        inputs = task.observations.size + task.actions.size
        self.members = tuple(MLP(inputs, hidden, 1, key=k) for k in jax.random.split(key, count))

    def __call__(self, observation: Array, action: Array) -> Float[Array, "member batch"]:
        x = jnp.concatenate([observation, action], axis=-1)
        return jnp.stack([member(x)[..., 0] for member in self.members])

    def first(self, observation: Array, action: Array) -> Float[Array, " batch"]:
        return self.members[0](jnp.concatenate([observation, action], axis=-1))[..., 0]


class ActionValues(eqx.Module):
    """Q(observation) for every discrete action, optionally duelling (Wang et al., 2016)."""

    mlp: MLP
    duelling: bool = eqx.field(static=True)

    def __init__(
        self, task: Task, hidden: Sequence[int], *, duelling: bool, key: PRNGKeyArray
    ) -> None:
        self.mlp = MLP(task.observations.size, hidden, task.actions.counts[0] + duelling, key=key)
        self.duelling = duelling

    def __call__(self, observation: Array) -> Float[Array, "batch action"]:
        output = self.mlp(observation)
        if not self.duelling:
            return output
        value, advantage = output[..., :1], output[..., 1:]
        return value + advantage - advantage.mean(-1, keepdims=True)


class StochasticPolicy(eqx.Module):
    """A distribution for any kind of action. A Gaussian's spread is the same in every state."""

    mlp: MLP
    log_std: Array | None
    actions: ActionSpec = eqx.field(static=True)

    def __init__(self, mlp: MLP, actions: ActionSpec, log_std: float) -> None:
        self.mlp, self.actions = mlp, actions
        continuous = actions.kind == "continuous"
        self.log_std = jnp.full(actions.size, log_std, jnp.float32) if continuous else None

    @staticmethod
    def outputs(actions: ActionSpec) -> int:
        """The width that the MLP's head must have."""
        return actions.size if actions.kind == "continuous" else sum(actions.counts)

    def __call__(self, observation: Array) -> Gaussian | Categorical | Independent:
        output = self.mlp(observation)
        if self.log_std is not None:
            return Gaussian(output, jnp.broadcast_to(self.log_std, output.shape))
        if self.actions.kind == "discrete":
            return Categorical(output)
        edges = list(itertools.accumulate(self.actions.counts))[:-1]
        return Independent(tuple(map(Categorical, jnp.split(output, edges, axis=-1))))
