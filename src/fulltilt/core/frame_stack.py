"""Frame stacking while an algorithm acts. Samplers rebuild the same stacks from replay."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.core.algorithm import Algorithm, Task
from fulltilt.core.experience import Rollout, TimeStep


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
    if algo.plan().history == 1:
        return algo.act(policy, memory, step, key, explore)
    earlier, own = memory
    stack, earlier = _pushed(algo, earlier, step.observation, step.first)
    action, own, extras = algo.act(policy, own, step._replace(observation=stack), key, explore)
    return action, (earlier, own), extras


def stacked_rollout(algo: Algorithm, rollout: Rollout) -> Rollout:
    """A decoded rollout with the stacks that `act` saw, and with only the algorithm's memory."""
    if algo.plan().history == 1:
        return rollout

    def of_row(row: Rollout) -> Rollout:
        earlier, own = row.memory
        stack, earlier = _pushed(algo, earlier, row.step.observation, row.step.first)
        next_stack, _ = _pushed(algo, earlier, row.next_observation, row.next_step().first)
        step = row.step._replace(observation=stack)
        return row._replace(step=step, memory=own, next_observation=next_stack)

    return jax.vmap(of_row)(rollout)


def _pushed(
    algo: Algorithm, earlier: PyTree, latest: PyTree, first: Array
) -> tuple[PyTree, PyTree]:
    """The stack that ends with `latest`, and the frames of it that the next step needs."""
    count = algo.plan().history - 1
    if algo.observation_format == "tree":
        latest = jax.tree.map(lambda frame: frame[:, None], latest)

    def stacked(frames: Array, frame: Array) -> Array:
        starts = first.reshape(-1, *[1] * (frame.ndim - 1))
        frames = jnp.where(starts, jnp.concatenate([frame] * count, axis=1), frames)
        return jnp.concatenate([frames, frame], axis=1)

    stack = jax.tree.map(stacked, earlier, latest)
    return stack, jax.tree.map(lambda frames, frame: frames[:, frame.shape[1] :], stack, latest)
