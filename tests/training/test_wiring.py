"""What a user gives reaches the run: masks, keys of `info`, schedules and none."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import shops
from toys import small, train

import fulltilt as ft
from fulltilt.cli import main, run_flags
from fulltilt.envs.environment import Environment
from fulltilt.runs.config import algorithm_to_json
from fulltilt.runs.options import Options
from fulltilt.runs.progress import Display
from fulltilt.training.request import RunRequest
from fulltilt.training.setup.context import RunContext
from fulltilt.training.setup.resolve import resolve
from fulltilt.training.trials import probes


class Turns(gym.Env):
    """Allows one action of three in turn, and pays 1 for obeying."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.arange(3) == self.count % 3

    def step(self, action):
        reward = float(self.action_masks()[action])
        self.count += 1
        return np.zeros(1, np.float32), reward, self.count == 4, False, {}


class Careless(ft.PPO):
    supports_action_masks = False


@pytest.mark.parametrize(
    ("algo", "asked", "masked", "said"),
    [
        (ft.PPO(), True, True, "masked by action_masks()"),
        (ft.PPO(), False, False, ""),
        (Careless(), True, False, "Careless ignores them"),
    ],
)
def test_masks_are_obeyed_unless_that_is_turned_off_or_cannot_be(algo, asked, masked, said, capsys):
    options = Options(action_masks=asked, workers=0, threads=1, kernels="plain", act_on="cpu")
    with RunContext(None, Display(quiet=False)) as context:
        record = resolve(context, RunRequest(algo, Turns, options)).config.to_json()
    assert record["masked"] is record["options"]["action_masks"] is masked
    assert said in capsys.readouterr().err


@pytest.mark.every(2)
def test_masks_hold_when_a_run_is_resumed_and_fine_tuned():
    train(small("ppo"), Turns, 32, out="cut")
    resumed = ft.resume("cut", steps=64, source=Turns, quiet=True)
    tuned = train(small("ppo"), Turns, 32, start_from="cut")
    for run in (resumed, tuned):
        assert {row["episode_return"] for row in run.metrics} == {4}
    assert resumed.action_probabilities([0.0], mask=[0, 1, 0]).tolist() == [0, 1, 0]


def test_the_doctor_times_only_allowed_actions(capsys):
    rewards = []

    def watched():
        return gym.wrappers.TransformReward(Turns(), lambda x: rewards.append(x) or x)

    probes.environment(Environment(watched), ft.PPO())
    assert (set(rewards), capsys.readouterr().err) == ({1}, "")


def test_a_folder_from_before_masks_goes_on_without_them():
    run = ft.load(Path(__file__).parents[1] / "released" / "format-1" / "ppo")
    assert not (run._config.task.masked or run._config.options.action_masks)


def test_a_key_of_info_reaches_every_record(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source, rows = f"{shops.write()}:Inventory", []
    given = {"env_kwargs": {"capacity": 4}, "info_keys": ["fill_rate"], "callback": rows.append}
    run = ft.train(small("ppo"), source, steps=16, out="run", eval_episodes=1, **given)
    for row in (rows[-1], run.metrics[-1], ft.load("run").metrics[-1]):
        assert row["info/fill_rate"] == row["eval_info/fill_rate"] == 3 / 4
    assert "fill_rate 0.75" in capsys.readouterr().err
    assert b"eval_info/fill_rate" in next(Path("run").glob("events.*")).read_bytes()

    changed = ft.evaluate(run, env_kwargs={"days": 2}, episodes=2)
    assert changed.info == {"fill_rate": [0.5, 0.5]}
    assert ft.evaluate(run, info_keys=[], episodes=1).info == {}
    assert main(["eval", "run", "--env", source, "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["info"] == {"fill_rate": [0.75]}


def test_schedules_and_none_are_typed_and_recorded_as_text():
    words = "ppo CartPole-v1 --learning-rate linear:1e-3:0 --minibatch-size none"
    words = [*words.split(), "--sweep", "clip=0.1,cosine:0.3:0.1", "target-kl=none,0.02"]
    given = run_flags.parse(run_flags.parser_for("train", words), words)
    recorded = json.loads(json.dumps(algorithm_to_json(given["algo"])))["settings"]
    assert (recorded["learning_rate"], recorded["minibatch_size"]) == ("linear:0.001:0", None)
    assert given["over"] == {"clip": [0.1, "cosine:0.3:0.1"], "target_kl": [None, 0.02]}


@pytest.mark.every(8)
def test_a_vectorised_sweep_keeps_a_schedule_apart_from_its_first_value(capsys):
    rates = {"learning_rate": [0.01, ft.Schedule(0.01, 0)]}
    given = {"steps": 64, "eval_every": 0, "vectorise": True}
    group = ft.sweep(small("ppo"), "CartPole-v1", over=rates, out="runs", **given)
    assert "vectorised in 2 programs" in capsys.readouterr().err
    constant, falling = (run.metrics[-1]["learning_rate"] for run in group.runs().values())
    assert constant == pytest.approx(0.01)
    assert falling < 0.005
    assert group.ranking("learning_rate")[1].settings == {"learning_rate": "linear:0.01:0"}
