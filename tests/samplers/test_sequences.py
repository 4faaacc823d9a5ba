"""Replay of unrolls, against a plain list of each environment's steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fulltilt.replay.sequence_buffer import Unrolls
from fulltilt.samplers.sequences import SequenceSampler

LENGTH, HELD, ENVS = 3, 2, 3


def unrolls(envs, starts):
    """Everything about a step is 1000 * environment + its number, the memory entering it too."""
    label = np.float32(1000 * envs + starts + np.arange(LENGTH)[:, None])
    flag, env = np.zeros(label.shape, bool), np.broadcast_to(envs, label.shape)
    return Unrolls(
        (label,), label, label, flag, flag, (label + 1,), label, label, flag, env=env, memory=label
    )


@pytest.mark.parametrize("burn_in", [0, 2, 3, 7])
@pytest.mark.every(2)
def test_samples_are_the_newest_unrolls_each_with_the_memory_that_entered_its_burn_in(burn_in):
    sampler = SequenceSampler(600, LENGTH, burn_in, lambda x: 1 + x.reward[0] // 1000)
    like = unrolls(np.arange(ENVS), 0)._replace(env=None, memory=None)
    shapes = jax.tree.map(lambda x: np.zeros((HELD * LENGTH + burn_in, ENVS), x.dtype), like)
    buffer = sampler.empty_buffer(shapes, jnp.zeros(ENVS), prioritised=True)
    add = jax.jit(sampler.add)
    sample = jax.jit(lambda buffer: sampler.sample(buffer, None, 600, jax.random.key(0)))
    holds = jax.jit(lambda old, new, x: new.holds(x, old.expiry(x, 0), 0))
    rng, counts, earlier = np.random.default_rng(0), np.zeros(ENVS, int), None
    for _ in range(12):
        envs, starts = rng.choice(ENVS, 4, p=[0.6, 0.3, 0.1]), []
        for env in envs:
            starts.append(counts[env] * LENGTH)
            counts[env] += 1
        buffer = add(buffer, unrolls(envs, np.array(starts)))
        batch, slots = jax.device_get(sample(buffer))
        start = batch.reward[burn_in] - 1000 * batch.env
        held = [(e, n * LENGTH) for e in range(ENVS) for n in range(counts[e])[-HELD:]]
        assert set(zip(batch.env, start, strict=True)) == set(held)
        steps = np.maximum(start + np.arange(-burn_in, LENGTH)[:, None], 0) + 1000 * batch.env
        np.testing.assert_array_equal(batch.observation[0], steps)
        np.testing.assert_array_equal(batch.next_observation[0], steps[burn_in:] + 1)
        np.testing.assert_array_equal(batch.memory, np.where(start >= burn_in, steps[0], 0))
        mass = np.bincount([env for env, _ in held], [1 + env for env, _ in held])
        np.testing.assert_allclose(np.bincount(batch.env) / 600, mass / mass.sum(), atol=0.02)
        if earlier:
            assert holds(earlier[0], buffer, earlier[1]).tolist() == [x in held for x in earlier[2]]
        earlier = (buffer, slots, list(zip(batch.env, start, strict=True)))
