"""Policies and Q-functions that are built on an MLP."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.core.actions import ActionSpec
from fulltilt.maths.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Hybrid,
    MultiCategorical,
    masked,
    pick,
)
from fulltilt.nets.encoders.builder import NetworkBuilder
from fulltilt.nets.ensembles import ensemble_outputs
from fulltilt.nets.mlp import MLP


class Critics(eqx.Module):
    """An ensemble of Q-functions: of a given continuous action, or of every discrete choice.

    Example:
        >>> critics = Critics.of(NetworkBuilder(task, (256, 256)), 2, key)
        >>> q = jnp.minimum(*critics(batch.observation, batch.action))
    """

    members: tuple[MLP, ...]
    # With more than one, each critic learns so many quantiles of the return, and Q is their mean.
    quantiles: int = eqx.field(static=True, default=1)

    @classmethod
    def of(
        cls,
        networks: NetworkBuilder,
        count: int,
        key: PRNGKeyArray,
        *,
        layer_norm: bool = False,
        quantiles: int = 1,
    ) -> Self:
        actions = networks.task.actions
        outputs, extra = (1, actions.size) if actions.kind == "continuous" else (actions.choices, 0)
        members = tuple(
            networks.mlp(outputs * quantiles, own, extra=extra, layer_norm=layer_norm)
            for own in jax.random.split(key, count)
        )
        return cls(members, quantiles)

    def __call__(self, observation: Array, action: Array) -> Float[Array, "member *batch"]:
        """Each critic's Q of a continuous action."""
        return self._means(ensemble_outputs(self.members, observation, action))[..., 0]

    def first(self, observation: Array, action: Array) -> Float[Array, " batch"]:
        """The first critic's Q of a continuous action. The others are not run."""
        return self._means(self.members[0](observation, action))[..., 0]

    def table(self, observation: Array) -> Float[Array, "member batch choice"]:
        """Each critic's Q of every discrete choice."""
        return self._means(ensemble_outputs(self.members, observation))

    def distribution(
        self, observation: Array, action: Array
    ) -> Float[Array, "member quantile batch"]:
        """Each critic's quantiles, for a continuous action or for the index of a choice."""
        if jnp.issubdtype(action.dtype, jnp.floating):
            return ensemble_outputs(self.members, observation, action).mT
        table = self._by_quantile(ensemble_outputs(self.members, observation))
        return pick(table, action[None, :, None]).mT

    def _by_quantile(self, outputs: Array) -> Float[Array, "... quantile choice"]:
        return outputs.reshape(*outputs.shape[:-1], self.quantiles, -1)

    def _means(self, outputs: Array) -> Array:
        return outputs if self.quantiles == 1 else self._by_quantile(outputs).mean(-2)


class StochasticPolicy(eqx.Module):
    """An MLP that gives a distribution over any kind of action.

    Args:
        mlp: It has `actions.width` outputs: any logits, and then any Gaussian's mean.
        actions: The task's actions.
        log_std: A Gaussian's first log standard deviation. It is learned, and is the same in every
            state.

    Example:
        >>> policy = StochasticPolicy(networks.mlp(task.actions.width, key), task.actions, 0.0)
        >>> action = policy(step.observation, step.action_mask).sample(key)
    """

    mlp: MLP
    log_std: Array | None
    actions: ActionSpec = eqx.field(static=True)

    def __init__(self, mlp: MLP, actions: ActionSpec, log_std: float) -> None:
        self.mlp, self.actions = mlp, actions
        size = actions.continuous_size
        self.log_std = jnp.full(size, log_std, jnp.float32) if size else None

    def __call__(self, observation: Array, mask: Array | None = None) -> Distribution:
        """The distribution, in which the choices that `mask` forbids have no probability."""
        output = self.mlp(observation)
        if self.log_std is None:
            return self._discrete(output, mask)
        if self.actions.kind == "continuous":
            return Gaussian(output, jnp.broadcast_to(self.log_std, output.shape))
        logits, mean = jnp.split(output, [self.actions.mask_size], axis=-1)
        gaussian = Gaussian(mean, jnp.broadcast_to(self.log_std, mean.shape))
        return Hybrid(MultiCategorical.of(masked(logits, mask), self.actions.counts), gaussian)

    def _discrete(self, logits: Array, mask: Array | None) -> Distribution:
        if self.actions.kind == "discrete":
            return Categorical(masked(logits, mask))
        return MultiCategorical.of(masked(logits, mask), self.actions.counts)
