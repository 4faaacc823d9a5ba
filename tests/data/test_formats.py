import base64
import json
import pickle
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import fulltilt as ft
from fulltilt.data import storage

# Two episodes with their final observations. The first terminates, and the second is cut short.
SEEN = [np.float32([[0], [1], [2]]), np.float32([[10], [11], [12], [13]])]
ACTIONS = [np.float32([[0.5], [-0.5]]), np.float32([[0.25], [0.75], [-1]])]
REWARDS = [np.float32([1, 2]), np.float32([3, 4, 5])]
FLAT = {
    "observations": np.concatenate([x[:-1] for x in SEEN]),
    "next_observations": np.concatenate([x[1:] for x in SEEN]),
    "actions": np.concatenate(ACTIONS),
    "rewards": np.concatenate(REWARDS),
    "terminals": np.arange(5) == 1,
    "timeouts": np.arange(5) == 4,
}


def assert_whole(data, name):
    assert data.format == name
    for field in ("observations", "next_observations", "actions", "rewards"):
        assert getattr(data, field).tolist() == FLAT[field].tolist()
    assert (data.terminations == FLAT["terminals"]).all()
    assert (data.truncations == FLAT["timeouts"]).all()


def from_hdf5(arrays, **reading):
    with h5py.File("log", "w") as file:
        file.update(arrays)
    return ft.Dataset.load("log", **reading)


def from_npz(arrays, **reading):
    np.savez_compressed("log.npz", **arrays)
    return ft.Dataset.load("log.npz", **reading)


def less(*names):
    return {name: array for name, array in FLAT.items() if name not in names}


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_d4rl():
    data = from_hdf5(FLAT | {"infos/action_log_probs": -FLAT["rewards"], "metadata/x": 1})
    assert_whole(data, "D4RL")
    assert data.log_probabilities.tolist() == [-1, -2, -3, -4, -5]


def test_a_reset_that_no_flag_marks_is_found_or_can_be_named():
    never = {"terminals": np.zeros(5)}
    assert from_hdf5(less("timeouts") | never).episode_returns.tolist() == [3, 12]
    data = from_hdf5(less("timeouts", "next_observations") | never, time_limit=2)
    assert data.next_observations.tolist() == [[1], [11]]


def test_d3rlpy_v2_counts_its_episodes_upward():
    arrays = {"columns": [b"observations"], "num_episodes": 12, "version": b"2.1"}
    for i in range(12):
        arrays |= {
            f"observations_{i}": np.float32([[i], [i + 0.5]]),
            f"actions_{i}": np.int32([[0], [2]]),
            f"rewards_{i}": np.float32([[i], [1]]),
            f"terminated_{i}": i == 0,
        }
    data = from_hdf5(arrays)
    assert (data.format, data.action_spec.counts) == ("d3rlpy v2", (3,))
    assert data.observations[:, 0].tolist() == [0, 0.5, *range(1, 12)]
    assert data.episode_returns.tolist() == list(range(1, 13))


@pytest.mark.fault("malformed dataset")
def test_an_episode_that_is_one_observation_short_is_refused_by_its_number():
    arrays = {"columns": [b"observations"], "num_episodes": 2}
    for i, seen in enumerate((SEEN[0][:-1], SEEN[1][:-2])):
        episode = {
            "observations": seen,
            "actions": ACTIONS[i],
            "rewards": REWARDS[i],
            "terminated": 0,
        }
        arrays |= {f"{name}_{i}": array for name, array in episode.items()}
    with pytest.raises(ft.InputError, match="log: episode 1 has 3 rewards"):
        from_hdf5(arrays)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.create_group("observations"), "empty Dict"),
        (lambda file: file.create_dataset("observations", (10**8,), "f4"), "stores only 0.0 kB"),
    ],
)
def test_observations_that_hold_nothing_are_refused(spoil, message):
    with h5py.File("log", "w") as file:
        file.update(less("observations"))
        spoil(file)
    with pytest.raises(ft.InputError, match=message):
        ft.Dataset.load("log")


