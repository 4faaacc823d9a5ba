"""Fit an ensemble to all the steps so far, and act by planning with it."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common import settings
from fulltilt.algos.model_based.model import Belief, Member, Model, Units
from fulltilt.algos.model_based.planner import expected_returns
from fulltilt.algos.model_based.windows import Steps, Window, locate
from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import BufferContents, Predictions, TimeStep
from fulltilt.core.plan import Metrics, Plan, Stage
from fulltilt.core.settings import Count, Setting
from fulltilt.maths import cem
from fulltilt.nets import dynamics
from fulltilt.nets.dynamics import Bounds, Dynamics
from fulltilt.nets.mlp import MLP, redrawn
from fulltilt.optim.train_state import Trained
from fulltilt.samplers.whole_buffer import WholeBufferSampler
from fulltilt.system import sharding

BACKWARD_WEIGHT = 0.5
# What the three papers share. Each adds its own schedule.
PAPER = {
    "hidden": (200, 200, 200, 200),
    "encoder_hidden": (256, 128, 64),
    "members": 5,
    "updates_per_iteration": 0,
    "candidates": 200,
    "elites": 50,
    "search_iterations": 5,
    "particles": 4,
}
Future = Annotated[int, Setting("Steps that are predicted from each history's context.", 1, 100)]

_USUAL_EPISODE = 200


class Nets(NamedTuple):
    members: Member
    bounds: tuple[Bounds, ...]


class State(NamedTuple):
    nets: Trained[Nets]
    units: Units
    fits: Array
    # Whatever else an algorithm trains.
    more: Any = None


class Batch(NamedTuple):
    """One member's rows. `examples` are the inputs and the targets in each direction."""

    history: Array
    examples: tuple[tuple[Array, Array], ...]
    # The slot of each row's anchor, and a number that rows of the same dynamics share.
    anchor: Array
    label: Array


class Memory(NamedTuple):
    window: Window
    plans: cem.Plans


def gaussian_loss(mean: Array, log_variance: Array, target: Array) -> Array:
    """For each row and head: twice the negative log likelihood of a value, up to a constant."""
    return jnp.mean((mean - target[:, None]) ** 2 * jnp.exp(-log_variance) + log_variance, axis=-1)


def losses_each_way(
    member: Member, bounds: tuple[Bounds, ...], batch: Batch, context: Any
) -> list[Array]:
    """Of the forward model, and then of the backward one."""
    found = []
    for model, bound, (inputs, target) in zip(member.dynamics, bounds, batch.examples, strict=True):
        mean, raw = model(inputs, model.shift(context))
        found.append(gaussian_loss(mean, bound(raw), target))
    return found


def encoder_decay(encoder: MLP) -> Array:
    return dynamics.decay([layer.weight for layer in (*encoder.hidden, encoder.head)])


