"""Frame stacks, next actions and episode windows, against a plain list."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from toys import box

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.samplers.episodes import EpisodeSampler
from fulltilt.samplers.transitions import TransitionSampler

CAPACITY, DRAWS = 8, 200
SPEC = StepSpec(ObservationSpec.of(box(1)), ActionSpec.of(box(1)))
SHAPES = ReplayBuffer.shapes(SPEC, CAPACITY, 1)
ENDINGS = st.lists(st.sampled_from([False, False, True]), min_size=1, max_size=20)
add = jax.jit(ReplayBuffer.add)


@functools.partial(jax.jit, static_argnums=(1, 2))
def sample(buffer, sampler, history):
    spec = dataclasses.replace(SPEC, history=history)
    return sampler.sample(buffer, spec, DRAWS, jax.random.key(0))[0]


def drawn(endings, sampler, history):
    """Step t shows t, acts t and leads to t + 0.5."""
    buffer = ReplayBuffer.empty(SHAPES)
    for t, ended in enumerate(endings):
        value, flag = np.full((1, 1, 1), t, np.float32), np.full((1, 1), ended)
        buffer = add(buffer, Steps((value,), value, value[0], flag & False, flag, (value + 0.5,)))
    return jax.device_get(sample(buffer, sampler, history))


def episode_around(t, endings):
    held = range(len(endings))[-CAPACITY:]
    return [other for other in held if sum(endings[:other]) == sum(endings[:t])]


@example([False] * 20)
@given(ENDINGS)
@pytest.mark.fault("ring wrap")
def test_a_history_and_a_next_action_stay_within_their_episode(endings):
    batch = drawn(endings, TransitionSampler(DRAWS, 1, n_step=3, next_action=True), 4)
    for i, t in enumerate(batch.action[:, 0].astype(int)):
        episode = episode_around(t, endings)
        last = min(t + 2, episode[-1])
        before, after = ([max(end - k, episode[0]) for k in (3, 2, 1, 0)] for end in (t, last))
        assert batch.observation[0][i, :, 0].tolist() == before
        assert batch.next_observation[0][i, :, 0].tolist() == [*after[1:], last + 0.5]
        assert batch.has_next_action[i] == (last + 1 in episode)
        assert batch.next_action[i, 0] == min(last + 1, episode[-1])


@given(ENDINGS)
def test_a_window_stops_at_its_episodes_end(endings):
    batch = drawn(endings, EpisodeSampler(DRAWS, length=4), 1)
    for steps, valid in zip(batch.action[..., 0].astype(int), batch.valid, strict=True):
        rest = [t for t in episode_around(steps[0], endings) if t >= steps[0]]
        assert steps[valid].tolist() == rest[:4]


def test_a_dataset_gives_windows_their_time_and_return_to_go():
    ended = np.array([False, True, True, False, False, True])
    steps = Steps((), None, np.ones(6, np.float32), ended, ended & False, ())
    steps = EpisodeSampler(1, length=2, gamma=0.5).with_dataset_columns(steps)
    assert steps.time.tolist() == [0, 1, 0, 0, 1, 2]
    assert steps.return_to_go.tolist() == [1.5, 1, 1, 1.75, 1.5, 1]
