"""Histories, next actions and excerpts, against a plain list."""

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from toys import box

from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import FromEpisodes, FromReplay
from fulltilt.core.spaces import ObservationSpec
from fulltilt.replay import sampling
from fulltilt.replay.ring import Ring, Rows

CAPACITY, DRAWS = 8, 200
SHAPES = Rows.like(ObservationSpec.of(box(1)), ActionSpec.of(box(1)), CAPACITY, 1)
ENDINGS = st.lists(st.sampled_from([False, False, True]), min_size=1, max_size=20)
add, sample = (
    jax.jit(Ring.add),
    jax.jit(lambda *given: sampling.sample(*given)[0], static_argnums=(1, 2, 3)),
)


def drawn(endings, stage, history):
    """Step t shows t, acts t and leads to t + 0.5."""
    ring = Ring.empty(SHAPES)
    for t, ended in enumerate(endings):
        value, flag = np.full((1, 1, 1), t, np.float32), np.full((1, 1), ended)
        ring = add(ring, Rows((value,), value, value[0], flag & False, flag, (value + 0.5,)))
    return jax.device_get(sample(ring, stage, history, DRAWS, jax.random.key(0)))


def episode_around(t, endings):
    held = range(len(endings))[-CAPACITY:]
    return [other for other in held if sum(endings[:other]) == sum(endings[:t])]


@example([False] * 20)
@given(ENDINGS)
@pytest.mark.fault("ring wrap")
def test_a_history_and_a_next_action_stay_within_their_episode(endings):
    batch = drawn(endings, FromReplay(None, DRAWS, 1, n_step=3, next_action=True), 4)
    for i, t in enumerate(batch.action[:, 0].astype(int)):
        episode = episode_around(t, endings)
        last = min(t + 2, episode[-1])
        before, after = ([max(end - k, episode[0]) for k in (3, 2, 1, 0)] for end in (t, last))
        assert batch.observation[0][i, :, 0].tolist() == before
        assert batch.next_observation[0][i, :, 0].tolist() == [*after[1:], last + 0.5]
        assert batch.has_next_action[i] == (last + 1 in episode)
        assert batch.next_action[i, 0] == min(last + 1, episode[-1])


@given(ENDINGS)
def test_an_excerpt_stops_at_its_episodes_end(endings):
    batch = drawn(endings, FromEpisodes(None, DRAWS, 1, length=4), 1)
    for steps, valid in zip(batch.action[..., 0].astype(int), batch.valid, strict=True):
        rest = [t for t in episode_around(steps[0], endings) if t >= steps[0]]
        assert steps[valid].tolist() == rest[:4]
