import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.core.errors import InputError
from fulltilt.core.spaces import Part
from fulltilt.replay.segments import Segment, Spill
from fulltilt.replay.vectors import Vectors

PART, HELD = Part((), "real", (8,)), 70


def play(store, random, last, length, chance_of_an_end):
    after = random.random((length, 2, 8), np.float32)
    before = np.concatenate([last[None], after[:-1]])
    ends = random.random((length, 2)) < chance_of_an_end
    before[ends] = random.random((ends.sum(), 8), np.float32)
    return np.stack([before, after]), store.add(np.arange(2), before, after)


@given(st.lists(st.integers(1, 10), min_size=20, max_size=60), st.sampled_from([0, 0.2, 1]))
def test_what_is_held_reads_back_whatever_the_episodes_and_across_a_checkpoint(lengths, chance):
    store, random = Vectors(PART, 2, HELD + 10), np.random.default_rng(0)
    values, references = play(store, random, np.zeros((2, 8), np.float32), 1, chance)
    for turn, length in enumerate(lengths):
        if turn == 15:
            arrays, store = store.to_arrays("x"), Vectors(PART, 2, 0)
            store.restore(arrays, "x")
        new = play(store, random, values[1, -1], length, chance)
        pairs = zip((values, references), new, strict=True)
        values, references = (np.concatenate(x, axis=1)[:, -HELD:] for x in pairs)
        store.drop_before(references[0, 0])
        read = np.empty((values.size // 8, 8), np.float32)
        store.read(references.reshape(-1, 2), read)
        np.testing.assert_array_equal(read, values.reshape(-1, 8))


def test_long_episodes_take_one_vector_a_step():
    store, random, kept = Vectors(PART, 2, 2100), np.random.default_rng(0), []
    last = np.zeros((2, 8), np.float32)
    for _ in range(60):
        values, references = play(store, random, last, 100, 0.005)
        last, kept = values[1, -1], [*kept[-19:], references[0, 0]]
        store.drop_before(kept[0])
    assert 1 <= store.nbytes / (2 * 2000 * 32) < 1.12


def test_a_spilled_segment_is_on_disk_and_leaves_no_file(tmp_path):
    spill, items = Spill(str(tmp_path / "new")), [b"one", b"", bytes(9_000_000)]
    kept = [spill.keep(Segment.joining([*items, bytes([n])])) for n in range(3)]
    spill.close()
    assert [x.items() for x in kept] == [[*items, bytes([n])] for n in range(3)]
    assert not any(x.data.flags.owndata or x.data.flags.writeable for x in kept)
    assert not list((tmp_path / "new").iterdir())


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot spill replay to .*file.*spill_to"):
        Spill(str(tmp_path / "file"))
