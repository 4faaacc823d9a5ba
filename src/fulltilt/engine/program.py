"""An algorithm's plan as pure functions that every loop compiles: acting, and one iteration."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core import frame_stack
from fulltilt.core.algorithm import (
    BELLMAN_SCALE,
    PRIORITY,
    Algorithm,
    FromAll,
    FromEpisodes,
    FromReplay,
    FromRollout,
    FromSequences,
    Metrics,
    Task,
)
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.settings import LARGEST_COUNT
from fulltilt.core.spaces import Parts
from fulltilt.engine.encoding import encoded
from fulltilt.engine.rng import Stream, key_for, sampling_key, update_key
from fulltilt.engine.schedule import Schedule
from fulltilt.kernels import library
from fulltilt.kernels.library import Native
from fulltilt.nets import products
from fulltilt.replay import sampling, sequences
from fulltilt.replay.ring import Ring, Rows
from fulltilt.replay.sequences import SequenceRing, Unrolls
from fulltilt.system import sharding, trees


class Totals(NamedTuple):
    """A stage's metrics, summed since the last row of the log."""

    sums: Metrics
    calls: Array

    def add(self, metrics: Metrics) -> "Totals":
        return Totals(jax.tree.map(jnp.add, self.sums, metrics), self.calls + 1)


class Learner(NamedTuple):
    state: Any
    # A `Ring` or a `SequenceRing`, if replay is on the device.
    replay: Any
    totals: tuple[Totals, ...]
    iteration: Array
    seed: Array
    # A dataset that lives on the device.
    data: Ring | None = None


class Seen(NamedTuple):
    """The part of a `TimeStep` that comes from the environments."""

    observation: Parts
    last_action: Any
    last_reward: Any
    first: Any