def test_npz_flat_with_final_rows_and_padded():
    assert_whole(from_npz(FLAT), "npz")
    assert_whole(from_npz(less("next_observations") | {"observations": np.vstack(SEEN)}), "npz")

    def padded(arrays, length):
        return np.stack([np.resize(x, (length, *x.shape[1:])) for x in arrays])

    columns = {"obs": padded(SEEN, 4), "act": padded(ACTIONS, 3), "rew": padded(REWARDS, 3)}
    columns["terminated"] = np.array([[0, 1, 0], [0, 0, 0]])
    assert_whole(from_npz(columns | {"lengths": np.array([2, 3])}), "npz")
    assert_whole(from_npz(columns, layout="episodes"), "npz")
    with pytest.raises(ft.InputError, match=r"\(episode, step\) or \(step, environment\)"):
        from_npz(columns)


def test_npz_from_several_environments():
    seen = np.arange(6.0).reshape(3, 2, 1)
    data = from_npz({"obs": seen, "actions": seen, "rewards": seen[..., 0]}, layout="environments")
    assert data.observations[:, 0].tolist() == [0, 2, 1, 3]
    assert data.next_observations[:, 0].tolist() == [2, 4, 3, 5]


@pytest.mark.fault("unsafe loading")
def test_npz_objects_are_never_unpickled():
    with pytest.raises(ft.InputError, match="never unpickled"):
        from_npz(FLAT | {"observations": np.array([Trap()] * 5)})
    assert not Path("unpickled").exists()


def save_with_minari(seen, observation_space, infos=(None, None), **style):
    episodes = [
        EpisodeBuffer(
            id=i,
            infos=infos[i],
            observations=seen[i],
            actions=ACTIONS[i],
            rewards=list(REWARDS[i]),
            terminations=[i == 0 and t == 1 for t in range(2 + i)],
            truncations=[t == 2 for t in range(2 + i)],
        )
        for i in range(2)
    ]
    minari.create_dataset_from_buffers(
        "own/log-v0",
        episodes,
        observation_space=observation_space,
        action_space=spaces.Box(-2, 2, (1,)),
        **style,
    )
    return ft.Dataset.load("own/log-v0")


