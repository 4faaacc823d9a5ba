"""An algorithm's plan as the pure functions that every loop compiles: acting, and one iteration."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from fulltilt.control_flow.delays import scan_with_delay
from fulltilt.control_flow.loops import cond
from fulltilt.core import frame_stack, settings
from fulltilt.core.algorithm import Algorithm, Task, step_spec
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.plan import BELLMAN_SCALE, PRIORITY, Metrics
from fulltilt.core.schedule import Schedule
from fulltilt.core.settings import LARGEST_COUNT
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.engine import unroll_batching
from fulltilt.engine.identity import identity_of
from fulltilt.engine.rng import Stream, key_for, sampling_key, update_key
from fulltilt.engine.schedule import Calls, UpdateSchedule
from fulltilt.kernels import library
from fulltilt.kernels.library import Native
from fulltilt.nets import matmul
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.replay.unrolls import UnrollFormat
from fulltilt.samplers.base import Sampler
from fulltilt.samplers.hindsight import Goals, with_hindsight
from fulltilt.system import sharding, trace_cache, trees
from fulltilt.system.cuda import GpuOptions
from fulltilt.system.target import compiling_for_gpu

# A GPU draws the batches of several updates at once, up to this size.
_DRAWN_AHEAD_BYTES = 128_000_000


class Totals(NamedTuple):
    """A stage's metrics, summed since the last row of the log."""

    sums: Metrics
    calls: Array

    def add(self, metrics: Metrics) -> "Totals":
        return Totals(jax.tree.map(jnp.add, self.sums, metrics), self.calls + 1)


class LearnerState(NamedTuple):
    """All that learning changes. The field names are part of the checkpoint format."""

    # The algorithm's own state.
    state: PyTree
    # The buffer that the plan's samplers read, if replay is on the device.
    replay: Any
    totals: tuple[Totals, ...]
    iteration: Array
    seed: Array
    # A dataset that lives on the device.
    data: ReplayBuffer | None = None
    # The run's `Program.coefficients`. Like the dataset, they are not saved in a checkpoint.
    coefficients: Mapping[str, Any] | None = None


class Observed(NamedTuple):
    """The part of a `TimeStep` that comes from the environments."""

    # With the declared `info` at its end, as `StepSpec.parts` orders them.
    observation: Parts
    last_action: Array
    last_reward: Array
    first: Array


