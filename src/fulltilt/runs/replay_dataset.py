"""The replay buffer of a run's checkpoint, as a dataset."""

import jax
import numpy as np

from fulltilt.core.algorithm import Algorithm, Task, step_spec
from fulltilt.core.errors import InputError
from fulltilt.data import storage
from fulltilt.data.dataset import Dataset
from fulltilt.data.raw_log import RawLog
from fulltilt.replay import images
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.replay.checkpoints import PREFIX
from fulltilt.system import trees
from fulltilt.system.files import Arrays


def to_dataset(algo: Algorithm, task: Task, arrays: Arrays) -> Dataset:
    """The transitions in a checkpoint's `arrays`: oldest first, one environment after another."""
    if not arrays.get(f"{PREFIX}.filled", 0):
        raise InputError("This run has no replay. Only off-policy runs in an environment keep one.")
    spec, (filled, envs) = task.observations, arrays[f"{PREFIX}.rows.reward"].shape
    plan, shapes = algo.plan(), ReplayBuffer.shapes(step_spec(algo, task), filled, envs)
    sequences = plan.replay_samplers[0].reads_sequences
    compressed = any(name.startswith(images.PREFIX) for name in arrays)
    stored = images.Images(spec, plan)
    rows = trees.from_arrays(
        stored.referring(shapes) if compressed else shapes, arrays, f"{PREFIX}.rows"
    )
    if sequences:
        ends = arrays[f"{PREFIX}.counts"].astype(int) * plan.rollout_length
    else:
        ends = np.full(envs, filled + arrays[f"{PREFIX}.head"])
    columns = [np.arange(max(end - filled, 0), end) % filled for end in ends]
    row, env = np.concatenate(columns), np.repeat(np.arange(envs), list(map(len, columns)))
    rows = jax.tree.map(lambda column: column[row, env], rows)
    rows.truncated[np.diff(env, append=envs) > 0] = True
    if sequences:
        # An episode that a failed worker or a resume left open shows only by the next one's start.
        rows.truncated[:-1] |= arrays[f"{PREFIX}.rows.first"][row, env][1:] & ~rows.terminated[:-1]
    if compressed:
        stored.restore(arrays)
        rows = stored.decoded(rows, lambda _, shape: storage.allocate(shape, np.uint8))
    log = RawLog(
        observations=spec.join(rows.observation),
        actions=task.actions.to_env(rows.action),
        rewards=rows.reward,
        terminations=rows.terminated,
        truncations=rows.truncated,
        next_observations=spec.join(rows.next_observation),
        infos=rows.info,
        next_infos=rows.next_info,
        observation_spec=spec,
        action_spec=task.actions,
    )
    return Dataset._of(log)
