import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import fulltilt as ft


def write(name="log.h5", **changes):
    """A failed episode whose flag is doubled, one that timed out, and one left open."""
    arrays = {
        "observations": np.arange(8, dtype=np.float32)[:, None],
        "actions": np.int32([0, 1, 0, 1, 0, 1, 0, 1]),
        "rewards": np.arange(8, dtype=np.float32),
        "terminals": np.float32([0, 1, 1, 0, 0, 0, 0, 0]),
        "episode_terminals": np.float32([0, 0, 1, 0, 0, 1, 0, 0]),
        "discrete_action": True,
        "version": "1.0",
        **changes,
    }
    with h5py.File(name, "w") as file:
        file.update({key: value for key, value in arrays.items() if value is not None})
    return Path(name)


def test_episodes_are_split_on_their_own_flag_whatever_the_file_is_called():
    data = ft.Dataset.load(write("LOG.DAT"))
    assert data.observations[:, 0].tolist() == [0, 1, 2, 3, 4, 6]
    assert data.terminations.tolist() == [0, 0, 1, 0, 0, 0]
    assert data.truncations.tolist() == [0, 0, 0, 0, 1, 1]
    assert data.episode_returns.tolist() == [3, 12, 13]
    assert "Ignored 1 terminal" in data.notes[0]


def test_the_oldest_layout_has_its_rewards_moved_up():
    data = ft.Dataset.load(write(version=None))
    assert data.observations[:, 0].tolist() == [0, 1, 3, 4, 6]
    assert data.next_observations[:, 0].tolist() == data.rewards.tolist() == [1, 2, 4, 5, 7]
    assert data.terminations.tolist() == [0, 1, 0, 0, 0]
    assert "moved one row" in " ".join(data.notes)


def test_the_declared_kind_of_action_wins_over_the_dtype():
    assert ft.Dataset.load(write(discrete_action=False)).action_spec.kind == "continuous"
    assert ft.Dataset.load(write(actions=np.ones((8, 1)))).action_spec.kind == "discrete"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((7, 1))}, "observations has 7 rows"),
        ({"rewards": None}, "has no 'rewards'"),
        ({"rewards": np.float32([0, 0, np.nan, 0, 0, 0, 0, 0])}, "rewards holds nan in row 2"),
        ({"actions": np.full(8, 0.5)}, "not a discrete action"),
        ({"actions": np.void(pickle.dumps([1]))}, "Store plain numbers"),
        ({"actions": h5py.ExternalLink("other.h5", "actions")}, "is a link"),
    ],
)
def test_a_malformed_file_is_refused_by_name(changes, message):
    write("other.h5")
    with pytest.raises(ft.InputError, match=f"log.h5: .*{message}"):
        ft.Dataset.load(write(**changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (lambda data: pickle.dumps({"rewards": [1]}), "not a format"),
    ],
)
@pytest.mark.fault("malformed dataset")
def test_a_broken_file_is_refused(spoil, message):
    path = write()
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ft.InputError, match=f"log.h5: .*{message}"):
        ft.Dataset.load(path)


def test_an_array_larger_than_memory_is_refused_before_it_is_read():
    with h5py.File(write(observations=None), "a") as file:
        file.create_dataset("observations", (10**12, 4), "f4", chunks=(100, 4))
    with pytest.raises(ft.InputError, match=r"needs 16\.0 TB"):
        ft.Dataset.load("log.h5")


def test_the_real_cartpole_file(real_data):
    data = ft.Dataset.load(real_data / "d3rlpy_cartpole.h5")
    assert (len(data), len(data.episode_returns)) == (99_732, 1_582)
    assert (data.terminations.sum(), data.truncations.sum()) == (1_448, 134)
    assert data.episode_returns.mean() == pytest.approx(63.1, abs=0.05)


def test_the_real_pendulum_file(real_data):
    data = ft.Dataset.load(real_data / "d3rlpy_pendulum.h5")
    assert (len(data), data.truncations.sum(), data.terminations.sum()) == (99_000, 500, 0)
    assert data.episode_returns.mean() == pytest.approx(-180.48, abs=0.005)
    assert np.ravel(data.action_spec.bounds) == pytest.approx([-2, 2], abs=1e-3)


@pytest.mark.parametrize("kind", ["external", "virtual"])
def test_an_array_whose_data_is_in_another_file_is_refused(kind):
    write("other.h5")
    with h5py.File(write(rewards=None), "a") as file:
        if kind == "external":
            file.create_dataset("rewards", (8,), "f4", external=[("other.h5", 0, 32)])
        else:
            layout = h5py.VirtualLayout((8,), "f4")
            layout[:] = h5py.VirtualSource("other.h5", "rewards", (8,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(ft.InputError, match="'rewards' is a link"):
        ft.Dataset.load("log.h5")
