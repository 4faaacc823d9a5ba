"""Whole diagnoses, of causes so plain that no load on the machine can hide them."""

import dataclasses
import functools
import json
import shlex
from pathlib import Path

import gymnasium as gym
import jax
import pytest
from plain_envs import Ticker
from toys import small, train

import fulltilt as ft
from fulltilt.cli import main
from fulltilt.system import backend


class Recompiling(Ticker):
    def step(self, action):
        jax.jit(lambda x: x + 1)(0.0)
        return super().step(action)


def test_a_waiting_environment_is_named_and_the_remedy_can_be_pasted(capsys, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Slow-v0", functools.partial(Ticker, 0.04))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    flags = "--hidden 8 --num-envs 4 --rollout-length 4 --minibatch-size 8 --epochs 1 --workers 0"
    assert main(f"doctor ppo Slow-v0 {flags} --eval-every 0 --seconds 4".split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].startswith("Bottleneck: environment. The environment mostly waits")
    gain, *command = shlex.split(lines[lines.index("Faster, and learns the same:") + 1])
    assert float(gain.removesuffix("x")) > 1
    kept = flags.removesuffix(" --workers 0")
    assert " ".join(command) == f"fulltilt train ppo Slow-v0 {kept} --eval-every 0 --workers 4"
    assert not list(Path().iterdir())


@pytest.mark.every(2)
def test_a_replay_that_would_not_fit_is_forecast_without_being_made(monkeypatch):
    monkeypatch.setattr(backend, "available_bytes", lambda _: 2_000_000_000)
    found = ft.doctor(small("ddpg", buffer_size=2**31 - 1), "Pendulum-v1", seconds=1, quiet=True)
    assert found.peak_memory_bytes > 2**31 * 4 * (3 + 1 + 1 + 3)
    assert sum(found.shares.values()) == pytest.approx(1)
    assert min(found.shares[name] for name in ("learner", "environment", "evaluation")) > 0
    assert json.loads(json.dumps(dataclasses.asdict(found)))["status"] == "refused"
    assert [(x.flags[0], x.changes_learning) for x in found.advice] == [("--buffer-size", True)]


def test_a_run_is_explained_from_its_records_while_it_goes_and_after(capsys):
    during = []

    def look(row):
        if row["steps"] == 30:
            during.append(ft.doctor("run"))

    options = {"log_every": 10, "checkpoint_seconds": 0, "callback": look, "quiet": False}
    run = train(small("dqn"), Recompiling, 40, out="run", **options)
    assert capsys.readouterr().err.splitlines()[-1].startswith("Time: compile ")
    assert run.summary["time_details"]["recompiles"] == 40
    assert (during[0].status, during[0].steps) == ("running", 40)
    assert during[0].cores

    assert main(["doctor", "run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["status"] == "finished"
    assert found["seconds"] == pytest.approx(run.summary["wall_seconds"], rel=0.01)
    assert any("Compiling in the middle" in text for text in found["findings"])

    # A summary from before the details were kept.
    summary = Path("run/summary.json")
    summary.write_text(json.dumps({k: v for k, v in run.summary.items() if k != "time_details"}))
    assert main(["doctor", "run"]) == 0
    assert "Bottleneck" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("nowhere", "nowhere"),
        ("sac", "SOURCE"),
        ("td3 CartPole-v1", "continuous"),
        ("sac Pendulum-v1 --seconds 0", "seconds"),
    ],
)
def test_bad_input(line, said, capsys):
    assert main(["doctor", *line.split()]) == 2
    assert said in capsys.readouterr().err