@pytest.fixture
def minari_home(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("minari_home")
@pytest.mark.parametrize("style", ["hdf5", "arrow", "parquet"])
class TestWhatMinariWrites:
    def test_vectors(self, style):
        data = save_with_minari(SEEN, spaces.Box(-99, 99, (1,)), data_format=style)
        assert_whole(data, "Minari")
        assert data.action_spec.high == (2,)

    @pytest.mark.parametrize("form", [list, np.float32, lambda x: np.array(x)[:, None]])
    def test_logged_probabilities_follow_the_reset(self, style, form):
        logged = ([0.0, -1, -2], [0.0, -3, -4, -5])
        infos = [{"action_log_prob": form(x), "other": np.ones(len(x))} for x in logged]
        data = save_with_minari(SEEN, spaces.Box(-99, 99, (1,)), infos, data_format=style)
        assert_whole(data, "Minari")
        assert data.log_probabilities.tolist() == [-1, -2, -3, -4, -5]

    def test_probabilities_that_an_episode_lacks_are_left_out_with_a_note(self, style):
        infos = [{"action_log_prob": [0.0, -1, -2]}, {"other": np.ones(4)}]
        data = save_with_minari(SEEN, spaces.Box(-99, 99, (1,)), infos, data_format=style)
        assert data.log_probabilities is None
        assert "Left out the logged probabilities" in data.notes[0]

    def test_nested_spaces_and_jpeg(self, style):
        space = spaces.Dict(
            picture=spaces.Box(0, 255, (32, 40, 3), np.uint8),
            rest=spaces.Tuple([spaces.Discrete(20), spaces.Box(-99, 99, (1,))]),
        )
        grey = np.ones((32, 40, 3), np.uint8)
        seen = [
            {"picture": np.uint8(10 * x[..., None, None]) * grey, "rest": (np.int64(x[:, 0]), x)}
            for x in SEEN
        ]
        after = save_with_minari(seen, space, data_format=style).next_observations
        assert after["rest"][0].tolist() == after["rest"][1][:, 0].tolist() == [1, 2, 11, 12, 13]
        assert after["picture"].mean((1, 2, 3)) == pytest.approx(10 * after["rest"][0], abs=1)


@pytest.mark.usefixtures("minari_home")
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_minari_loads_what_collect_records_and_it_plays_again(env_id):
    data = ft.collect("random", env_id, steps=250, out="minari/played-v0")
    theirs = minari.load_dataset("played-v0")
    assert (theirs.total_steps, theirs.total_episodes) == (250, len(data.episode_returns))
    assert theirs.observation_space == gym.make(env_id).observation_space
    env, episode = theirs.recover_environment(), theirs[1]
    env.reset(seed=int(next(iter(theirs.storage.get_episode_metadata([1])))["seed"]))
    rewards = [env.step(action)[1] for action in episode.actions]
    assert rewards == pytest.approx(episode.rewards)
    assert sum(rewards) == pytest.approx(data.episode_returns[1])
    with pytest.raises(ft.InputError, match="would be overwritten"):
        ft.collect("random", env_id, out="minari/played-v0")


def packed(value, protocol=5):
    frame = pa.compress(pickle.dumps(value, protocol), "lz4", asbytes=True)
    return base64.b64encode(frame).decode()


def rllib_batch(rows, pack):
    return {
        "type": "SampleBatch",
        "eps_id": [7, 7, 8, 8, 8][rows],
        "obs": pack(FLAT["observations"][rows]),
        "new_obs": pack(FLAT["next_observations"][rows]),
        "actions": FLAT["actions"][rows].tolist(),
        "rewards": FLAT["rewards"][rows].tolist(),
        "seq_lens": [1],
        "vf_preds": FLAT["rewards"][rows].tolist(),
        "terminateds": FLAT["terminals"][rows].tolist(),
    }


@pytest.mark.parametrize("pack", [np.ndarray.tolist, packed, lambda x: packed(x, 4)])
def test_rllib_batches_over_several_files(pack):
    batches = [rllib_batch(rows, pack) for rows in (slice(3), slice(3, 5))]
    for folder in ("json", "parquet"):
        Path(folder).mkdir()
    for number, batch in enumerate(batches):
        one_policy = {"type": "MultiAgentBatch", "policy_batches": {"default": batch}}
        Path(f"json/output-{number}.json").write_text(json.dumps(one_policy if number else batch))
        pq.write_table(pa.Table.from_pylist([batch]), f"parquet/{number}.parquet")
    assert_whole(ft.Dataset.load("json"), "RLlib JSON")
    assert_whole(ft.Dataset.load("parquet"), "RLlib Parquet")


def test_rllib_columns_are_never_unpickled():
    Path("log").write_text(json.dumps(rllib_batch(slice(5), lambda _: packed(Trap()))))
    with pytest.raises(ft.InputError, match="nothing is ever unpickled"):
        ft.Dataset.load("log")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("read", [from_hdf5, from_npz])
def test_arrays_too_large_for_memory_go_to_disk(read, monkeypatch):
    monkeypatch.setattr(storage, "fits_in_memory", lambda size: False)
    data = read(FLAT)
    assert storage.on_disk(data.observations)
    assert_whole(data, data.format)


@pytest.mark.parametrize(
    ("name", "episodes", "terminated", "transitions", "mean_return"),
    [
        ("minari_door_human-v2", 25, 0, 6729, 802.8),
        ("coach_acrobot.csv", 30, 17, 9804, -326.2),
        ("rllib_cartpole.jsonl", 21, 1, 4137, 197.0),
    ],
)
def test_real_files(real_data, name, episodes, terminated, transitions, mean_return):
    found = ft.inspect(real_data / name)
    assert (found.episodes, found.terminated, found.transitions) == (
        episodes,
        terminated,
        transitions,
    )
    assert found.mean_return == pytest.approx(mean_return, abs=0.05)
    assert found.has_probabilities == (found.action_kind == "discrete")
