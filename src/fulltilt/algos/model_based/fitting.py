"""Fitting the ensemble to all the steps so far: its first state, its batches and its losses."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from fulltilt.algos.common.optimisers import make_optimiser
from fulltilt.algos.model_based.ensemble import (
    HistoryEncoder,
    Member,
    VarianceBounds,
    truncated_normal,
)
from fulltilt.algos.model_based.history import Trajectories, locate
from fulltilt.algos.model_based.normaliser import BACKWARD, FORWARD, Normaliser
from fulltilt.algos.model_based.shared_settings import (
    ModelBasedSettings,
    updates_per_epoch,
    updates_per_fit,
)
from fulltilt.extend import (
    MLP,
    BufferContents,
    CustomEncoder,
    DynamicsModel,
    Metrics,
    Task,
    TrainState,
    compiling_for_gpu,
    shard,
    while_loop,
)

BACKWARD_WEIGHT = 0.5


class Networks(NamedTuple):
    members: Member
    # The forward model's and, if it has a variance, the backward model's. Members share them.
    bounds: tuple[VarianceBounds, ...]


class State(NamedTuple):
    nets: TrainState[Networks]
    units: Normaliser
    fits: Array


class Batch(NamedTuple):
    """One member's examples."""

    history: Array
    # The inputs and the targets of the forward model, and then of the backward one.
    examples: tuple[tuple[Array, Array], ...]
    # The slot of each example's anchor, and a number that examples of the same dynamics share.
    anchor: Array
    label: Array


class _Progress(NamedTuple):
    state: PyTree
    metric_sums: Metrics
    # What `before_epoch` gave for the current epoch.
    extra: tuple[Array, ...]
    updates: Array


def init_state(
    algo: ModelBasedSettings,
    key: PRNGKeyArray,
    task: Task,
    *,
    context_layer: int | None,
    heads: int = 1,
    state_size: int | None = None,
) -> State:
    """With no `context_layer`, there is no context encoder and no backward model."""
    assert task.planning is not None
    state_size = state_size or task.observations.size
    states, actions = jnp.zeros((1, 1, state_size)), jnp.zeros((1, 1, task.actions.size))
    ended, rows = jnp.ones((1, 1), bool), jnp.int32(1)
    steps = Trajectories.of(BufferContents(states, actions, states, ended, rows))
    normaliser = Normaliser.of(task.planning, task.actions, steps, algo.context_steps)
    inputs, _ = normaliser.example(FORWARD, steps.state, steps.action, steps.next_state)
    widths = (inputs.shape[1], *algo.hidden, state_size)

    def member(key: PRNGKeyArray) -> Member:
        key, *model_keys = jax.random.split(key, 3)
        if context_layer is None:
            return Member(None, (DynamicsModel.of(key, widths, truncated_normal),))
        context = {"context_size": algo.context_size, "context_layer": context_layer}
        models = (
            DynamicsModel.of(model_key, widths, truncated_normal, heads=heads, **context)
            for model_key in model_keys
        )
        return Member(_context_encoder(algo, key, state_size, task.actions.size), tuple(models))

    members = jax.vmap(member)(jax.random.split(key, algo.members))
    bounds = (VarianceBounds.of(heads, state_size),) * len(members.dynamics)
    nets = TrainState.of(Networks(members, bounds), make_optimiser(algo))
    return State(nets, normaliser, jnp.int32(0))


def _context_encoder(
    algo: ModelBasedSettings, key: PRNGKeyArray, state_size: int, action_size: int
) -> MLP:
    shape = (algo.context_steps, state_size + action_size)
    custom, size = None, math.prod(shape)
    if algo.encoder is not None:
        module = CustomEncoder(algo.encoder, shape, jax.random.fold_in(key, 1))
        custom = HistoryEncoder(module, algo.context_steps, state_size)
        size = custom(jnp.zeros((1, size))).shape[-1]
    mlp = MLP(size, algo.encoder_hidden, algo.context_size, key=key, torso=custom)
    return mlp.reinitialised(truncated_normal, key)