@dataclass(frozen=True)
class Program:
    """The train step of one algorithm on one task.

    The rollouts that it takes are as collectors give them: each observation is the `Parts` that
    the environment reported.
    """

    algo: Algorithm
    task: Task
    schedule: UpdateSchedule
    precision: str
    # The fraction of each batch that comes from a dataset, where there is replay too.
    offline_share: float = 0.0
    # Whether replay is on the host or in shards, and so is not the learner's.
    compress: bool = False
    # The devices that share each batch, if there are several.
    mesh: Mesh | None = None
    kernels: Native | None = None
    # With these, batches are relabelled as the plan's `hindsight` says.
    goals: Goals | None = None
    gpu: GpuOptions = dataclasses.field(default_factory=GpuOptions)

    @functools.cached_property
    def env_spec(self) -> StepSpec:
        """What environments must give. Unlike `spec`, this needs no tracing."""
        return step_spec(self.algo, self.task)

    @functools.cached_property
    def spec(self) -> StepSpec:
        """`env_spec`, with the extras of `act` if replay keeps those."""
        if not any(sampler.extras for sampler in self.schedule.plan.replay_samplers):
            return self.env_spec
        extras = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), self._row.extras)
        return dataclasses.replace(self.env_spec, extras=extras)

    @functools.cached_property
    def coefficients(self) -> dict[str, np.ndarray]:
        """The settings that compiled code takes as arguments. A schedule gives its two ends."""
        values = {name: getattr(self.algo, name) for name in self.algo.traced_settings()}
        return {
            name: np.array([x.start, x.end] if isinstance(x, Schedule) else x, np.float32)
            for name, x in values.items()
            if isinstance(x, Schedule) or (x is not None and x != 0)
        }

    @functools.cached_property
    def _identity(self) -> str | None:
        return identity_of(self)

    def identity(self, *purpose: object) -> str | None:
        """The key in `trace_cache` of something that follows from the program and `purpose`."""
        return self._identity and repr((self._identity, purpose))

    def init(self, seed: Array, coefficients: Metrics) -> LearnerState:
        """The first state. The caller supplies any dataset."""
        algo = self.with_coefficients(coefficients).algo
        starts = {name: schedule.start for name, schedule in settings.schedules(algo).items()}
        state = settings.unchecked_replace(algo, starts).init(key_for(seed, Stream.INIT), self.task)
        return self._learner(state, seed, coefficients)

    def _learner(self, state: PyTree, seed: Array, coefficients: Metrics) -> LearnerState:
        # Python numbers are weakly typed, which their successors in a loop would not be.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        plan, replay = self.schedule.plan, None
        if plan.uses_replay and not (self.schedule.offline or self.compress):
            replay = self.empty_replay(self.replay_rows())
        totals = tuple(
            Totals(dict.fromkeys(names, jnp.zeros(())), jnp.int32(0)) for names in self.metric_names
        )
        return LearnerState(state, replay, totals, jnp.int32(0), seed, None, coefficients)

    # Acting

    def init_memory(self) -> PyTree:
        return frame_stack.init_memory(self.algo, self.task, self.schedule.plan.num_envs)

    def acting_key(self, seed: ArrayLike, tick: ArrayLike) -> PRNGKeyArray:
        """The key that `act` explores with. Holding it holds the noise, with no state to save."""
        hold = self.schedule.plan.noise_hold_steps
        return key_for(seed, Stream.ACT, tick if hold == 1 else jnp.floor_divide(tick, hold))

    def time_step(self, observed: Observed, tick: ArrayLike) -> TimeStep:
        """For every environment. `tick` counts the steps of one."""
        envs, shape = self.schedule.plan.num_envs, observed.first.shape
        elapsed = jnp.asarray(tick, jnp.float32) * envs
        return TimeStep(
            **observed._asdict(),
            env_index=jnp.broadcast_to(jnp.arange(envs), shape),
            elapsed=jnp.broadcast_to(elapsed, shape),
        )

    def act(
        self,
        policy: PyTree,
        memory: PyTree,
        given: Observed | TimeStep,
        tick: Array,
        key: PRNGKeyArray,
    ) -> tuple[Array, PyTree, PyTree]:
        """Explores: at random while warming up, then as the algorithm does."""
        step = given if isinstance(given, TimeStep) else self.time_step(given, tick)
        observation, info = self.env_spec.separate(step.observation)
        step = step._replace(observation=self.env_spec.decode(observation), info=info)
        plan, like = self.schedule.plan, self.task.actions.empty(len(step.first))

        def chosen() -> tuple[Array, PyTree, PyTree]:
            with self._as_acting():
                algo = self.with_settings(self._scheduled_values(step.elapsed)).algo
                action, next_memory, extras = frame_stack.act(algo, policy, memory, step, key, True)
            return action.astype(like.dtype).reshape(like.shape), next_memory, extras

        def random() -> tuple[Array, PyTree, PyTree]:
            draw = _random_actions(self.task, step, key)
            extras = jax.tree.map(jnp.zeros_like, jax.eval_shape(chosen)[2])
            return draw.astype(like.dtype).reshape(like.shape), chosen()[1], extras

        if not plan.random_steps:
            return chosen()
        random_ticks = min(math.ceil(plan.random_steps / plan.num_envs), LARGEST_COUNT)
        return cond(tick < random_ticks, random, chosen)

    # Replay

    @property
    def replay_sampler(self) -> Sampler:
        """The sampler that lays replay out."""
        plan = self.schedule.plan
        return with_hindsight(plan.replay_samplers[0], plan.hindsight, self.goals)

    def replay_rows(self) -> PyTree:
        """The shapes of all the rows that replay holds."""
        plan = self.schedule.plan
        steps_per_env = plan.buffer_size // plan.num_envs
        return self.replay_sampler.buffer_rows(self.spec, steps_per_env, plan.num_envs)

    def empty_replay(self, rows: PyTree) -> Any:
        asked = any(sampler.prioritised for sampler in self.schedule.plan.replay_samplers)
        prioritised = asked and not self.offline_share
        return self.replay_sampler.empty_buffer(rows, self.init_memory(), prioritised)

    def to_store(self, rollout: Rollout) -> Any:
        """What replay is given of a rollout."""
        return self.replay_sampler.to_store(self.with_info(rollout), self.spec)

    def with_info(self, rollout: Rollout) -> Rollout:
        """Moves the declared `info` out of a collector's observations, into its own fields."""
        observation, info = self.spec.separate(rollout.step.observation)
        next_observation, next_info = self.spec.separate(rollout.next_observation)
        step = rollout.step._replace(observation=observation, info=info)
        return rollout._replace(step=step, next_observation=next_observation, next_info=next_info)

    def sample(
        self,
        index: int,
        replay: Any,
        data: ReplayBuffer | None,
        seed: ArrayLike,
        counter: ArrayLike,
    ) -> tuple[Any, Any]:
        """A stage's batch from replay, a dataset or both, and the slots that it came from."""
        sampler, key = self.schedule.stages[index].sampler, sampling_key(seed, index, counter)
        sampler = with_hindsight(sampler, self.schedule.plan.hindsight, self.goals)
        assert sampler.batch_size is not None
        if replay is None or data is None:
            return sampler.sample(replay or data, self.spec, sampler.batch_size, key)
        offline_size = math.ceil(self.offline_share * sampler.batch_size)
        offline_key, online_key = jax.random.split(key)
        offline = sampler.sample(data, self.spec, offline_size, offline_key)
        online = sampler.sample(replay, self.spec, sampler.batch_size - offline_size, online_key)
        return jax.tree.map(lambda *halves: jnp.concatenate(halves), offline, online)

    def sample_ahead(self, index: int, learner: LearnerState, counters: Array) -> Any:
        """The batches of several calls, stacked, or None if each must be drawn in its turn."""
        replay = learner.replay
        if replay and replay.priorities:
            return None

        def batches() -> Any:
            sample = functools.partial(self.sample, index, replay, learner.data, learner.seed)
            return jax.vmap(sample)(counters)[0]

        fits = trees.size_in_bytes(jax.eval_shape(batches)) <= _DRAWN_AHEAD_BYTES
        return batches() if fits else None

    # Learning. In each of these, `calls` is the iteration's, where that is known when compiling.

    def learn(
        self,
        learner: LearnerState,
        rollout: Rollout | None,
        batches: Sequence[Any] | None = None,
        calls: Calls | None = None,
    ) -> LearnerState:
        """One iteration. `batches` has one for each stage, where those are already drawn."""
        return self.learn_from(self.learn_early(learner, batches, calls), rollout, batches, calls)

    def learn_early(
        self,
        learner: LearnerState,
        batches: Sequence[Any] | None = None,
        calls: Calls | None = None,
    ) -> LearnerState:
        """Runs the stages that need not wait for the rollout."""
        for index in self.schedule.plan.early:
            learner = self._run_stage(index, learner, batches[index] if batches else None, calls)
        return learner

    def learn_from(
        self,
        learner: LearnerState,
        rollout: Rollout | None,
        batches: Sequence[Any] | None = None,
        calls: Calls | None = None,
    ) -> LearnerState:
        """Stores the rollout, and runs the stages that are not early."""
        if learner.replay is not None and rollout is not None:
            replay = self.replay_sampler.add(learner.replay, self.to_store(rollout))
            learner = learner._replace(replay=replay)
        for index, stage in enumerate(self.schedule.stages):
            if stage.sampler.on_policy:
                assert rollout is not None
                learner = self._run_stage(index, learner, self.with_info(rollout), calls)
            elif not stage.early:
                given = batches[index] if batches else None
                learner = self._run_stage(index, learner, given, calls)
        return learner._replace(iteration=learner.iteration + 1)

    def step(
        self, index: int, state: PyTree, batch: PyTree, seed: ArrayLike, counter: ArrayLike
    ) -> tuple[PyTree, Metrics, Array | None]:
        """One call of a stage: the next state, the metrics to log, and any new priorities."""
        state, metrics = self.update(index, state, batch, seed, counter)
        logged = {k: v for k, v in metrics.items() if k not in (PRIORITY, BELLMAN_SCALE)}
        return state, logged, metrics.get(PRIORITY)

    def update(
        self, index: int, state: PyTree, batch: PyTree, seed: ArrayLike, counter: ArrayLike
    ) -> tuple[PyTree, Metrics]:
        """Decodes a batch and calls the stage's update, which gives all of its metrics."""
        stage = self.schedule.stages[index]
        scheduled = self._scheduled_values(self.schedule.steps_before(stage, counter))
        with self._as_learning():
            batch = stage.sampler.decode(batch, self.spec)
            if stage.sampler.on_policy:
                batch = frame_stack.stacked_rollout(self.algo, batch)
            update = self.with_settings(scheduled).schedule.stages[index].update
            state, metrics = update(state, batch, update_key(seed, index, counter))
        return state, scheduled | metrics

    def with_settings(self, values: Mapping[str, ArrayLike]) -> "Program":
        """The same program with other values of rates and coefficients, which may be traced."""
        if not values:
            return self
        algo = settings.unchecked_replace(self.algo, values)
        # The stages' updates are methods of the algorithm, so they must be the copy's.
        plan = algo.plan()
        if not self.schedule.actors:
            plan = unroll_batching.for_synchronous_envs(plan)
        plan = dataclasses.replace(self.schedule.plan, stages=plan.stages)
        return dataclasses.replace(
            self, algo=algo, schedule=dataclasses.replace(self.schedule, plan=plan)
        )

    def with_coefficients(self, given: Mapping[str, Any] | None) -> "Program":
        """The same program, reading its `coefficients` from a compiled function's arguments."""
        schedules = settings.schedules(self.algo)
        return self.with_settings(
            {
                name: schedules[name]._between(*value) if name in schedules else value
                for name, value in (given or {}).items()
            }
        )

    def _scheduled_values(self, elapsed: ArrayLike) -> Metrics:
        """The value of each setting that has a schedule, after this many steps of the run."""
        return {
            name: schedule.at(jnp.max(jnp.asarray(elapsed, jnp.float32)) / self.task.steps)
            for name, schedule in settings.schedules(self.algo).items()
        }

    def _run_stage(
        self, index: int, learner: LearnerState, given: PyTree, calls: Calls | None
    ) -> LearnerState:
        """Makes the calls that are due in this iteration, on the `given` batch or on drawn ones."""
        stage, replay, seed = self.schedule.stages[index], learner.replay, learner.seed

        def call(counter: Array, carried: PyTree, batch: PyTree = given) -> Any:
            (state, totals, priorities), slots = carried, None
            if batch is None:
                buffer = replay and replay._replace(priorities=priorities)
                batch, slots = self.sample(index, buffer, learner.data, seed, counter)
            state, metrics, new_priorities = self.step(index, state, batch, seed, counter)
            if priorities and new_priorities is not None:
                priorities = priorities.set(slots, new_priorities)
            return state, totals.add(metrics), priorities

        carried = (learner.state, learner.totals[index], replay and replay.priorities)
        done, due = (self.schedule.calls_by(stage, learner.iteration + i) for i in range(2))
        once = self.schedule.runs_once_per_iteration(stage)
        if calls is None and not once:
            carried = jax.lax.fori_loop(done, due, call, carried)
        elif calls is None and not stage.always_runs:
            carried = jax.lax.fori_loop(done, due, lambda _, x: call(learner.iteration, x), carried)
        elif calls is None:
            carried = call(learner.iteration, carried)
        elif number := calls[index].number:
            counters = (learner.iteration if once else done) + jnp.arange(number)
            rows = (counters, self.sample_ahead(index, learner, counters) if number > 1 else None)
            carried = scan_with_delay(
                lambda x, row: call(row[0], x, given if row[1] is None else row[1]),
                carried,
                rows,
                stage.delay,
                calls[index].phase,
            )
        state, totals, priorities = carried
        return learner._replace(
            state=state,
            totals=(*learner.totals[:index], totals, *learner.totals[index + 1 :]),
            replay=replay and replay._replace(priorities=priorities),
        )

    @contextlib.contextmanager
    def _as_learning(self) -> Iterator[None]:
        with (
            sharding.over(self.mesh),
            matmul.matmul_precision(self.precision),
            library.using(self.kernels),
        ):
            yield

    def _as_acting(self) -> contextlib.AbstractContextManager[None]:
        """Most policies are too small for the kernels, and may act beside a busy learner."""
        if self.schedule.plan.expensive_acting:
            return self._as_learning()
        if compiling_for_gpu():
            return matmul.matmul_precision("float32" if self.precision == "float32" else "tf32")
        alone = self.kernels and dataclasses.replace(self.kernels, threads=1)
        return library.using(alone if self.task.observations.has_image else None)

    # Shapes, found by tracing. Nothing is allocated.

    @functools.cached_property
    def state_shapes(self) -> PyTree:
        return jax.eval_shape(lambda: self.algo.init(jax.random.key(0), self.task))

    @functools.cached_property
    def learner_shapes(self) -> LearnerState:
        def around(state: PyTree, coefficients: Metrics) -> LearnerState:
            return self._learner(state, jnp.uint32(0), coefficients)

        return jax.eval_shape(around, self.state_shapes, self.coefficients)

    @property
    def plain(self) -> "Program":
        """The same program without native kernels."""
        return dataclasses.replace(self, kernels=None) if self.kernels else self

    @property
    def update_cost(self) -> int:
        """A rough cost of an update that needs no tracing: its rows times the state's bytes."""
        return self.schedule.rows(self.schedule.busiest) * trees.size_in_bytes(self.state_shapes)

    def step_shapes(self, *leading: int) -> Steps:
        return ReplayBuffer.shapes(self.spec, *leading)

    def row_shapes(self, count: int) -> Rollout:
        """One step of `count` environments, as a collector gives it."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), self._row
        )

    def unroll_format(self) -> UnrollFormat:
        """The layout of the unrolls that inference servers gather."""
        return UnrollFormat(self._row, self.env_spec.parts, self.schedule.plan)

    def rollout_shapes(self, length: int, count: int) -> Rollout:
        row = self.row_shapes(count)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((length, *x.shape), x.dtype), row)

    def batch_shapes(self, index: int) -> PyTree:
        """A stage's batch, before it is decoded."""
        schedule = self.schedule
        if schedule.stages[index].sampler.on_policy:
            return self.with_info(self.rollout_shapes(schedule.plan.rollout_length, schedule.width))
        if schedule.offline:
            rows = self.step_shapes(1, 1)
            rows = rows._replace(return_to_go=rows.reward, time=np.zeros((1, 1), np.int32))
        else:
            rows = self.replay_rows()
        return jax.eval_shape(
            lambda: self.sample(index, self.empty_replay(rows), None, np.uint32(0), 0)[0]
        )

    @functools.cached_property
    def metric_names(self) -> tuple[tuple[str, ...], ...]:
        def names(index: int) -> tuple[str, ...]:
            step = functools.partial(self.step, index, seed=np.uint32(0), counter=0)
            return tuple(jax.eval_shape(step, self.state_shapes, self.batch_shapes(index))[1])

        stages = range(len(self.schedule.stages))
        found = trace_cache.remembered(self.identity("metrics"), lambda: list(map(names, stages)))
        return tuple(map(tuple, found))

    @functools.cached_property
    def _row(self) -> Rollout:
        count, spec = self.schedule.plan.num_envs, self.env_spec

        def one_row(state: PyTree, parts: Parts, steps: Steps) -> Rollout:
            observed = Observed(parts, steps.action, steps.reward, first=steps.terminated)
            memory, tick, key = self.init_memory(), jnp.int32(0), jax.random.key(0)
            return Rollout(
                step=self.time_step(observed, tick),
                memory=memory,
                extras=self.act(self.algo.policy(state), memory, observed, tick, key)[2],
                action=steps.action,
                reward=steps.reward,
                terminated=steps.terminated,
                truncated=steps.truncated,
                next_observation=parts,
            )

        parts = tuple(jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in spec.parts)
        return jax.eval_shape(one_row, self.state_shapes, parts, ReplayBuffer.shapes(spec, count))


def _random_actions(task: Task, step: TimeStep, key: PRNGKeyArray) -> Array:
    """A row of floats for each environment: uniformly random, among the allowed actions."""
    actions = task.actions
    draw = jax.random.uniform(key, (len(step.first), actions.size))
    if not actions.discrete_size:
        return 2 * draw - 1
    discrete, continuous = jnp.split(draw, [actions.discrete_size], axis=1)
    if task.masked:
        indices = actions.random_allowed(discrete, step.action_mask).reshape(discrete.shape)
    else:
        indices = jnp.floor(discrete * jnp.array([actions.counts]))
    return jnp.concatenate([indices, 2 * continuous - 1], axis=1)
