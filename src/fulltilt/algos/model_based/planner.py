"""The return that an ensemble expects of each sequence of actions."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.model_based.model import Belief, Model
from fulltilt.core.errors import InputError
from fulltilt.maths import chunking
from fulltilt.maths.cem import Candidates
from fulltilt.nets.dynamics import Dynamics
from fulltilt.system import sharding


def expected_returns(
    model: Model,
    beliefs: Belief,
    states: Float[Array, "env value"],
    tried: Candidates,
    particles: int,
    key: PRNGKeyArray,
) -> Float[Array, "env candidate"]:
    """Each member follows so many `particles`. All environments get the same noise.

    Members, environments and candidates are each taken as many at a time as there is room for.
    """
    forwards, (envs, candidates, horizon, _) = model.members.dynamics[0], tried.shape
    members, values = len(forwards.output.bias), states.shape[1]
    noise = jax.random.normal(key, (members, candidates, horizon, particles, values))
    tried, noise = sharding.shard((tried, noise), axis=1)
    widest = max(layer.bias.shape[1] for layer in (*forwards.hidden, forwards.output))
    room = chunking.values_at_once() * sharding.device_count() // (widest * particles)

    def of_member(member: tuple[Dynamics, Belief, Array]) -> Array:
        forward, beliefs, noise = member

        def of_env(env: tuple[Belief, Array, Array]) -> Array:
            belief, state, tried = env
            return chunking.mapped(
                lambda x: _mean_return(model, forward, belief, state, *x), (tried, noise), room
            )

        return chunking.mapped(of_env, (beliefs, states, tried), room // candidates)

    return chunking.mapped(of_member, (forwards, beliefs, noise), room // (candidates * envs)).mean(
        0
    )


def _mean_return(
    model: Model,
    forward: Dynamics,
    belief: Belief,
    state: Float[Array, " value"],
    actions: Float[Array, "horizon action"],
    noise: Float[Array, "horizon particle value"],
) -> Array:
    reward, particles = model.units.planning.reward, noise.shape[1]
    if reward is None:
        raise InputError(
            "The planner's reward is the environment's own code, which a run folder does not hold. "
            "Name the environment: ft.load(path, env=...)."
        )
    belief = jax.tree.map(lambda x: x[None], belief)

    def step(carried: tuple[Array, Array], row: tuple[Array, Array]) -> Any:
        (state, total), action = carried, jnp.tile(row[0], (particles, 1))
        mean, raw = forward(model.units.inputs(state, action), belief.shift)
        predicted = belief.of_head(mean) + belief.of_head(model.bounds.spread(raw)) * row[1]
        after = model.units.next_state(state, predicted)
        return (after, total + reward(state, model.units.actions.to_env(action), after)), None

    start = (jnp.tile(state, (particles, 1)), jnp.zeros(particles))
    return jax.lax.scan(step, start, (actions, noise))[0][1].mean()