@dataclass(frozen=True)
class Program:
    algo: Algorithm
    task: Task
    schedule: Schedule
    precision: str
    # The share of each batch that comes from a dataset, where there is replay too.
    offline_share: float = 0.0
    # Whether replay is compressed on the host, and so is not the learner's.
    compress: bool = False
    # The devices that share each batch, if there are several.
    mesh: Mesh | None = None
    kernels: Native | None = None

    def init(self, seed: Array) -> Learner:
        """The caller supplies any dataset."""
        state = self.algo.init(key_for(seed, Stream.INIT), self.task)
        # Python numbers are weakly typed, which their successors in a loop would not be.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        plan, replay = self.schedule.plan, None
        if plan.uses_replay and not (self.schedule.offline or self.compress):
            replay = self.empty_replay(self.replay_rows())
        totals = tuple(
            Totals(dict.fromkeys(names, jnp.zeros(())), jnp.int32(0)) for names in self.metric_names
        )
        return Learner(state, replay, totals, jnp.int32(0), seed)

    def rows(self, *leading: int) -> Rows:
        return Rows.like(self.task.observations, self.task.actions, *leading)

    def replay_rows(self) -> Any:
        """The shapes of all the rows that replay holds."""
        plan = self.schedule.plan
        if not plan.sequences:
            return self.rows(plan.buffer_size // plan.num_envs, plan.num_envs)
        return Unrolls.of(self.rollout_shapes(sequences.column_length(plan), plan.num_envs)).steps()

    def to_store(self, rollout: Rollout) -> Any:
        """What replay is given of a rollout."""
        return (Unrolls if self.schedule.plan.sequences else Rows).of(rollout)

    def empty_replay(self, shapes: Any) -> Any:
        if stage := self.schedule.plan.sequences:
            return SequenceRing.empty(shapes, self.init_memory(), stage)
        asked = any(getattr(stage, "prioritised", False) for stage in self.schedule.plan.stages)
        return Ring.empty(shapes, prioritised=asked and not self.offline_share)

    def init_memory(self) -> Any:
        return frame_stack.init_memory(self.algo, self.task, self.schedule.plan.num_envs)

    def time_step(self, seen: Seen, tick: Any) -> TimeStep:
        """For every environment. `tick` counts the steps of one."""
        envs, shape = self.schedule.plan.num_envs, seen.first.shape
        elapsed = jnp.asarray(tick, jnp.float32) * envs
        index, elapsed = (jnp.broadcast_to(x, shape) for x in (jnp.arange(envs), elapsed))
        return TimeStep(
            seen.observation, seen.last_action, seen.last_reward, seen.first, index, elapsed
        )

    def act(
        self, policy: Any, memory: Any, seen: Seen | TimeStep, tick: Array, key: PRNGKeyArray
    ) -> tuple[Array, Any, Any]:
        """Explore: at random while warming up, then as the algorithm does."""
        step = seen if isinstance(seen, TimeStep) else self.time_step(seen, tick)
        step = step._replace(observation=self.task.observations.encode(step.observation))
        plan, like = self.schedule.plan, self.task.actions.empty(len(seen.first))

        def chosen() -> tuple[Array, Any, Any]:
            with self._as_acting():
                action, next_memory, extras = frame_stack.act(
                    self.algo, policy, memory, step, key, True
                )
            return action.astype(like.dtype).reshape(like.shape), next_memory, extras

        def random() -> tuple[Array, Any, Any]:
            draw = jax.random.uniform(key, (len(like), self.task.actions.size))
            continuous = self.task.actions.kind == "continuous"
            draw = 2 * draw - 1 if continuous else draw * jnp.array([self.task.actions.counts])
            extras = jax.tree.map(jnp.zeros_like, jax.eval_shape(chosen)[2])
            return draw.astype(like.dtype).reshape(like.shape), chosen()[1], extras

        if not plan.random_steps:
            return chosen()
        random_ticks = min(-(-plan.random_steps // plan.num_envs), LARGEST_COUNT)
        return jax.lax.cond(tick < random_ticks, random, chosen)

    def learn(self, learner: Learner, rollout: Rollout | None, batches: Any = None) -> Learner:
        """One iteration. Each stage has its one of `batches`, if those are given."""
        return self.learn_from(self.learn_early(learner, batches), rollout, batches)

    def learn_early(self, learner: Learner, batches: Any = None) -> Learner:
        for index in self.schedule.plan.early:
            learner = self._run_stage(index, learner, batches and batches[index])
        return learner

    def learn_from(self, learner: Learner, rollout: Rollout | None, batches: Any = None) -> Learner:
        """Store the rollout, and run the stages that are not early."""
        if learner.replay is not None and rollout is not None:
            replay = learner.replay.add(self.to_store(rollout), self.schedule.plan.sequences)
            learner = learner._replace(replay=replay)
        for index, stage in enumerate(self.schedule.plan.stages):
            if index not in self.schedule.plan.early:
                given = batches and batches[index] if isinstance(stage, FromReplay) else rollout
                learner = self._run_stage(index, learner, given)
        return learner._replace(iteration=learner.iteration + 1)

    def sample(self, index: int, replay: Any, data: Any, seed: Any, counter: Any) -> Any:
        """A stage's batch from replay, a dataset or both, and the slots that it came from."""
        stage: Any = self.schedule.plan.stages[index]
        key = sampling_key(seed, index, counter)

        def draw(ring: Ring, size: int, key: Array) -> tuple[Any, Array]:
            return sampling.sample(ring, stage, self.schedule.plan.history, size, key)

        if isinstance(replay, SequenceRing):
            return replay.sample(stage, key)
        if isinstance(stage, FromAll):
            return replay.stored(), None
        if replay is None or data is None:
            return draw(replay or data, stage.batch_size, key)
        logged = math.ceil(self.offline_share * stage.batch_size)
        both = map(draw, (data, replay), (logged, stage.batch_size - logged), jax.random.split(key))
        return jax.tree.map(lambda *halves: jnp.concatenate(halves), *both)

    def step(
        self, index: int, state: Any, batch: Any, seed: Any, counter: Any
    ) -> tuple[Any, Metrics, Array | None]:
        """One call of a stage, on observations as they are stored. Last come any new priorities."""
        state, metrics = self.update(index, state, batch, seed, counter)
        logged = {k: v for k, v in metrics.items() if k not in (PRIORITY, BELLMAN_SCALE)}
        return state, logged, metrics.get(PRIORITY)

    def update(
        self, index: int, state: Any, batch: Any, seed: Any, counter: Any
    ) -> tuple[Any, Metrics]:
        """Like `step`, but with every metric that the stage returns."""
        stage = self.schedule.plan.stages[index]
        with self._as_learning():
            batch = encoded(self.task.observations, stage, batch)
            return stage.update(state, batch, update_key(seed, index, counter))

    @contextlib.contextmanager
    def _as_learning(self) -> Iterator[None]:
        with (
            sharding.over(self.mesh),
            products.precision(self.precision),
            library.using(self.kernels),
        ):
            yield

    def _as_acting(self) -> contextlib.AbstractContextManager[None]:
        """Other policies are too small for the kernels, and may act beside a busy learner."""
        if self.schedule.plan.planner:
            return self._as_learning()
        alone = self.kernels and dataclasses.replace(self.kernels, threads=1)
        return library.using(alone if self.task.observations.has_image else None)

    def _run_stage(self, index: int, learner: Learner, given: Any) -> Learner:
        stage, replay, seed = self.schedule.plan.stages[index], learner.replay, learner.seed

        def update(counter: Array, carried: Any) -> Any:
            state, totals, priorities = carried
            ring = replay and replay._replace(priorities=priorities)
            batch, slots = (
                (given, None) if given else self.sample(index, ring, learner.data, seed, counter)
            )
            state, metrics, new = self.step(index, state, batch, seed, counter)
            if priorities and new is not None:
                priorities = priorities.set(slots, new)
            return state, totals.add(metrics), priorities

        carried = (learner.state, learner.totals[index], replay and replay.priorities)
        if self.schedule.offline or not isinstance(stage, FromReplay):
            state, totals, priorities = update(learner.iteration, carried)
        else:
            done, due = (self.schedule.calls_by(stage, learner.iteration + i) for i in range(2))
            state, totals, priorities = jax.lax.fori_loop(done, due, update, carried)
        return learner._replace(
            state=state,
            totals=(*learner.totals[:index], totals, *learner.totals[index + 1 :]),
            replay=replay and replay._replace(priorities=priorities),
        )

    @functools.cached_property
    def state_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.algo.init(jax.random.key(0), self.task))

    @property
    def plain(self) -> "Program":
        return dataclasses.replace(self, kernels=None) if self.kernels else self

    @property
    def size_of_work(self) -> int:
        """Of an update, roughly and without tracing it: its rows times the state's bytes."""
        return self.schedule.rows(self.schedule.busiest) * trees.size_in_bytes(self.state_shapes)

    def row_shapes(self, count: int) -> Rollout:
        """One step of `count` environments, with observations as they are stored."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), self._row
        )

    def rollout_shapes(self, length: int, count: int) -> Rollout:
        row = self.row_shapes(count)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((length, *x.shape), x.dtype), row)

    def batch_shapes(self, index: int) -> Any:
        """Of what a stage is given, with observations as they are stored."""
        schedule, stage = self.schedule, self.schedule.plan.stages[index]
        if isinstance(stage, FromRollout):
            return self.rollout_shapes(schedule.plan.rollout_length, schedule.width)
        rows = self.replay_rows() if isinstance(stage, FromSequences) else self.rows(1, 1)
        if isinstance(stage, FromEpisodes) or (stage.return_to_go and not self.compress):
            rows = rows._replace(return_to_go=rows.reward, time=np.zeros((1, 1), np.int32))
        return jax.eval_shape(
            lambda: self.sample(index, self.empty_replay(rows), None, np.uint32(0), 0)[0]
        )

    @functools.cached_property
    def metric_names(self) -> tuple[tuple[str, ...], ...]:
        def names(index: int) -> tuple[str, ...]:
            step = functools.partial(self.step, index, seed=np.uint32(0), counter=0)
            return tuple(jax.eval_shape(step, self.state_shapes, self.batch_shapes(index))[1])

        return tuple(map(names, range(len(self.schedule.plan.stages))))

    @functools.cached_property
    def _row(self) -> Rollout:
        def one_row(state: Any) -> Rollout:
            row = jax.tree.map(jnp.zeros_like, self.rows(self.schedule.plan.num_envs))
            seen = Seen(row.observation, row.action, row.reward, row.terminated)
            memory = self.init_memory()
            tick, key = jnp.int32(0), jax.random.key(0)
            extras = self.act(self.algo.policy(state), memory, seen, tick, key)[2]
            return Rollout(self.time_step(seen, tick), memory, extras, *row[1:6])

        return jax.eval_shape(one_row, self.state_shapes)
