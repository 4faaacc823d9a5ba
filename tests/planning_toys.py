"""Plain forms of what the model-based algorithms do, to hold them to."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import fulltilt as ft
from fulltilt.algos.model_based import cem, relations
from fulltilt.algos.model_based.fitting import draw_examples, make_batch
from fulltilt.algos.model_based.history import Trajectories, locate
from fulltilt.algos.model_based.normaliser import Normaliser
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import BufferContents
from fulltilt.envs.environment import Environment
from fulltilt.envs.planning import planning_of
from fulltilt.envs.varied import pendulum, rewards


@dataclass(frozen=True, kw_only=True)
class Unfactorised(ft.RIA):
    """Runs the whole model on every pair of a mediator and a context."""

    def distances(self, model, inputs, context):
        inputs, rows = inputs[: self.mediators], len(context)
        shifts = model.shift(jnp.repeat(context, len(inputs), axis=0))
        predicted = model(jnp.tile(inputs, (rows, 1)), shifts)[0].reshape(rows, -1)
        return relations.mean_gaps(predicted.T)


def task_of(env):
    env = Environment(env)
    return Task(env.observations, env.actions, 1000, planning=planning_of(env))


def random_steps(task, length, envs, seed=0):
    """One episode in each environment."""
    random = np.random.default_rng(seed)
    states = random.normal(size=(length + 1, envs, task.observations.size)).astype(np.float32)
    actions = random.uniform(-1, 1, (length, envs, task.actions.size)).astype(np.float32)
    ended = np.zeros((length, envs), bool)
    return BufferContents(states[:-1], actions, states[1:], ended, np.int32(length))


def state_and_batch(algo, task, stored):
    """As they are at the first update."""
    key, steps = jax.random.key(0), Trajectories.of(stored)
    units = Normaliser.of(task.planning, task.actions, steps, algo.context_steps)
    ends = steps.example_counts(algo.future)
    anchor, slot = jax.vmap(locate, (None, 0))(ends, draw_examples(algo, ends[-1], key, key))
    batch = jax.vmap(functools.partial(make_batch, algo, units, steps))(
        anchor, slot, steps.first[anchor]
    )
    return algo.init(key, task)._replace(units=units, fits=jnp.int32(1)), batch


def returns_with_true_dynamics(algo, starts, key):
    """Of the algorithm's search, from rows of (angle, spin, mass, length)."""

    def move(state, action):
        return pendulum.advance(state, action), rewards.pendulum(pendulum.observe(state), action, 0)

    def step(carried, key):
        state, plans = carried

        def score(tried, key):
            copies = jnp.repeat(state[:, None], algo.candidates, axis=1)
            return jax.lax.scan(move, copies, jnp.moveaxis(tried, 2, 0))[1].sum(0)

        search = cem.Search(algo.candidates, algo.elites, algo.search_iterations)
        plans = cem.improve(score, plans, search, key)
        state, reward = move(state, plans[:, 0])
        return (state, jnp.pad(plans[:, 1:], ((0, 0), (0, 1), (0, 0)))), reward

    start = (jnp.asarray(starts), jnp.zeros((len(starts), algo.horizon, 1)))
    return jax.lax.scan(step, start, jax.random.split(key, 200))[1].sum(0)
