import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import box

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.samplers.transitions import TransitionSampler

CAPACITY, ENVS, N_STEP, GAMMA = 8, 2, 3, 0.5
SPEC = StepSpec(ObservationSpec.of(box(1)), ActionSpec.of(box(1)))
SHAPES = ReplayBuffer.shapes(SPEC, CAPACITY, ENVS)
add = jax.jit(ReplayBuffer.add)
SAMPLER = TransitionSampler(1600, GAMMA, n_step=N_STEP)
sample = jax.jit(lambda buffer: SAMPLER.sample(buffer, SPEC, 1600, jax.random.key(0))[0])


def filled(endings, chunk):
    """Step t of environment e is numbered 100 * e + t + 1, in every field."""
    number = np.float32(np.arange(1, len(endings) + 1)[:, None] + 100 * np.arange(ENVS))
    column = number[..., None]
    rows = Steps((column,), column, number, endings % 2 == 1, endings >= 2, (column + 0.5,))
    buffer = ReplayBuffer.empty(SHAPES)
    for start in range(0, len(endings), chunk):
        buffer = add(buffer, jax.tree.map(lambda x, start=start: x[start : start + chunk], rows))
    return buffer


def reference(endings):
    expected = set()
    for env, first in itertools.product(range(ENVS), range(len(endings))[-CAPACITY:]):
        total, discount = 0.0, 1.0
        for t in range(first, min(first + N_STEP, len(endings))):
            total += discount * (100 * env + t + 1)
            discount *= 0 if endings[t, env] % 2 else GAMMA
            if endings[t, env]:
                break
        number = 100 * env + first + 1
        expected.add((number, number, total, discount, 100 * env + t + 1.5))
    return expected


def drawn(buffer):
    return np.column_stack([leaf.reshape(1600, -1) for leaf in jax.tree.leaves(sample(buffer))])


# 1 is terminated, 2 is truncated and 3 is both.
ENDINGS = st.lists(
    st.tuples(*[st.sampled_from([0, 0, 0, 1, 2, 3])] * ENVS), min_size=1, max_size=30
)


@given(ENDINGS, st.sampled_from([1, 3, CAPACITY]))
def test_the_samples_are_exactly_those_of_a_plain_list(endings, chunk):
    endings = np.array(endings)
    assert set(map(tuple, drawn(filled(endings, chunk)).tolist())) == reference(endings)


def test_sampling_is_uniform_after_the_buffer_wraps():
    _, counts = np.unique(drawn(filled(np.zeros((20, ENVS)), 1))[:, 0], return_counts=True)
    assert counts == pytest.approx([100] * 16, abs=40)


@pytest.mark.parametrize("steps", [3, CAPACITY])
def test_a_cut_marks_the_newest_row(steps):
    truncated = filled(np.zeros((steps, ENVS)), 1).cut().rows.truncated
    assert np.argwhere(truncated).tolist() == [[steps - 1, 0], [steps - 1, 1]]
