"""The context-aware dynamics model (Lee et al., 2020, arXiv:2005.06800)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fulltilt.algos.model_based.base import (
    BACKWARD_WEIGHT,
    PAPER,
    Batch,
    Future,
    ModelBased,
    Nets,
    State,
    encoder_decay,
    gaussian_loss,
)
from fulltilt.algos.model_based.model import Member
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Setting
from fulltilt.nets.dynamics import Bounds


@dataclass(frozen=True, kw_only=True)
class CaDM(ModelBased):
    """Plans with a model that is given a context of the last few steps. With none, it is PETS.

    It needs continuous actions, and an environment with a reward function for the planner.
    """

    context_layer = 0
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {},
        "paper": PAPER | {"iterations": 20, "batch_size": 256, "epochs": 5},
    }

    future: Future = 10
    context: Annotated[bool, Setting("Have an encoder and a backward model.")] = True

    @property
    def has_context(self) -> bool:
        return self.context

    def descend(self, state: State, batch: Batch, shares: Any) -> tuple[State, Metrics]:
        def loss(nets: Nets) -> tuple[Array, Metrics]:
            losses, metrics = jax.vmap(self.loss, (0, None, 0))(nets.members, nets.bounds[0], batch)
            return losses.sum() + self.penalty(nets.bounds[:1]), metrics

        nets, metrics = state.nets.descend(loss, self.learning_rate)
        return state._replace(nets=nets), jax.tree.map(jnp.mean, metrics)

    def loss(self, member: Member, bounds: Bounds, batch: Batch) -> tuple[Array, Metrics]:
        context = member.context(batch.history)
        forward, (inputs, target) = member.dynamics[0], batch.examples[0]
        mean, raw = forward(inputs, forward.shift(context))
        metrics = {"forward_loss": gaussian_loss(mean, bounds(raw), target).mean()}
        loss = metrics["forward_loss"] + sum(model.decay() for model in member.dynamics)
        if member.encoder is None:
            return loss, metrics
        backward, (inputs, target) = member.dynamics[1], batch.examples[1]
        mean = backward(inputs, backward.shift(context))[0][:, 0]
        metrics["backward_loss"] = jnp.mean((mean - target) ** 2)
        loss += BACKWARD_WEIGHT * metrics["backward_loss"] + encoder_decay(member.encoder)
        return loss, metrics
