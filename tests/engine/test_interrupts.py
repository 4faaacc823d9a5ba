import os
import signal

import psutil
import pytest
import safetensors.numpy
from plain_envs import Ticker
from toys import Counter, Tally, train

import fulltilt as ft
from fulltilt.core.errors import Interrupted


def signal_during_saves(monkeypatch, times):
    save = safetensors.numpy.save_file

    def interrupted_save(arrays, path, metadata):
        if "step-000000000010" in path.name:
            for _ in range(times):
                os.kill(os.getpid(), signal.SIGTERM)
        save(arrays, path, metadata)

    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted_save)


@pytest.mark.parametrize(
    ("times", "raised", "steps"), [(1, Interrupted, (10, 11)), (2, KeyboardInterrupt, (9,))]
)
@pytest.mark.fault("signals")
def test_one_signal_lets_a_save_finish_and_a_second_stops_at_once(
    times, raised, steps, monkeypatch
):
    handler = signal.getsignal(signal.SIGTERM)
    signal_during_saves(monkeypatch, times)
    with pytest.raises(KeyboardInterrupt) as caught:
        train(Tally(), Counter, 100, out="run", checkpoint_seconds=0)
    assert caught.type is raised
    assert ft.load("run", algo=Tally()).summary["steps"] in steps
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.fault("signals")
def test_a_signal_during_a_save_leaves_no_worker_behind(monkeypatch):
    before = psutil.Process().children(recursive=True)
    signal_during_saves(monkeypatch, 1)
    with pytest.raises(Interrupted):
        train(
            Tally(num_envs=2), Ticker, 100, out="run", checkpoint_seconds=0, log_every=2, workers=2
        )
    assert ft.load("run", algo=Tally).summary["steps"] in (10, 12)
    assert psutil.Process().children(recursive=True) == before
