import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.core.spaces import Part
from fulltilt.replay import frames
from fulltilt.replay.frames import Frames

STACK = Part((), "pixels", (4, 8, 8))


@pytest.fixture(autouse=True, scope="module")
def small_segments():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "_SEGMENT_CHUNKS", 2)
        patch.setattr(frames, "_FEWEST_SEGMENT_CHUNKS", 2)
        patch.setattr(frames, "_WRAP", 101)
        yield


def read(store, references, shape):
    images = np.zeros((*np.shape(references)[:-1], *shape), np.uint8)
    store.read(np.array(references), images)
    return images


@given(
    st.sampled_from([(4, 8, 8), (8, 8, 3), (8, 9)]),
    st.lists(st.sampled_from(["shift", "shift", "same", "reset", "save"]), min_size=1, max_size=80),
)
def test_the_last_images_read_back_whatever_came_between(shape, moves):
    rng, part = np.random.default_rng(0), Part((), "pixels", shape)
    store, images, kept = Frames(part, 2, 8), np.zeros((2, *shape), np.uint8), []
    for move in moves:
        fresh = rng.integers(256, size=images.shape, dtype=np.uint8)
        if move == "save":
            arrays, store = store.to_arrays("x"), Frames(part, 2, 8)
            store.restore(arrays, "x")
        elif move == "shift":
            images = np.concatenate([images[:, 1:], fresh[:, :1]], axis=1)
        elif move == "reset":
            images = np.stack([images[0], fresh[1]])
        kept = [*kept[-7:], (np.array([store.add(*pair) for pair in enumerate(images)]), images)]
        references, expected = zip(*kept, strict=True)
        store.drop_before(references[0])
        assert (read(store, references, shape) == expected).all()


def test_a_frame_is_stored_once_and_old_ones_are_freed():
    film = np.random.default_rng(0).integers(256, size=(1000, 1, 8, 8), dtype=np.uint8)
    store, references = Frames(STACK, 1, 8), []
    for t in range(996):
        for _ in range(2):
            references.append(np.array([store.add(0, film[t : t + 4, 0])]))
        if t > 50:
            store.drop_before(references[-100])
    assert store.to_arrays("x")["x.0.count"] == 999
    assert 50 * 64 < store.nbytes < 100 * 64
