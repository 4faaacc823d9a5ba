"""Finding which of its declared `info` keys an algorithm's actions depend on.

An algorithm may declare a key only for learning, such as a cost or a privileged state. Its trained
policy then acts without that key.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from fulltilt.core import frame_stack
from fulltilt.core.algorithm import Algorithm, Task, step_spec
from fulltilt.core.experience import TimeStep
from fulltilt.core.step_spec import InfoPart


def info_read_by_act(algo: Algorithm, task: Task) -> tuple[InfoPart, ...]:
    """The keys on which the action or the next memory depends, when `act` does not explore.

    A task's action mask is always among them.
    """
    spec = step_spec(algo, task)
    if all(part is spec.mask for part in spec.info):
        return spec.info
    observation, info = spec.separate(spec.empty_parts(1))

    def act(info: dict[str, jax.Array], policy: PyTree) -> tuple[jax.Array, PyTree]:
        step = TimeStep(
            observation=spec.decode(tuple(map(jnp.asarray, observation))),
            last_action=jnp.asarray(task.actions.empty(1)),
            last_reward=jnp.zeros(1),
            first=jnp.ones(1, bool),
            env_index=jnp.zeros(1, np.int32),
            elapsed=jnp.zeros(1),
            info=info,
        )
        memory = frame_stack.init_memory(algo, task, 1)
        action, memory, _ = frame_stack.act(algo, policy, memory, step, jax.random.key(0), False)
        return action, memory

    policy = jax.eval_shape(lambda: algo.policy(algo.init(jax.random.key(0), task)))
    # `jit` drops the arguments that no output depends on, and gives those no sharding.
    (shardings, _), _ = jax.jit(act).lower(info, policy).compile().input_shardings
    return tuple(part for part in spec.info if part is spec.mask or shardings[part.key] is not None)
