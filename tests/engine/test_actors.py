"""Whole runs with workers."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from threading import Timer

import numpy as np
import psutil
import pytest
from auditing import Auditor, assert_all_end
from plain_envs import Faulty, Ticker
from toys import assert_same_arrays, checkpoint, make_loop, small, train

import fulltilt as ft
from fulltilt.envs.environment import Environment
from fulltilt.runs.options import Options
from fulltilt.training.autotune import worker_count


@pytest.mark.parametrize(
    "options", [{"workers": 3}, {"workers": 0}], ids=["actors", "in-one-process"]
)
def test_every_step_is_learned_from_once_and_environments_never_mix(options):
    rows, source = [], functools.partial(Ticker, 0.002 * options["workers"])
    found = train(Auditor(), source, 800, callback=rows.append, **options).policy.arrays
    assert not found["wrong"].any()
    assert not found["gaps"].any()
    assert found["unrolls"].sum() == 200
    assert found["unrolls"].min() > 10
    assert ("policy_lag" in rows[-1]) == bool(options["workers"])


def test_a_failed_worker_loses_only_its_open_unroll(tmp_path, capsys):
    rows, source = [], functools.partial(Faulty, "exit", tmp_path / "failed")
    run = train(Auditor(num_envs=3), source, 4000, workers=3, callback=rows.append)
    assert "exited with status 7. Restart 1 of 3" in capsys.readouterr().err
    assert not run.policy.arrays["wrong"].any()
    assert sorted(run.policy.arrays["gaps"]) == [0, 0, 1]
    assert sum(row["lost_steps"] for row in rows) == 1


@pytest.mark.fault("actors outrun the learner")
def test_workers_stop_while_the_learner_is_paused():
    pool = worker_count.start(Environment(Ticker), 5, Options(workers=5), print)
    with contextlib.closing(pool):
        loop = make_loop(Auditor(), Ticker, pool, workers=5)
        loop.advance(3)
        collector, learning = loop.collector, Future()
        Timer(1, learning.set_result, [None]).start()
        collector.wait(learning)
        # A batch, and at most what all workers finish at once.
        assert 2 <= len(collector.server.unrolls) <= 6
        assert collector.totals()[1]["queue_full_share"] > 0
        loop.close()


@pytest.mark.every(3)
def test_synchronous_workers_change_no_result_and_resume_exactly():
    algo = small("ppo", num_envs=3, memory="lstm", memory_size=4, sequence_length=4)
    train(algo, Ticker, 192, out="alone", workers=0)
    train(algo, Ticker, 96, out="shared", workers=2)
    ft.resume("shared", steps=192, source=Ticker, quiet=True)
    weights = [
        {k: v for k, v in checkpoint(x).items() if ".nets." in k} for x in ("alone", "shared")
    ]
    assert_same_arrays(*weights)


@pytest.mark.every(3)
def test_a_run_of_actors_resumes_with_its_replay(capsys):
    algo = small("r2d2", num_envs=2, buffer_size=1000)
    before = train(algo, Ticker, 96, out="run", workers=2).dataset()
    after = ft.resume("run", steps=192, source=Ticker).dataset()
    assert "actors loop" in capsys.readouterr().err
    assert (len(before), len(after)) == (96, 192)
    going_on = ~(after.terminations | after.truncations)[:-1]
    np.testing.assert_array_equal(
        after.next_observations[:-1][going_on], after.observations[1:][going_on]
    )


SCRIPT = """
import functools, sys
import fulltilt as ft
from auditing import Auditor, assert_all_end
from plain_envs import Faulty, Ticker

class Own(Ticker):
    pass

source = Own if sys.argv[1] == "SIGINT" else functools.partial(Faulty, "freeze", "frozen")
algo = ft.VTrace(hidden=(4,), num_envs=2, batch_size=2)
ft.train(algo, source, steps=10**9, workers=2, out="run", log_every=200, eval_every=0,
         callback=lambda row: print("training", flush=True))
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
@pytest.mark.every(2)
@pytest.mark.fault("signals")
def test_a_script_needs_no_guard_and_leaves_nothing_behind(name, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    Path("script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as learner:
        try:
            assert learner.stdout.readline() == b"training\n"
            children = psutil.Process(learner.pid).children(recursive=True)
            mapped = [area.path for child in children for area in child.memory_maps()]
            os.killpg(learner.pid, getattr(signal, name))
            learner.communicate(timeout=60)
        finally:
            learner.kill()
    assert len(children) == 3
    assert not any(path.startswith("/dev/shm") for path in mapped)
    assert_all_end(children)
    assert ft.load("run").summary["status"] == ("interrupted" if name == "SIGINT" else "running")
