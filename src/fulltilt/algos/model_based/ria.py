"""Relational intervention for dynamics generalisation (Guo et al., 2022, arXiv:2206.04551)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.model_based.base import (
    BACKWARD_WEIGHT,
    PAPER,
    Batch,
    ModelBased,
    Nets,
    State,
    encoder_decay,
    losses_each_way,
)
from fulltilt.algos.model_based.model import Member
from fulltilt.algos.model_based.windows import Steps
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import BufferContents
from fulltilt.core.plan import Metrics
from fulltilt.core.settings import Count, Setting
from fulltilt.maths import relations
from fulltilt.nets import dynamics
from fulltilt.nets.dynamics import Bounds, Dynamics
from fulltilt.nets.mlp import MLP, redrawn
from fulltilt.optim.train_state import Trained


class Relating(NamedTuple):
    """What the second optimiser trains. The encoder is the first one's too."""

    encoder: MLP
    head: MLP


@dataclass(frozen=True, kw_only=True)
class RIA(ModelBased):
    """Plans with a model whose context is shared by episodes of like dynamics.

    It needs continuous actions, and an environment with a reward function for the planner.
    """

    context_layer = -2
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {},
        "paper": PAPER
        | {"iterations": 20, "batch_size": 200, "relation": "linear", "mediators": 200},
    }

    relation: Annotated[
        Literal["mlp", "linear", "none"], Setting("The head that says if two contexts are related.")
    ] = "mlp"
    intervention: Annotated[bool, Setting("Compare contexts by what they do to predictions.")] = (
        True
    )
    mediators: Annotated[int, Count("Rows of a batch that they are compared on.", low=1)] = 16
    temperature: Annotated[
        float, Setting("How far apart contexts can be and still count as similar.", low=1e-6)
    ] = 0.6
    true_labels: Annotated[
        bool, Setting("An observation's last value names its dynamics. No network sees it.")
    ] = False

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        key, head_key = jax.random.split(key)
        state = super().init(key, task)
        if self.relation == "none":
            return state

        def head(key: PRNGKeyArray) -> MLP:
            mlp = MLP(2 * self.context_size, (32,) * (self.relation == "mlp"), 1, key=key)
            return redrawn(mlp, dynamics.truncated, key)

        heads = jax.vmap(head)(jax.random.split(head_key, self.members))
        return state._replace(more=Trained.of(Relating(state.nets.net.members.encoder, heads)))

    def descend(self, state: State, batch: Batch, shares: Any) -> tuple[State, Metrics]:
        def model_loss(nets: Nets) -> tuple[Array, Any]:
            losses, aux = jax.vmap(self.model_loss, (0, None, 0))(nets.members, nets.bounds, batch)
            return losses.sum() + self.penalty(nets.bounds), aux

        nets, (metrics, similarity) = state.nets.descend(model_loss, self.learning_rate)
        metrics = jax.tree.map(jnp.mean, metrics)
        if self.relation == "none":
            return state._replace(nets=nets), metrics

        def relating_loss(relating: Relating) -> tuple[Array, Array]:
            losses, plain = jax.vmap(self.relating_loss)(relating, batch, similarity)
            return losses.sum(), plain.mean()

        # Adam ignores the size of a loss, so one optimiser on the sum would be another algorithm.
        more, metrics["relational_loss"] = state.more.descend(relating_loss, self.learning_rate)
        moved = (nets.net.members.encoder, more.net.encoder, state.more.net.encoder)
        encoder = jax.tree.map(lambda first, second, old: first + (second - old), *moved)
        nets = nets.holding(nets.net._replace(members=nets.net.members._replace(encoder=encoder)))
        more = more.holding(more.net._replace(encoder=encoder))
        return state._replace(nets=nets, more=more), metrics

    def model_loss(
        self, member: Member, bounds: tuple[Bounds, ...], batch: Batch
    ) -> tuple[Array, tuple[Metrics, Array]]:
        context, same = member.context(batch.history), _same(batch)
        errors = [x.mean() for x in losses_each_way(member, bounds, batch, context)]
        loss = errors[0] + BACKWARD_WEIGHT * errors[1] + sum(x.decay() for x in member.dynamics)
        metrics = {"forward_loss": errors[0], "backward_loss": errors[1]}
        if not self.intervention:
            return loss, (metrics, jnp.zeros_like(same))
        ways = zip(member.dynamics, batch.examples, strict=True)
        distances = [self.distances(model, inputs, context) for model, (inputs, _) in ways]
        metrics["distance_loss"] = jnp.mean(same * (distances[0] + BACKWARD_WEIGHT * distances[1]))
        similarity = relations.similarities((distances[0] + distances[1]) / 2, self.temperature)
        return loss + metrics["distance_loss"], (metrics, similarity)

    def distances(self, model: Dynamics, inputs: Array, context: Any) -> Array:
        """Only the last hidden layer's activation and the output are worked out for each pair."""
        shift: Any = model.shift(context)
        mediators = model.mediator(inputs)[: self.mediators]
        return relations.mean_gaps(relations.pair_predictions(model.means, mediators, shift))

    def relating_loss(self, net: Relating, batch: Batch, similarity: Array) -> tuple[Array, Array]:
        logits = self.logits_of(net.head, net.encoder(batch.history))
        loss = relations.relational_loss(logits, _same(batch), similarity)
        head = sum(jnp.sum(layer.weight**2) for layer in (*net.head.hidden, net.head.head))
        return loss + 0.25 * encoder_decay(net.encoder) + 7.5e-5 * head / 2, loss

    def logits_of(self, head: MLP, context: Array) -> Array:
        one, other = jnp.broadcast_arrays(context[:, None], context[None])
        pair = [one, other] if self.relation == "linear" else [abs(one - other), one * other]
        return head(jnp.concatenate(pair, axis=-1))[..., 0]

    def labelled(self, stored: BufferContents) -> tuple[Steps, Array]:
        steps, episodes = super().labelled(stored)
        if not self.true_labels:
            return steps, episodes
        state, after = steps.state[:, :-1], steps.next_state[:, :-1]
        return steps._replace(state=state, next_state=after), steps.state[:, -1]

    def state_size(self, task: Task) -> int:
        return task.observations.size - self.true_labels


def _same(batch: Batch) -> Array:
    return jnp.float32(batch.label[:, None] == batch.label[None])
