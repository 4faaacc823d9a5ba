"""Whole runs of the algorithms that plan."""

import json
import runpy
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from toys import small, train

import fulltilt as ft
from fulltilt.cli import main
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.viz import context_plot

runpy.run_path(str(Path(__file__).parents[2] / "examples" / "hidden_motor.py"))
MOTOR = {"hidden": (16, 16), "encoder_hidden": (32,), "context_steps": 2}
MOTOR |= {"members": 1, "horizon": 2, "candidates": 30, "elites": 3, "future": 2}
MOTOR |= {"iterations": 3, "updates_per_iteration": 300, "batch_size": 32, "learning_rate": 5e-3}
MOTOR |= {"buffer_size": 600}


@pytest.mark.parametrize(
    "algo",
    [ft.RIA(**MOTOR), ft.CaDM(**MOTOR), ft.TMCL(**MOTOR, heads=2, shared_iterations=1)],
    ids=["ria", "cadm", "tmcl"],
)
@pytest.mark.every(6)
def test_context_finds_out_which_way_the_motor_is_wired(algo):
    # Knowing the wiring earns -1.5, a wrong first step -5, and standing still -20.
    result = ft.evaluate(train(algo, "HiddenMotor-v0", None))
    assert min(result.mean, *result.test_sets) > -8
    assert result.prediction_error < result.swapped_prediction_error / 3


@pytest.mark.every(6)
def test_with_no_context_the_wiring_stays_hidden():
    result = ft.evaluate(train(ft.CaDM(**MOTOR, context=False), "HiddenMotor-v0", None))
    assert result.mean < -12
    assert result.prediction_error == result.swapped_prediction_error


@pytest.mark.every(6)
def test_the_commands_report_test_sets_and_draw_contexts(capsys):
    train(small("ria"), "HiddenMotor-v0", 32, out="run")
    assert main(["eval", "run", "--episodes=2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert len(result["test_sets"]) == len(result["test_prediction_errors"]) == 1
    assert main(["plot", "run"]) == 0
    found = context_plot.of_run(Path("run"), None)
    assert set(found.parameters["gain"][found.tested]) == {-1.5, 1.5}
    assert set(found.parameters["gain"][~found.tested]) == {-1, 1}

    with pytest.raises(ft.InputError, match=r"ft\.load\(path, env="):
        ft.load("run").actor().step([1.0], 0)
    assert abs(ft.load("run", env="HiddenMotor-v0").actor().step([1.0], 0)) <= 1
    with pytest.raises(ft.InputError, match="searches for each action"):
        ft.export("run", "policy.onnx")


@pytest.mark.every(6)
def test_a_growing_buffer_compiles_nothing(caplog):
    rows = []

    def note(row):
        rows.append(row["updates"])
        jax.config.update("jax_log_compiles", len(rows) < 4)

    algo = small("cadm", updates_per_iteration=0, epochs=2, future=1)
    train(algo, "VariedPendulum-v0", 64, callback=note, log_every=16)
    assert rows == [4, 12, 24, 40]
    assert "Compiling" not in caplog.text


def test_the_paper_preset_has_the_papers_length():
    plan = ft.RIA.preset("paper").plan()
    assert plan.steps == 40_000
    # The released code drops 1% of the rows, and makes 514,500.
    assert UpdateSchedule(plan, False).updates_after(20) == 525_000


@pytest.mark.parametrize(
    "env", [x for x in gym.registry if "robots" in str(gym.spec(x).entry_point)]
)
@pytest.mark.every(6)
def test_a_robot_is_planned_for(env):
    algo = small("cadm", context=False, members=1, num_envs=1, rollout_length=4, hidden=(4,))
    rows = []
    train(algo, env, 8, callback=rows.append)
    assert np.isfinite(rows[-1]["forward_loss"])


def test_a_dataset_is_refused():
    ones = np.ones((4, 1))
    data = ft.Dataset.from_arrays(
        observations=ones, actions=ones, rewards=np.ones(4), terminations=np.ones(4)
    )
    with pytest.raises(ft.InputError, match="cannot learn from a dataset"):
        ft.train(ft.RIA(), data)
