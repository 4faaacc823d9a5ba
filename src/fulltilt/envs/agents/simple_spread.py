"""A compiled copy of MPE's cooperative navigation (Lowe et al., 2017), as mpe2 has it in version 4.

Three agents are paid for covering three landmarks, and fined for touching each other.
"""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from fulltilt.core.agents import STATE
from fulltilt.envs.jax_env import BatchedJaxEnv
from fulltilt.envs.recipe import Recipe
from fulltilt.system import references

AGENTS, EPISODE_STEPS = 3, 25
_SECONDS, _DAMPING, _DIAMETER = 0.1, 0.25, 0.3
_CONTACT_FORCE, _CONTACT_MARGIN = 100.0, 1e-3
# For each action: nothing, left, right, down and up.
_PUSHES = 5 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]], np.float32)
_OTHERS = np.array([[1, 2], [0, 2], [0, 1]])


class World(NamedTuple):
    position: Float[Array, "agent 2"]
    velocity: Float[Array, "agent 2"]
    landmarks: Float[Array, "landmark 2"]
    steps: Int[Array, ""]


def start(key: PRNGKeyArray) -> World:
    position, landmarks = jax.random.uniform(key, (2, AGENTS, 2), minval=-1, maxval=1)
    return World(position, jnp.zeros_like(position), landmarks, jnp.int32(0))


def advance(world: World, action: Int[Array, " agent"]) -> tuple[World, Float[Array, " agent"]]:
    """The next world, and each agent's reward."""
    apart = _from_others(world.position)
    distance = jnp.linalg.norm(apart, axis=-1, keepdims=True)
    overlap = _CONTACT_MARGIN * jax.nn.softplus((_DIAMETER - distance) / _CONTACT_MARGIN)
    contact = _CONTACT_FORCE * overlap * apart / jnp.maximum(distance, 1e-12)
    force = jnp.asarray(_PUSHES)[action] + contact.sum(1)
    position = world.position + _SECONDS * world.velocity
    velocity = (1 - _DAMPING) * world.velocity + _SECONDS * force

    touching = jnp.linalg.norm(_from_others(position), axis=-1) < _DIAMETER
    to_landmarks = jnp.linalg.norm(position[:, None] - world.landmarks[None], axis=-1)
    reward = -0.5 * to_landmarks.min(0).sum() - 0.5 * touching.sum(1)
    return World(position, velocity, world.landmarks, world.steps + 1), reward


def observe(world: World) -> Float[Array, "agent 18"]:
    """The last four values are the others' messages, of which this task has none."""
    landmarks = (world.landmarks[None] - world.position[:, None]).reshape(AGENTS, -1)
    others = -_from_others(world.position).reshape(AGENTS, -1)
    own = [world.velocity, world.position, landmarks, others, jnp.zeros((AGENTS, 4))]
    return jnp.concatenate(own, axis=1)


def _from_others(position: Array) -> Float[Array, "agent other 2"]:
    return position[:, None] - position[_OTHERS]


class SimpleSpread(BatchedJaxEnv):
    """Each three rows are the agents of one world."""

    max_episode_steps = EPISODE_STEPS

    def __init__(self, original: Any) -> None:
        agent = original.possible_agents[0]
        self.observation_space = original.observation_space(agent)
        self.action_space = original.action_space(agent)

    def reset(self, key: PRNGKeyArray, num_envs: int) -> tuple[PyTree, ...]:
        worlds = jax.vmap(start)(jax.random.split(key, num_envs // AGENTS))
        return worlds, *_seen(worlds)

    def step(self, state: World, action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        worlds, reward = jax.vmap(advance)(state, action.reshape(-1, AGENTS))
        final_obs, final_info = _seen(worlds)
        # All worlds began together, and so end together.
        is_over = worlds.steps[0] == EPISODE_STEPS
        fresh = self.reset(key, len(action))[0]
        worlds = jax.tree.map(lambda new, old: jnp.where(is_over, new, old), fresh, worlds)
        observation, info = _seen(worlds)
        info |= {"final_obs": final_obs, "final_info": final_info}
        truncated = jnp.full(len(action), is_over)
        return worlds, observation, reward.ravel(), jnp.zeros_like(truncated), truncated, info


def _seen(worlds: World) -> tuple[Array, dict[str, Any]]:
    observations = jax.vmap(observe)(worlds)
    state = jnp.repeat(observations.reshape(len(observations), -1), AGENTS, axis=0)
    return observations.reshape(len(state), -1), {STATE: state}


def port_of(make: object, original: Any) -> SimpleSpread | None:
    """The copy, if `make` is mpe2's own function with no keywords or wrappers."""
    if isinstance(make, Recipe):
        if make.kwargs or make.wrappers:
            return None
        make = references.follow(make.source) if isinstance(make.source, str) else make.source
    module = sys.modules.get("mpe2.simple_spread.simple_spread")
    is_its_own = module is not None and make in (module.parallel_env, module.env)
    return (
        SimpleSpread(original) if is_its_own and original.metadata["name"].endswith("v4") else None
    )
