"""Streaming, validation and fine-tuning."""

from pathlib import Path

import numpy as np
import pytest
from toys import Bandit, Tally, assert_same_arrays, box, checkpoint, small, train

import fulltilt as ft
from fulltilt.data import storage
from fulltilt.engine import dataset_buffer

RNG = np.random.default_rng(0)
NOISE = {
    "observations": RNG.normal(size=(200, 3)),
    "actions": RNG.uniform(-2, 2, (200, 1)),
    "rewards": RNG.normal(size=200),
    "terminations": np.arange(1, 201) % 10 == 0,
}


@pytest.mark.parametrize(
    "algo", [small("rebrac", history=2, n_step=3), small("dt")], ids=["rebrac", "dt"]
)
@pytest.mark.every(4)
def test_streaming_from_disk_gives_the_same_batches(algo, monkeypatch, capsys):
    train(algo, ft.Dataset.from_arrays(**NOISE), 150, out="resident")
    monkeypatch.setattr(storage, "fits_in_memory", lambda size: False)
    data = ft.Dataset.from_arrays(**NOISE)
    train(algo, data, 70, out="streamed", quiet=False)
    assert "streamed loop" in capsys.readouterr().err
    assert 70 % dataset_buffer._CHUNK_UPDATES
    ft.resume("streamed", steps=150, source=data, quiet=True)
    resident, streamed = ft.load("resident").policy.arrays, ft.load("streamed").policy.arrays
    for name in resident:
        np.testing.assert_allclose(streamed[name], resident[name], atol=1e-5)


def test_a_split_holds_out_whole_episodes():
    data = ft.Dataset.from_arrays(**NOISE)
    rest, held = data.split(0.25)
    assert (len(rest), len(held)) == (150, 50)
    assert sorted([*rest.episode_returns, *held.episode_returns]) == sorted(data.episode_returns)


def test_validation_stops_a_run_that_learns_noise_by_heart():
    rows, algo = [], ft.BC(hidden=(64, 64), batch_size=64, learning_rate=1e-2)
    options = {"validation": 0.25, "patience": 3, "eval_every": 100, "callback": rows.append}
    run = train(algo, ft.Dataset.from_arrays(**NOISE), 5000, out="run", **options)
    summary = run.summary
    assert summary["status"] == "stopped improving"
    assert summary["steps"] == summary["best_validation_steps"] + 300
    assert (
        rows[-1]["cloning_loss"] < summary["best_validation"] < rows[-1]["validation_cloning_loss"]
    )
    assert ft.load("run").best().policy(np.ones(3)) != run.policy(np.ones(3))


@pytest.mark.parametrize(("share", "reward"), [(0.5, 5.5), (0, 1)])
def test_fine_tuning_goes_on_from_the_state_and_mixes_each_batch(share, reward):
    env, rows = Bandit(box(1, -2, 2), lambda *_: 1.0, box(3)), []
    first = train(Tally(), ft.Dataset.from_arrays(**NOISE | {"rewards": np.full(200, 10)}), 30)
    run = train(Tally(), env, 20, start_from=first, offline_share=share, callback=rows.append)
    assert {row["reward"] for row in rows} == {reward}
    assert run.policy.arrays["updates"] == 50


@pytest.mark.parametrize("twin", [True, False])
@pytest.mark.every(4)
def test_a_fine_tuned_run_keeps_its_scalers_and_resumes_exactly(twin):
    np.savez("log.npz", **NOISE)
    algo = small("calql")
    first = train(algo, "log.npz", 10, out="first")
    train(algo, "Pendulum-v1", 80, start_from="first", out="whole", twin=twin)
    train(algo, "Pendulum-v1", 50, start_from="first", out="cut", twin=twin)
    run = ft.resume("cut", steps=80, quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert (run.policy.arrays["scaler.mean"] == first.policy.arrays["scaler.mean"]).all()


@pytest.mark.every(4)
def test_fine_tuning_refuses_what_does_not_fit():
    np.savez("log.npz", **NOISE)
    train(small("iql"), "log.npz", 1, out="first")
    for algo, env, message in [
        (small("sac"), "Pendulum-v1", "Use the same algorithm"),
        (small("iql", hidden=(5,)), "Pendulum-v1", "other shapes"),
        (small("iql"), "MountainCarContinuous-v0", "Use an environment like"),
    ]:
        with pytest.raises(ft.InputError, match=message):
            train(algo, env, 1, start_from="first")
    Path("log.npz").unlink()
    with pytest.raises(ft.InputError, match="--offline-data"):
        train(small("iql"), "Pendulum-v1", 1, start_from="first")
