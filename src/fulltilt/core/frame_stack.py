"""Showing an algorithm its last few observations while it acts. Replay rebuilds the same ones."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.experience import TimeStep


def init_memory(algo: Algorithm, task: Task, count: int) -> Any:
    own, earlier = algo.init_memory(task, count), algo.plan().history - 1
    return (jnp.zeros((count, earlier * task.observations.size)), own) if earlier else own


def act(
    algo: Algorithm, policy: Any, memory: Any, step: TimeStep, key: PRNGKeyArray, explore: bool
) -> tuple[Array, Any, Any]:
    """An episode's first observation stands in for those before it."""
    count = algo.plan().history - 1
    if not count:
        return algo.act(policy, memory, step, key, explore)
    (earlier, own), latest = memory, step.observation
    earlier = jnp.where(step.first[:, None], jnp.concatenate([latest] * count, axis=1), earlier)
    shown = jnp.concatenate([earlier, latest], axis=1)
    action, own, extras = algo.act(policy, own, step._replace(observation=shown), key, explore)
    return action, (shown[:, latest.shape[1] :], own), extras
