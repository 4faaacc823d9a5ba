"""Trajectory-wise multiple choice learning (Seo et al., 2020, arXiv:2010.13303)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fulltilt.algos.model_based.base import (
    BACKWARD_WEIGHT,
    PAPER,
    Batch,
    ModelBased,
    Nets,
    State,
    losses_each_way,
)
from fulltilt.algos.model_based.model import Member
from fulltilt.algos.model_based.windows import Steps
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Count, Setting
from fulltilt.nets.dynamics import Bounds

_SEGMENT, _SLOTS_AT_ONCE = 10, 512


@dataclass(frozen=True, kw_only=True)
class TMCL(ModelBased):
    """Plans with a model whose heads each specialise in some of the dynamics.

    It needs continuous actions, and an environment with a reward function for the planner.
    """

    context_layer = -1
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {},
        "paper": PAPER | {"iterations": 10, "batch_size": 256},
    }

    heads: Annotated[int, Setting("Output layers of each model.", 1, 100)] = 3
    shared_iterations: Annotated[int, Count("Fits in which every head learns from every row.")] = 3

    @property
    def head_count(self) -> int:
        return self.heads

    def share_out(self, state: State, steps: Steps) -> Int[Array, "member slot direction"]:
        """The head that does best on each slot's segment of its episode."""
        nets, slots = state.nets.net, jnp.arange(len(steps.real))
        real_first, count = jnp.argsort(~steps.real, stable=True), steps.real.sum()
        segments = slots - (slots - steps.first) % _SEGMENT

        def add(piece: Array, totals: Array) -> Array:
            places = piece * _SLOTS_AT_ONCE + jnp.arange(_SLOTS_AT_ONCE)
            at = real_first[jnp.minimum(places, count - 1)]
            batch = self.batch(state.units, steps, at, at, at)
            errors = jax.vmap(lambda member: self.errors(member, nets.bounds, batch))(nets.members)
            return totals.at[:, segments[at]].add(errors * (places < count)[None, :, None, None])

        pieces = -(-count // _SLOTS_AT_ONCE) * (state.fits >= self.shared_iterations)
        totals = jnp.zeros((self.members, len(slots), 2, self.heads))
        return jax.lax.fori_loop(0, pieces, add, totals).argmin(-1)[:, segments]

    def descend(self, state: State, batch: Batch, shares: Array) -> tuple[State, Metrics]:
        winners = jax.vmap(lambda heads, anchor: heads[anchor])(shares, batch.anchor)
        won = jax.nn.one_hot(winners, self.heads)
        # A head's loss is the mean over the rows that it won.
        weights = won / jnp.maximum(won.sum(1, keepdims=True), 1)
        alike = 1 / (self.heads * batch.anchor.shape[1])
        weights = jnp.where(state.fits < self.shared_iterations, alike, weights)

        def loss(nets: Nets) -> tuple[Array, Metrics]:
            def of(member: Member, rows: Batch, weights: Array) -> tuple[Array, Array]:
                errors = jnp.sum(weights * self.errors(member, nets.bounds, rows), axis=(0, 2))
                return sum((model.decay() for model in member.dynamics), jnp.zeros(())), errors

            decay, errors = jax.vmap(of)(nets.members, batch, weights)
            total = errors[:, 0].sum() + BACKWARD_WEIGHT * errors[:, 1].sum() + decay.sum()
            metrics = {"forward_loss": errors[:, 0].mean(), "backward_loss": errors[:, 1].mean()}
            return total + self.penalty(nets.bounds), metrics

        nets, metrics = state.nets.descend(loss, self.learning_rate)
        return state._replace(nets=nets), metrics

    def errors(
        self, member: Member, bounds: tuple[Bounds, ...], batch: Batch
    ) -> Float[Array, "row direction head"]:
        return jnp.stack(losses_each_way(member, bounds, batch, member.context(batch.history)), 1)
