"""An error in the user's code, or a full disk, keeps what was learned."""

import errno

import numpy as np
import pytest
import safetensors.numpy
from plain_envs import Ticker
from toys import Counter, Tally, assert_same_arrays, checkpoint, train

import fulltilt as ft
from fulltilt.core.errors import WorkerError


def resume(steps):
    return ft.resume("run", steps=steps, source=Counter, algo=Tally, quiet=True)


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
@pytest.mark.every(2)
def test_an_error_in_a_callback_saves_a_run_that_resumes_exactly(error):
    def callback(row):
        if row["steps"] == 12:
            raise error

    with pytest.raises(error, match="saved in run as of step 12,"):
        train(Tally(), Counter, 20, out="run", log_every=4, callback=callback)
    assert ft.load("run", algo=Tally).summary["status"] == "failed"
    resume(20)
    train(Tally(), Counter, 20, out="whole", log_every=4)
    assert_same_arrays(checkpoint("run"), checkpoint("whole"))


class Breaking(Counter):
    def step(self, action):
        if self.count == 22:
            raise ConnectionError("The simulator is gone.")
        return super().step(action)


@pytest.mark.parametrize("lag", [0, 16])
@pytest.mark.every(2)
def test_an_error_in_the_environment_saves_and_no_transition_spans_the_lost_steps(lag, capsys):
    with pytest.raises(ConnectionError, match="saved in run"):
        train(Tally(rollout_length=4), lambda: Breaking(100), 60, out="run", lag=lag, log_every=60)
    saved = ft.load("run", algo=Tally)
    steps = saved.summary["steps"]
    assert steps in (16, 20)
    assert saved.summary["updates"] == saved.policy.arrays["updates"] == steps

    data = ft.resume("run", steps=40, source=lambda: Counter(100), algo=Tally).dataset()
    assert "new ones begin" in capsys.readouterr().err
    assert data.observations[:, 0].tolist() == [*range(steps), *range(40 - steps)]
    assert np.flatnonzero(data.truncations).tolist() == [steps - 1, 39]


def test_an_error_in_an_evaluation_saves():
    with pytest.raises(ConnectionError):
        train(Tally(), Counter, 30, out="run", env=lambda: Breaking(100), eval_every=10)
    assert ft.load("run", algo=Tally).summary["steps"] == 10


@pytest.mark.parametrize("lag", [1, None])
@pytest.mark.every(2)
def test_a_worker_that_fails_for_good_saves(lag):
    class Failing(Ticker):
        steps = 0

        def step(self, action):
            self.steps += 1
            assert self.steps < 40
            return super().step(action)

    algo = Tally(num_envs=2, updates_per_step=0.5)
    if lag is None:
        algo = ft.VTrace(hidden=(4,), num_envs=2, batch_size=2, rollout_length=2)
    with pytest.raises(WorkerError, match="saved in run"):
        train(algo, Failing, 1000, out="run", workers=2, worker_restarts=0, lag=lag)
    assert 30 <= ft.load("run", algo=algo).summary["steps"] < 80


def test_a_full_disk_is_explained_and_keeps_the_last_checkpoint(monkeypatch):
    def fail(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(row):
        if row["steps"] == 10:
            patch.setattr(safetensors.numpy, "save_file", fail)

    message = r"(?s)Cannot write run.checkpoints.*No space left.*as of step 9,"
    with monkeypatch.context() as patch, pytest.raises(ft.InputError, match=message):
        train(Tally(), Counter, 20, out="run", checkpoint_seconds=0, callback=fill_the_disk)
    assert ft.load("run", algo=Tally).summary["steps"] == 9
    assert resume(20).summary["steps"] == 20


def test_a_log_that_cannot_be_flushed_is_reported_once_and_the_run_is_saved(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(row):
        if row["steps"] == 10:
            monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.flush", fail)

    with pytest.raises(ft.InputError, match=r"(?s)metrics\.csv: No space.*as of step 11,"):
        train(Tally(), Counter, 20, out="run", callback=fill_the_disk)
