import contextlib
import errno
import io
import os
import signal

import psutil
import pytest
import safetensors.numpy
from plain_envs import Ticker
from toys import Counter, Tally, train

import fulltilt as ft
from fulltilt.core.errors import Interrupted
from fulltilt.runs import progress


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


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN])
@pytest.mark.fault("signals")
def test_hangups_save_the_run_however_many_come_but_not_under_nohup(handler):
    def hang_up(row):
        for _ in range(3 * (row["steps"] == 10)):
            os.kill(os.getpid(), signal.SIGHUP)

    ignored, before = handler == signal.SIG_IGN, signal.signal(signal.SIGHUP, handler)
    try:
        with contextlib.nullcontext() if ignored else pytest.raises(Interrupted):
            train(Tally(), Counter, 20, out="run", callback=hang_up)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert ft.load("run", algo=Tally).summary["steps"] == (20 if ignored else 10)


def test_a_closed_pipe_stops_the_run_and_saves_it(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)

    def stop_reading(row):
        if row["steps"] == 10:
            os.close(reading)

    with (
        os.fdopen(writing, "w") as pipe,
        contextlib.redirect_stderr(pipe),
        pytest.raises(Interrupted),
    ):
        train(Tally(), Counter, 20, out="run", callback=stop_reading, quiet=False)
    summary = ft.load("run", algo=Tally).summary
    assert (summary["status"], summary["steps"]) == ("interrupted", 10)


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_lost_terminal_or_a_full_log_does_not_stop_the_run(number):
    class Lost(io.StringIO):
        def write(self, text):
            raise OSError(number, os.strerror(number))

        def isatty(self):
            return number == errno.EIO

    with contextlib.redirect_stderr(Lost()):
        assert train(Tally(), Counter, 10, quiet=False).summary["status"] == "finished"
