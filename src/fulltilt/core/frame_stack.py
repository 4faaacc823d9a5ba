"""Frame stacking while an algorithm acts. Samplers rebuild the same stacks from replay."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.experience import TimeStep


def init_memory(algo: Algorithm, task: Task, count: int) -> PyTree:
    """The algorithm's own memory, after the earlier frames if it stacks any."""
    own, earlier, spec = algo.init_memory(task, count), algo.plan().history - 1, task.observations
    if not earlier:
        return own
    if algo.observation_format == "tree":
        return jax.tree.map(jnp.asarray, spec.join(spec.empty(count, earlier))), own
    return jnp.zeros((count, earlier * spec.size)), own


def act(
    algo: Algorithm,
    policy: PyTree,
    memory: PyTree,
    step: TimeStep,
    key: PRNGKeyArray,
    explore: bool,
) -> tuple[Array, PyTree, PyTree]:
    """`algo.act` on a stack. An episode's first observation stands in for those before it."""
    count = algo.plan().history - 1
    if not count:
        return algo.act(policy, memory, step, key, explore)
    (earlier, own), latest = memory, step.observation
    if algo.observation_format == "tree":
        latest = jax.tree.map(lambda frame: frame[:, None], latest)

    def stacked(frames: Array, frame: Array) -> Array:
        first = step.first.reshape(-1, *[1] * (frame.ndim - 1))
        frames = jnp.where(first, jnp.concatenate([frame] * count, axis=1), frames)
        return jnp.concatenate([frames, frame], axis=1)

    stack = jax.tree.map(stacked, earlier, latest)
    action, own, extras = algo.act(policy, own, step._replace(observation=stack), key, explore)
    earlier = jax.tree.map(lambda frames, frame: frames[:, frame.shape[1] :], stack, latest)
    return action, (earlier, own), extras
