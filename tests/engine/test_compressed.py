"""The replay of images on the host."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from toys import assert_same_arrays, checkpoint, make_loop, small, train

import fulltilt as ft
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.step_spec import Steps
from fulltilt.engine.loops import host_frames
from fulltilt.replay import frames, observations
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.system import target


class Film(gym.Env):
    """Stacks of four frames, each labelled by its episode and step. Episodes last 1 to 9 steps."""

    observation_space = spaces.Dict(
        stack=spaces.Box(0, 255, (4, 8, 8), np.uint8), step=spaces.Discrete(10)
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.label = self.np_random.integers(1, 10), self.np_random.integers(1, 256)
        self.time, self.stack = -1, np.zeros((4, 8, 8), np.uint8)
        return self.step(0)[0], {}

    def step(self, action):
        self.time += 1
        self.stack = np.roll(self.stack, -1, axis=0)
        self.stack[-1], self.stack[-1, 0] = self.label, 20 * self.time + action
        over, seen = self.time == self.length, {"stack": self.stack, "step": self.time}
        return seen, float(action), over and self.label % 2, over, {}


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(frames, "_SEGMENT_CHUNKS", 2)
    monkeypatch.setattr(frames, "_FEWEST_SEGMENT_CHUNKS", 2)
    monkeypatch.setattr(observations, "_FOR_SEQUENCES", (5, 0.05))


@pytest.mark.parametrize(
    "algo",
    [
        small("rainbow", num_envs=2, updates_per_step=0.5, buffer_size=46, history=2),
        small("r2d2", num_envs=2, buffer_size=46, burn_in=5),
    ],
    ids=["transitions", "unrolls"],
)
@pytest.mark.every(16)
@pytest.mark.parametrize("single_frames", [False, True])
def test_compressed_and_raw_replay_give_the_same_batches(algo, single_frames, monkeypatch):
    raw = train(algo, Film, 300, lag=0, compress=False)
    # Film's short episodes also overflow the room that is first set aside for frames.
    monkeypatch.setenv(target.EMULATION, str(int(single_frames)))
    packed = train(algo, Film, 300, lag=0, compress=True)
    for name, weights in raw.policy.arrays.items():
        np.testing.assert_allclose(packed.policy.arrays[name], weights, atol=1e-5)
    assert packed.dataset().checksum() == raw.dataset().checksum()


@pytest.mark.every(4)
def test_a_resumed_run_equals_an_unbroken_one_and_saves_old_frames_once():
    algo = small("rainbow", num_envs=2, updates_per_step=1, buffer_size=100)
    train(algo, Film, 400, lag=10, out="whole")
    written = {}

    def note_files(row):
        for path in Path("cut/checkpoints").glob("sealed*"):
            assert written.setdefault(path.name, path.stat().st_mtime_ns) == path.stat().st_mtime_ns
        return row["steps"] == 182

    train(
        algo, Film, 400, lag=10, out="cut", log_every=14, checkpoint_seconds=0, callback=note_files
    )
    ft.resume("cut", source=Film, quiet=True, callback=note_files)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert 4 < len(list(Path("cut/checkpoints").glob("sealed*"))) < len(written) / 2


class Numbers(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Film())
        self.observation_space = spaces.Box(0, 1, (64,), np.float32)

    def observation(self, seen):
        return (seen["stack"][-1].ravel() / 255).astype(np.float32)


@pytest.mark.parametrize(
    "algo",
    [
        small("dqn", num_envs=2, updates_per_step=0.5, buffer_size=1000, history=2, n_step=3),
        small("r2d2", num_envs=2, buffer_size=1000, burn_in=5),
    ],
    ids=["transitions", "unrolls"],
)
@pytest.mark.every(6)
def test_vectors_that_are_stored_once_give_the_same_run_in_less_memory(algo):
    twice = train(algo, Numbers, 3000, lag=0, compress=False)
    options = {"lag": 0, "compress": True, "callback": lambda row: row["steps"] > 1500}
    train(algo, Numbers, 3000, out="run", **options)
    once = ft.resume("run", source=Numbers, quiet=True)
    for name, weights in twice.policy.arrays.items():
        np.testing.assert_allclose(once.policy.arrays[name], weights, atol=1e-4)
    assert once.dataset().checksum() == twice.dataset().checksum()
    # Episodes of five steps take six vectors.
    assert once.summary["replay_bytes"] < 0.72 * twice.summary["replay_bytes"]


def test_vectors_leave_the_device_unasked_only_if_that_saves_much():
    plan = ft.SAC().plan()
    humanoid, cheetah = (ObservationSpec.of(spaces.Box(0, 1, (n,))) for n in (348, 17))
    assert host_frames.is_chosen(None, plan, humanoid)
    assert not host_frames.is_chosen(None, plan, cheetah)
    assert not host_frames.is_chosen(False, plan, humanoid)


@pytest.mark.every(4)
def test_frames_on_disk_give_the_same_run_and_resume(tmp_path):
    algo = small("rainbow", num_envs=2, updates_per_step=1, buffer_size=100)
    train(algo, Film, 400, lag=10, out="memory")
    mapped = []

    def callback(row):
        mapped.extend(area.path for area in psutil.Process().memory_maps())
        return row["steps"] == 200

    train(
        algo,
        Film,
        400,
        lag=10,
        out="disk",
        spill_to=tmp_path / "spill",
        log_every=200,
        callback=callback,
    )
    ft.resume("disk", source=Film, quiet=True)
    assert any(path.startswith(str(tmp_path / "spill")) for path in mapped)
    assert_same_arrays(checkpoint("memory"), checkpoint("disk"))
    assert ft.load("disk").dataset().checksum() == ft.load("memory").dataset().checksum()


def test_only_bytes_cross_to_the_learner_in_rounds_of_bounded_size():
    loop = make_loop(small("rainbow", batch_size=512, updates_per_step=1), Film, lag=10_000)
    assert loop.input_shapes.observation[0].dtype == np.uint8
    assert 2 * loop.input_shapes.observation[0].size < 32e6
    loop.advance(25)
    assert loop.is_finite()


def test_a_slot_that_was_written_again_keeps_its_priority():
    # At tick 9 the third row is the next to be written, and the first the one after.
    buffer, slots = (
        ReplayBuffer(Steps((), None, np.zeros((3, 1)), None, None, ()), 2, 3),
        np.array([2, 0]),
    )
    assert buffer.holds(slots, buffer.expiry(slots, 9), 10).tolist() == [False, True]


@pytest.mark.parametrize("name", ["dqn", "ppo"])
@pytest.mark.every(2)
def test_other_algorithms_take_images_through_convolutions(name):
    run = train(small(name), Film, 48)
    assert any("torso" in array for array in run.policy.arrays)
    assert len(ft.evaluate(run, Film, episodes=2).returns) == 2


def test_each_frame_is_read_once_and_stacked_into_the_same_images():
    part, env = ObservationSpec.of(Film.observation_space).parts[0], Film()
    store, references, stacks = frames.Frames(part, envs=2, chunk_frames=3), [], []
    for number in range(14):
        seen, over = env.reset(seed=number)[0], False
        while not over:
            references.append(store.add(number % 2, seen["stack"]))
            stacks.append(seen["stack"].copy())
            seen, *_, over, _ = env.step(1)
    chosen = np.random.default_rng(0).integers(len(stacks), size=200)
    # A reference of zeros is padding.
    rows, reads = store.locate(np.array([*np.array(references)[chosen], (0, 0)], np.uint32))
    for _ in range(40):
        store.add(0, np.random.default_rng(_).integers(256, size=part.shape, dtype=np.uint8))
    out = np.zeros((sum(len(read.rows) for read in reads), 64), np.uint8)
    frames.decode(reads, out)
    np.testing.assert_array_equal(out[rows[:-1]].reshape(-1, 4, 8, 8), np.array(stacks)[chosen])
    assert len(out) <= len(stacks) + 3 * 14
