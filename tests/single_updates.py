"""States and batches whose updates can be worked by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
from toys import box

from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions
from fulltilt.core.spaces import ObservationSpec

KEY = jax.random.key(0)


def start(algo, action_space):
    task = Task(ObservationSpec.of(box(1)), ActionSpec.of(action_space), 1000)
    return jax.jit(lambda key: algo.init(key, task))(KEY)


def batch_of(action):
    """Four like rows with reward 1 and discount 0.5."""
    seen = jnp.ones((4, 1))
    return Transitions(seen, jnp.array([action] * 4), jnp.ones(4), jnp.full(4, 0.5), seen)


def giving(mlp, *outputs):
    """The network, changed to return these values for any input."""
    zeroed = jax.tree.map(jnp.zeros_like, mlp)
    return eqx.tree_at(lambda net: net.head.bias, zeroed, jnp.array(outputs, float))


def with_critics(state, online, target):
    def ensemble(values):
        members = tuple(map(giving, state.target_critics.members, values))
        return eqx.tree_at(lambda critics: critics.members, state.target_critics, members)

    critics = eqx.tree_at(lambda trained: trained.net, state.critics, ensemble(online))
    return state._replace(critics=critics, target_critics=ensemble(target))
