"""Several devices. XLA simulates them, which it can be told to only as a process starts."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from plain_envs import Ticker
from toys import Counter, Tally, train

import fulltilt as ft
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.runs.options import Options
from fulltilt.system import backend
from fulltilt.training.autotune import placement

SCRIPT = """
import json, sys
import haste
import numpy as np
import fulltilt as ft
from plain_envs import Ticker
from toys import make_loop, small, train

haste.compile_for()
log = ft.Dataset.from_arrays(
    observations=np.eye(9), actions=np.eye(9), rewards=np.ones(9), terminations=np.zeros(9)
)
cases = {
    "td3bc": (small("td3bc"), log, (1, 2, 4)),
    "ppo": (small("ppo"), "CartPole-v1", (1, 4)),
    "r2d2": (small("r2d2", learning_starts=0), Ticker, (1, 4)),
    "cadm": (small("cadm", context=False), "VariedPendulum-v0", (1, 4)),
}
found = {}
for name, (algo, source, counts) in list(cases.items())[: int(sys.argv[1])]:
    for count in counts:
        loop = make_loop(algo, source, devices=count)
        before = loop.policy()
        loop.advance(3)
        moved = np.concatenate([np.ravel(x - before[k]) for k, x in loop.policy().items()])
        learning = loop.compiled_block.compiled
        summed = "all-reduce" in learning.as_text()
        found.setdefault(name, []).append((moved.tolist(), summed))
        loop.close()
placed = {"workers": 2, "devices": 3, "inference_device": True}
train(small("vtrace"), Ticker, 64, out="run", quiet=False, **placed)
print(json.dumps(found))
"""


@pytest.mark.fault("another device")
@pytest.mark.every(2)
def test_several_devices_give_the_update_of_one_and_their_run_goes_on_with_one(thorough):
    flags = {"JAX_NUM_CPU_DEVICES": "4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-c", SCRIPT, "4" if thorough else "1"]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, ((alone, summed), *shared) in json.loads(done.stdout.splitlines()[-1]).items():
        assert not summed
        assert np.abs(alone).max() > 1e-4
        for moved, summed in shared:
            assert summed, name
            np.testing.assert_allclose(moved, alone, atol=2e-6, err_msg=name)
    assert "shared by 3 devices (cpu), and a device for inference" in done.stderr
    resumed = ft.resume("run", steps=128, source=Ticker, quiet=True)
    assert resumed.summary["steps"] == 128


@pytest.mark.parametrize(
    ("given", "actors", "small", "chosen", "why"),
    [
        ({}, False, False, (4, False), ""),
        ({}, True, False, (3, True), ""),
        ({"inference_device": False}, True, False, (4, False), ""),
        ({}, True, True, (1, False), "3 of 4, because an update this small"),
        ({"devices": 2}, False, False, (2, False), "2 of 4, because devices is set"),
    ],
)
def test_no_device_is_idle_without_a_reason(given, actors, small, chosen, why, monkeypatch):
    monkeypatch.setattr(backend, "find_devices", lambda name: range(4))
    schedule = UpdateSchedule(ft.VTrace().plan(), False, actors)
    settled, note = placement.choose(Options(**given), schedule, small=small)
    assert tuple(settled.values()) == chosen
    assert why in note if why else not note


def test_more_devices_than_there_are_is_refused():
    with pytest.raises(ft.InputError, match="asks for 99 devices"):
        train(Tally(), Counter, 10, devices=99)