def fit(
    algo: ModelBasedSettings,
    state: PyTree,
    steps: Trajectories,
    key: PRNGKeyArray,
    gradient_step: Callable[..., tuple[PyTree, Metrics]],
    *,
    labels: Array | None = None,
    before_epoch: Callable[[Any, Trajectories], Array] | None = None,
) -> tuple[PyTree, Metrics]:
    """One fit: new statistics, and then epochs of `gradient_step(state, batch)`.

    `labels` says which steps have the same dynamics. By default, those of one episode do. What
    `before_epoch` returns is a third argument of each of that epoch's steps.
    """
    normaliser = Normaliser.of(state.units.planning, state.units.actions, steps, algo.context_steps)
    state, labels = state._replace(units=normaliser), steps.first if labels is None else labels
    counts, (key, bootstrap_key) = steps.example_counts(algo.future), jax.random.split(key)
    stored_steps = steps.valid.sum()
    updates, epoch = updates_per_fit(algo, stored_steps), updates_per_epoch(algo, stored_steps)

    def batch(examples: Array) -> Batch:
        anchor, slot = locate(counts, examples)
        return make_batch(algo, normaliser, steps, anchor, slot, labels[anchor])

    def for_epoch(state: PyTree) -> tuple[Array, ...]:
        return (before_epoch(state, steps),) if before_epoch else ()

    def update(index: Array, state: PyTree, extra: tuple[Array, ...]) -> tuple[PyTree, Metrics]:
        examples = draw_examples(algo, counts[-1], bootstrap_key, jax.random.fold_in(key, index))
        return gradient_step(state, shard(jax.vmap(batch)(examples), axis=1), *extra)

    def run_epoch(number: Array, carried: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
        extra, first = for_epoch(carried[0]), number * epoch

        def run_update(index: Array, carried: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
            state, metrics = update(index, carried[0], extra)
            return state, jax.tree.map(jnp.add, carried[1], metrics)

        return jax.lax.fori_loop(first, jnp.minimum(first + epoch, updates), run_update, carried)

    def run_any_update(progress: _Progress) -> _Progress:
        state, sums, extra, index = progress
        if before_epoch:
            extra = jax.lax.cond(
                index % epoch == 0, lambda: for_epoch(state), lambda: progress.extra
            )
        state, metrics = update(index, state, extra)
        return _Progress(state, jax.tree.map(jnp.add, sums, metrics), extra, index + 1)

    extra = jax.tree.map(jnp.zeros_like, jax.eval_shape(for_epoch, state))
    metric_shapes = jax.eval_shape(lambda: update(jnp.int32(0), state, extra)[1])
    sums = jax.tree.map(jnp.zeros_like, metric_shapes)
    if compiling_for_gpu():
        # An epoch may be short, and a loop of its own would wait for the host that often.
        start, at_most = _Progress(state, sums, extra, jnp.int32(0)), algo.updates_per_iteration
        state, sums, *_ = while_loop(
            lambda x: x.updates < updates, run_any_update, start, at_most=at_most or None
        )
    else:
        state, sums = jax.lax.fori_loop(0, (updates + epoch - 1) // epoch, run_epoch, (state, sums))
    return state._replace(fits=state.fits + 1), jax.tree.map(lambda x: x / updates, sums)


def draw_examples(
    algo: ModelBasedSettings, count: Array, bootstrap_key: PRNGKeyArray, key: PRNGKeyArray
) -> Int[Array, "member batch"]:
    """Each member's batch, from a bootstrap sample of its own that `bootstrap_key` decides.

    The sample is never stored. Its example at any position is worked out from that position.
    """
    positions = jax.random.randint(key, (algo.members, algo.batch_size), 0, count)
    if algo.members == 1:
        return positions

    def example_at(key: PRNGKeyArray, position: Array) -> Array:
        return jax.random.randint(jax.random.fold_in(key, position), (), 0, count)

    member_keys = jax.random.split(bootstrap_key, algo.members)
    return jax.vmap(jax.vmap(example_at, (None, 0)))(member_keys, positions)


def make_batch(
    algo: ModelBasedSettings,
    normaliser: Normaliser,
    steps: Trajectories,
    anchor: Array,
    slot: Array,
    label: Array,
) -> Batch:
    """The history before each `anchor`, with the step at each `slot`."""
    step = (steps.state[slot], steps.action[slot], steps.next_state[slot])
    examples = (normaliser.example(FORWARD, *step), normaliser.example(BACKWARD, *step))
    history = normaliser.history(steps.window(anchor, algo.context_steps))
    return Batch(history, examples, anchor, label)


def gaussian_loss(mean: Array, log_variance: Array, target: Array) -> Float[Array, "row head"]:
    """Twice the negative log likelihood of a value, up to a constant."""
    return jnp.mean((mean - target[:, None]) ** 2 * jnp.exp(-log_variance) + log_variance, axis=-1)


def prediction_losses(
    member: Member, bounds: tuple[VarianceBounds, ...], batch: Batch, context: Array | None
) -> list[Array]:
    """The `gaussian_loss` of the forward model, and then of the backward one."""
    losses = []
    for model, bound, (inputs, target) in zip(member.dynamics, bounds, batch.examples, strict=True):
        mean, raw = model(inputs, model.shift(context))
        losses.append(gaussian_loss(mean, bound(raw), target))
    return losses


def bounds_penalty(bounds: tuple[VarianceBounds, ...]) -> Array:
    return bounds[FORWARD].penalty() + BACKWARD_WEIGHT * sum(x.penalty() for x in bounds[1:])


def model_weight_decay(model: DynamicsModel) -> Array:
    weights = [layer.weight for layer in (*model.hidden, model.output)]
    if model.context is not None:
        joined = weights[model.context_layer]
        weights[model.context_layer] = jnp.concatenate([joined.ravel(), model.context.ravel()])
    return _weight_decay(weights[:-1]) + 1e-4 * jnp.sum(weights[-1] ** 2) / 2


def encoder_weight_decay(encoder: MLP) -> Array:
    return _weight_decay([layer.weight for layer in (*encoder.hidden, encoder.head)])


def _weight_decay(weights: Sequence[Array]) -> Array:
    """The L2 penalty of PETS on consecutive layers. Its coefficient grows over the first three."""
    terms = [2.5e-5 * min(i + 1, 3) * jnp.sum(w * w) / 2 for i, w in enumerate(weights)]
    return sum(terms, jnp.zeros(()))