@dataclass(frozen=True, kw_only=True)
class ModelBased(Algorithm):
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    needs_reward_function: ClassVar = True
    needs_bounded_actions = True
    # The layer of a dynamics model that the context joins.
    context_layer: ClassVar[int]

    hidden: Annotated[tuple[int, ...], Count("Widths of a model's hidden layers.", low=1)] = (
        64,
        64,
        64,
    )
    encoder_hidden: Annotated[
        tuple[int, ...], Count("Widths of the context encoder's hidden layers.", low=1)
    ] = (128, 64)
    context_size: Annotated[int, Count("Values in a context.", low=1)] = 10
    context_steps: Annotated[int, Setting("Past steps that a context is made from.", 1, 1000)] = 10
    future: Future = 5
    members: Annotated[int, Setting("Models in the ensemble.", 1, 100)] = 3
    iterations: Annotated[
        int, Count("Rounds of collecting and fitting, unless steps is given.", low=1)
    ] = 8
    num_envs: settings.NumEnvs = 10
    rollout_length: Annotated[
        int | None, Count("Steps in each environment between fits. Default: one episode.", low=1)
    ] = None
    buffer_size: settings.BufferSize = 250_000
    batch_size: Annotated[int, Count("Rows that each member has in an update.", low=1)] = 128
    learning_rate: settings.LearningRate = 1e-3
    updates_per_iteration: Annotated[
        int, Count("Updates in each fit (0: as many as epochs takes).", cost="updates")
    ] = 1500
    epochs: Annotated[
        int, Setting("Passes over all rows in each such fit.", 1, 10_000, cost="updates")
    ] = 50
    horizon: Annotated[int, Count("Steps that the planner looks ahead.", low=1, cost="acting")] = 30
    candidates: Annotated[
        int, Count("Plans tried in each iteration of the search.", low=1, cost="acting")
    ] = 100
    elites: Annotated[int, Count("The best plans, which guide the next iteration.", low=1)] = 10
    search_iterations: Annotated[int, Count("Iterations of the search for a step.", low=1)] = 3
    particles: Annotated[int, Count("Futures that each member samples for a plan.", low=1)] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.elites > self.candidates:
            raise InputError(
                f"elites is {self.elites}, but they are chosen from {self.candidates} candidates. "
                "Lower elites, or raise candidates."
            )
        if not self.hidden:
            raise InputError("hidden is empty, and a model needs a layer. Give one, such as (64,).")

    def for_episodes_of(self, length: int | None) -> Self:
        return dataclasses.replace(self, rollout_length=self.rollout_length or length or self._span)

    def plan(self) -> Plan:
        steps = self.num_envs * self._span
        stage = Stage(
            self.update,
            WholeBufferSampler(self.batch_size),
            updates_per_step=1 / steps,
            gradient_steps_for=self.updates_for,
        )
        return Plan(
            (stage,),
            self.num_envs,
            self._span,
            buffer_size=self.buffer_size,
            expensive_acting=True,
            steps=self.iterations * steps,
        )

    def updates_for(self, stored: Any) -> Any:
        return self.updates_per_iteration or self.epochs * self._epoch(stored)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        assert task.planning is not None
        nothing = jnp.zeros((1, 1, self.state_size(task))), jnp.zeros((1, 1, task.actions.size))
        steps = Steps.of(BufferContents(*nothing, nothing[0], jnp.ones((1, 1), bool), jnp.int32(1)))
        units = Units.of(task.planning, task.actions, steps, self.context_steps)
        history = units.history(steps.window(jnp.zeros(1, int), self.context_steps))
        inputs, target = units.example(0, *steps[:3])
        widths, size = (inputs.shape[1], *self.hidden, target.shape[1]), self.context_size

        def member(key: PRNGKeyArray) -> Member:
            key, *keys = jax.random.split(key, 3)
            if not self.has_context:
                return Member(None, (Dynamics.of(key, widths, 0, 0, 1),))
            encoder = MLP(history.shape[1], self.encoder_hidden, size, key=key)
            models = (
                Dynamics.of(k, widths, size, self.context_layer, self.head_count) for k in keys
            )
            return Member(redrawn(encoder, dynamics.truncated, key), tuple(models))

        members = jax.vmap(member)(jax.random.split(key, self.members))
        bounds = (Bounds.of(self.head_count, widths[-1]),) * len(members.dynamics)
        return State(Trained.of(Nets(members, bounds)), units, jnp.int32(0))

    def policy(self, state: State) -> Model:
        members, bounds = state.nets.net
        forward_only = members._replace(dynamics=members.dynamics[:1])
        return Model(forward_only, bounds[0], state.units, state.fits)

    def init_memory(self, task: Task, count: int) -> Memory:
        window = Window.empty(count, self.context_steps, self.state_size(task), task.actions.size)
        return Memory(window, jnp.zeros((count, self.horizon, task.actions.size)))

    def act(
        self, policy: Model, memory: Memory, step: TimeStep, key: PRNGKeyArray, explore: bool
    ) -> tuple[Array, Memory, Any]:
        state = step.observation[:, : memory.window.states.shape[2]]
        window = memory.window.after(step.last_action, state, step.first)
        key, belief_key = jax.random.split(key)

        def planned() -> cem.Plans:
            beliefs = policy.beliefs(window, belief_key)
            return cem.improve(
                lambda x, key: expected_returns(policy, beliefs, state, x, self.particles, key),
                jnp.where(step.first[:, None, None], 0, memory.plans),
                cem.Search(self.candidates, self.elites, self.search_iterations),
                key,
                alike=not explore,
            )

        def random() -> cem.Plans:
            draw = jax.random.uniform(key, step.last_action.shape, minval=-1)
            return jnp.zeros_like(memory.plans).at[:, 0].set(draw)

        plans = jax.lax.cond(policy.fits > 0, planned, random)
        return plans[:, 0], Memory(window, jnp.pad(plans[:, 1:], ((0, 0), (0, 1), (0, 0)))), ()

    def update(
        self, state: State, stored: BufferContents, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        steps, labels = self.labelled(stored)
        units = Units.of(state.units.planning, state.units.actions, steps, self.context_steps)
        state = state._replace(units=units)
        row_ends, (key, sample_key) = steps.row_ends(self.future), jax.random.split(key)
        count = stored.rows * stored.ended.shape[1]
        updates, epoch = self.updates_for(count), self._epoch(count)

        def batch(rows: Array) -> Batch:
            anchor, slot = locate(row_ends, rows)
            return self.batch(units, steps, anchor, slot, labels[anchor])

        def descend(index: Array, state: State, shares: Any) -> tuple[State, Metrics]:
            rows = self.draw(row_ends[-1], sample_key, jax.random.fold_in(key, index))
            return self.descend(state, sharding.shard(jax.vmap(batch)(rows), axis=1), shares)

        def one_epoch(number: Array, carried: tuple[State, Metrics]) -> tuple[State, Metrics]:
            shares, first = self.share_out(carried[0], steps), number * epoch

            def one(index: Array, carried: tuple[State, Metrics]) -> tuple[State, Metrics]:
                state, metrics = descend(index, carried[0], shares)
                return state, jax.tree.map(jnp.add, carried[1], metrics)

            return jax.lax.fori_loop(first, jnp.minimum(first + epoch, updates), one, carried)

        names = jax.eval_shape(
            lambda: descend(jnp.int32(0), state, self.share_out(state, steps))[1]
        )
        start = (state, jax.tree.map(jnp.zeros_like, names))
        state, sums = jax.lax.fori_loop(0, -(-updates // epoch), one_epoch, start)
        return state._replace(fits=state.fits + 1), jax.tree.map(lambda x: x / updates, sums)

    def draw(self, rows: Array, sample_key: PRNGKeyArray, key: PRNGKeyArray) -> Array:
        """Each member's batch, from a bootstrap sample of its own that `sample_key` decides.

        The sample is never stored. Its row at any place is worked out from that place.
        """
        places = jax.random.randint(key, (self.members, self.batch_size), 0, rows)
        if self.members == 1:
            return places

        def row(key: PRNGKeyArray, place: Array) -> Array:
            return jax.random.randint(jax.random.fold_in(key, place), (), 0, rows)

        return jax.vmap(jax.vmap(row, (None, 0)))(
            jax.random.split(sample_key, self.members), places
        )

    def batch(self, units: Units, steps: Steps, anchor: Array, slot: Array, label: Array) -> Batch:
        step = [column[slot] for column in steps[:3]]
        examples = tuple(units.example(direction, *step) for direction in range(2))
        return Batch(
            units.history(steps.window(anchor, self.context_steps)), examples, anchor, label
        )

    def penalty(self, bounds: tuple[Bounds, ...]) -> Array:
        return bounds[0].penalty() + BACKWARD_WEIGHT * sum(x.penalty() for x in bounds[1:])

    def predictions(self, policy: Model, stored: BufferContents) -> Predictions:
        steps, (length, envs) = self.labelled(stored)[0], stored.ended.shape
        window = steps.window(jnp.arange(length * envs), self.context_steps)
        inputs, target = policy.units.example(0, *steps[:3])

        def error(forward: Dynamics, belief: Belief) -> Array:
            return jnp.mean(
                (belief.of_head(forward(inputs, belief.shift)[0]) - target) ** 2, axis=1
            )

        beliefs = policy.beliefs(window, jax.random.key(0))
        others = jax.tree.map(lambda x: jnp.roll(x, length, axis=1), beliefs)
        errors = (jax.vmap(error)(policy.members.dynamics[0], x).mean(0) for x in (beliefs, others))
        first_member = jax.tree.map(lambda x: x[0], policy.members)
        found = Predictions(*errors, first_member.context(policy.units.history(window)))  # type: ignore[call-arg]
        return jax.tree.map(lambda x: x.reshape(envs, length, *x.shape[1:]).swapaxes(0, 1), found)

    @abstractmethod
    def descend(self, state: State, batch: Batch, shares: Any) -> tuple[State, Metrics]:
        """One update, with a batch for each member."""

    def share_out(self, state: State, steps: Steps) -> Any:
        """What `descend` is to know for the next epoch."""
        return None

    def labelled(self, stored: BufferContents) -> tuple[Steps, Array]:
        """The steps, and for each a number that those with the same dynamics share."""
        steps = Steps.of(stored)
        return steps, steps.first

    def state_size(self, task: Task) -> int:
        return task.observations.size

    @property
    def has_context(self) -> bool:
        return True

    @property
    def head_count(self) -> int:
        return 1

    @property
    def _span(self) -> int:
        return self.rollout_length or _USUAL_EPISODE

    def _epoch(self, stored: Any) -> Any:
        return -(-stored * self.future // self.batch_size)
