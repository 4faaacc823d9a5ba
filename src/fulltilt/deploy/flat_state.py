"""All that a policy carries through an episode as one vector, for a caller outside Python."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fulltilt.core import frame_stack
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import Info
from fulltilt.deploy.policy import ActorInput, Policy


class FlatState:
    """A flag that the episode has begun, and then the memory and the last action.

    So a state of zeros starts an episode.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        memory = frame_stack.init_memory(policy.algo, policy.task, 1)
        leaves, self._structure = jax.tree.flatten((memory, policy.task.actions.empty(1)))
        self._initial = [np.asarray(jnp.asarray(leaf)) for leaf in leaves]
        self.size = 1 + sum(leaf.size for leaf in self._initial)

    def act(
        self, observation: Parts, info: Info, reward: Array, state: Float[Array, "batch size"]
    ) -> tuple[Array, Array]:
        """The greedy action, and the next state. `reward` is what the last action earned."""
        count: Any = state.shape[0]
        first = state[:, 0] == 0
        initial = np.concatenate([x.ravel() for x in self._initial], dtype=np.float32)
        flat = jnp.where(first[:, None], initial[None], state[:, 1:])
        pieces = jnp.split(flat, np.cumsum([x.size for x in self._initial])[:-1], axis=1)
        leaves = [
            piece.reshape(count, *like.shape[1:]).astype(like.dtype)
            for piece, like in zip(pieces, self._initial, strict=True)
        ]
        memory, last_action = jax.tree.unflatten(self._structure, leaves)
        given = ActorInput(observation, last_action, jnp.where(first, 0, reward), first, info)
        key: Any = np.zeros(2, np.uint32)
        action, memory = self._policy.act(self._policy.weights, memory, given, key, explore=False)
        carried = [jnp.ones(count), *jax.tree.leaves((memory, action))]
        rows = (x.reshape(count, math.prod(x.shape[1:])).astype(np.float32) for x in carried)
        return action, jnp.concatenate(list(rows), axis=1)
