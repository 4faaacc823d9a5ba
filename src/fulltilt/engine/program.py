"""An algorithm's plan as pure functions that every loop compiles: acting, and one iteration."""

import enum
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core.algorithm import Algorithm, FromReplay, Metrics, Task
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.spaces import Parts
from fulltilt.engine.schedule import Schedule
from fulltilt.nets import products
from fulltilt.replay.ring import Ring, Rows


class Stream(enum.IntEnum):
    INIT, ACT, START, STEP, RESET = range(5)
    # Stage i samples from STAGES + 2 * i, and updates with the stream after that.
    STAGES = 5


def key_for(seed: Array, stream: int, counter: Any = 0) -> PRNGKeyArray:
    """Keys come from counters, not from earlier keys, so a run can be cut anywhere.

    Philox is built to give unrelated numbers for any two keys, so the counters need no hashing.
    Unlike JAX's default generator, it compiles to straight code on a CPU.
    """
    spaced = np.uint32(stream * 0x9E3779B9 % 2**32)
    words = jnp.stack([seed + spaced, jnp.asarray(counter, jnp.uint32)])
    return jax.random.wrap_key_data(words, impl="philox4x32")


class Totals(NamedTuple):
    """A stage's metrics, summed since the last row of the log."""

    sums: Metrics
    calls: Array

    def add(self, metrics: Metrics) -> "Totals":
        return Totals(jax.tree.map(jnp.add, self.sums, metrics), self.calls + 1)


class Learner(NamedTuple):
    state: Any
    replay: Ring | None
    totals: tuple[Totals, ...]
    iteration: Array
    seed: Array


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

    def init(self, seed: Array) -> Learner:
        """On a dataset, the caller supplies the replay."""
        state = self.algo.init(key_for(seed, Stream.INIT), self.task)
        # Python numbers are weakly typed, which their successors in a loop would not be.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        plan, replay = self.schedule.plan, None
        if plan.uses_replay and not self.schedule.offline:
            replay = Ring.empty(self.rows(plan.buffer_size // plan.num_envs, plan.num_envs))
        totals = tuple(
            Totals(dict.fromkeys(names, jnp.zeros(())), jnp.int32(0)) for names in self.metric_names
        )
        return Learner(state, replay, totals, jnp.int32(0), seed)

    def rows(self, *leading: int) -> Rows:
        return Rows.like(self.task.observations, self.task.actions, *leading)

    def time_step(self, seen: Seen | TimeStep, tick: Any) -> TimeStep:
        """`tick` counts the steps of one environment: a scalar, or one for each row of `seen`."""
        envs, shape = self.schedule.plan.num_envs, seen.first.shape
        elapsed = jnp.asarray(tick, jnp.float32)[..., None] * envs
        index, elapsed = (jnp.broadcast_to(x, shape) for x in (jnp.arange(envs), elapsed))
        return TimeStep(
            seen.observation, seen.last_action, seen.last_reward, seen.first, index, elapsed
        )

    def act(
        self, policy: Any, memory: Any, seen: Seen, tick: Array, key: PRNGKeyArray
    ) -> tuple[Array, Any, Any]:
        """Explore: at random while warming up, then as the algorithm does."""
        step = self.time_step(seen, tick)
        step = step._replace(observation=self.task.observations.encode(step.observation))
        plan, like = self.schedule.plan, self.task.actions.empty(len(seen.first))

        def chosen() -> tuple[Array, Any, Any]:
            action, next_memory, extras = self.algo.act(policy, memory, step, key, True)
            return action.astype(like.dtype).reshape(like.shape), next_memory, extras

        def random() -> tuple[Array, Any, Any]:
            draw = jax.random.uniform(key, (len(like), self.task.actions.size))
            continuous = self.task.actions.kind == "continuous"
            draw = 2 * draw - 1 if continuous else draw * jnp.array([self.task.actions.counts])
            extras = jax.tree.map(jnp.zeros_like, jax.eval_shape(chosen)[2])
            return draw.astype(like.dtype).reshape(like.shape), memory, extras

        if not plan.random_steps:
            return chosen()
        return jax.lax.cond(tick < -(-plan.random_steps // plan.num_envs), random, chosen)

    def learn(self, learner: Learner, rollout: Rollout | None) -> Learner:
        """Store the rollout, then run each stage."""
        state, replay = learner.state, learner.replay
        if replay is not None and rollout is not None:
            replay = replay.add(Rows.of(rollout))
        totals = list(learner.totals)
        for index, stage in enumerate(self.schedule.plan.stages):
            state, totals[index] = self._run_stage(
                index, stage, (state, totals[index]), replay, rollout, learner
            )
        return Learner(state, replay, tuple(totals), learner.iteration + 1, learner.seed)

    def _run_stage(
        self, index: int, stage: Any, carried: Any, replay: Any, rollout: Any, learner: Learner
    ) -> tuple[Any, Totals]:
        def update(counter: Array, carried: tuple[Any, Totals]) -> tuple[Any, Totals]:
            sample_key, key = (
                key_for(learner.seed, Stream.STAGES + 2 * index + i, counter) for i in range(2)
            )
            state, metrics = self._update(stage, carried[0], replay, rollout, sample_key, key)
            return state, carried[1].add(metrics)

        if self.schedule.offline or not isinstance(stage, FromReplay):
            return update(learner.iteration, carried)
        done, due = (self.schedule.updates_by(stage, learner.iteration + i) for i in range(2))
        return jax.lax.fori_loop(done, due, update, carried)

    def _update(
        self, stage: Any, state: Any, replay: Any, rollout: Any, sample_key: Array, key: Array
    ) -> tuple[Any, Metrics]:
        encode = self.task.observations.encode
        if isinstance(stage, FromReplay):
            batch = replay.sample(sample_key, stage.batch_size, stage.gamma, stage.n_step)
            batch = batch._replace(observation=encode(batch.observation))
        else:
            step = rollout.step._replace(observation=encode(rollout.step.observation))
            batch = rollout._replace(step=step)
        batch = batch._replace(next_observation=encode(batch.next_observation))
        with products.precision(self.precision):
            return stage.update(state, batch, key)

    @functools.cached_property
    def state_shapes(self) -> Any:
        return jax.eval_shape(lambda: self.algo.init(jax.random.key(0), self.task))

    @functools.cached_property
    def rollout_shapes(self) -> Rollout:
        """One iteration's rollout, with observations as they are stored."""
        plan = self.schedule.plan

        def one_row(state: Any) -> Rollout:
            row = jax.tree.map(jnp.zeros_like, self.rows(plan.num_envs))
            seen = Seen(row.observation, row.action, row.reward, row.terminated)
            memory = self.algo.init_memory(self.task, plan.num_envs)
            tick, key = jnp.int32(0), jax.random.key(0)
            extras = self.act(self.algo.policy(state), memory, seen, tick, key)[2]
            return Rollout(self.time_step(seen, tick), memory, extras, *row[1:])

        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((plan.rollout_length, *x.shape), x.dtype),
            jax.eval_shape(one_row, self.state_shapes),
        )

    @functools.cached_property
    def metric_names(self) -> tuple[tuple[str, ...], ...]:
        def metrics_of(stage: Any, state: Any, rollout: Rollout) -> Metrics:
            replay, key = Ring.empty(self.rows(1, 1)), jax.random.key(0)
            return self._update(stage, state, replay, rollout, key, key)[1]

        shapes = (self.state_shapes, self.rollout_shapes)
        return tuple(
            tuple(jax.eval_shape(functools.partial(metrics_of, stage), *shapes))
            for stage in self.schedule.plan.stages
        )
