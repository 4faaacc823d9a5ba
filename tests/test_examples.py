import runpy
import shutil
import sys
from pathlib import Path

import cost_aware_dqn
import numpy as np
import onnxruntime
import optuna
import pytest
from gymnasium import spaces
from munchausen import MunchausenDQN
from toys import Bandit, assert_same_arrays, checkpoint, train

import fulltilt as ft
from fulltilt.cli import main

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.every(4)
def test_a_jax_environment_of_ones_own():
    # Standing still earns about -30, and the straight way about -1.3.
    assert runpy.run_path(f"{EXAMPLES}/own_jax_env.py")["result"].mean > -2.5


@pytest.mark.learns
def test_a_sampler_an_info_key_optax_and_batch_statistics_learn_and_resume_exactly():
    algo, machine = cost_aware_dqn.CostAwareDQN(), cost_aware_dqn.Machine
    rows = []
    whole = train(algo, machine, 2_000, out="whole", log_every=500, callback=rows.append)
    assert whole.policy([[100], [600], [950]]).tolist() == [1, 1, 0]
    saved = checkpoint("whole")
    assert saved["learner.state.q.statistics.mean"] == pytest.approx([520], abs=60)
    # A costly step is drawn four times as often as another.
    costly = saved["replay.rows.next_info.cost"].mean()
    assert rows[-1]["batch_cost"] == pytest.approx(4 * costly / (1 + 3 * costly), rel=0.25)

    stop = {"log_every": 111, "callback": lambda row: row["steps"] >= 777}
    assert train(algo, machine, 2_000, out="parts", **stop).summary["steps"] == 777
    ft.resume("parts", source=machine, algo=type(algo), quiet=True)
    kept = ("learner.state", "replay")
    assert_same_arrays(
        *(
            {k: x for k, x in checkpoint(run).items() if k.startswith(kept)}
            for run in ("whole", "parts")
        )
    )


@pytest.mark.every(4)
def test_learning_from_a_log():
    result = runpy.run_path(f"{EXAMPLES}/learn_from_a_log.py")
    assert result["cold"] > 2.5
    assert result["warm"] < 1


@pytest.mark.learns
@pytest.mark.every(8)
def test_a_transformer_as_encoder_learns_loads_and_exports():
    result = runpy.run_path(f"{EXAMPLES}/transformer_encoder.py")
    assert result["recalled"] == 1
    histories, algo = result["histories"].astype("float32"), result["algo"]
    ft.export(result["run"], "policy.onnx")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": histories})
    assert (actions == (histories[:, 0, 0] > 0)).all()

    saved = ft.train(algo, result["data"], steps=1, out="run")
    with pytest.raises(ft.InputError, match="its own encoder"):
        ft.load("run")
    assert (ft.load("run", algo=algo).q_values(histories) == saved.q_values(histories)).all()


def test_cue_recall_pays_for_the_cue_after_eight_blank_steps():
    env = runpy.run_path(f"{EXAMPLES}/cue_recall.py")["CueRecall"]()
    for mistake in (0, 1):
        cue = env.reset(seed=3)[0].argmax()
        lights, rewards, ends, *_ = zip(*(env.step(cue ^ mistake) for _ in range(10)), strict=True)
        assert [x.tolist() for x in lights[:9]] == [[0] * 5] * 8 + [[0, 0, 0, 0, 1]]
        assert (rewards, ends) == ((0,) * 9 + (1 - mistake,), (False,) * 9 + (True,))


@pytest.mark.every(4)
def test_a_gymnasium_environment_of_ones_own():
    assert runpy.run_path(f"{EXAMPLES}/own_gym_env.py")["inflow"] == pytest.approx(15, abs=1.5)


def test_munchausen_dqn_reaches_the_values_worked_by_hand():
    # The worse action's log policy is clipped at -1, and the better one's is 0.
    env = Bandit(spaces.Discrete(2), lambda _, action: 2.0 * action)
    algo = MunchausenDQN(hidden=(8,), learning_starts=100, learning_rate=0.01, epsilon=0.5)
    arrays = train(algo, env, 1500).policy.arrays
    hidden = np.maximum(arrays["hidden.0.weight"][0] + arrays["hidden.0.bias"], 0)
    assert arrays["head.weight"] @ hidden + arrays["head.bias"] == pytest.approx(
        [-0.9, 2], abs=0.02
    )


@pytest.mark.every(4)
def test_an_algorithm_of_ones_own_on_the_command_line(capsys, monkeypatch):
    shutil.copy(EXAMPLES / "munchausen.py", "mine.py")
    monkeypatch.setattr(sys, "path", [*sys.path])
    own = "mine:MunchausenDQN"
    assert (
        main(f"train {own} CartPole-v1 --steps 8 --hidden 4 --eval-every 0 --out run".split()) == 0
    )
    assert main(["resume", "run", "--steps", "9"]) == 2
    assert "--algo module:Class" in capsys.readouterr().err
    assert (
        main(["eval", "run", "--algo", "mine:State"])
        == main(["eval", "run", "--algo", "no:X"])
        == 2
    )
    assert main(["resume", "run", "--steps", "9", "--algo", own]) == 0
    assert main(["eval", "run", "--algo", own]) == 0
    assert ft.load("run", algo=MunchausenDQN).algo.hidden == (4,)
    ft.resume("run", steps=10, algo=MunchausenDQN(hidden=(4,), alpha=0.5), quiet=True)
    assert "alpha was 0.9 and is now 0.5" in capsys.readouterr().err


@pytest.mark.learns
@pytest.mark.every(4)
def test_optuna_prunes_through_the_callback():
    example = runpy.run_path(f"{EXAMPLES}/tune_with_optuna.py")
    first = example["study"].trials[0]
    assert first.state.name == "COMPLETE"
    assert len(first.intermediate_values) == 4
    # CartPole pays 500 at most, so this prunes at the first evaluation, whatever was learned.
    strict = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=501))
    strict.enqueue_trial(first.params)
    strict.optimize(example["objective"], n_trials=1)
    (pruned,) = strict.trials
    assert (pruned.state.name, len(pruned.intermediate_values)) == ("PRUNED", 1)


@pytest.mark.every(4)
def test_weights_and_biases_is_given_each_row(monkeypatch):
    # So it starts no service, and keeps the last of each value.
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    names = runpy.run_path(f"{EXAMPLES}/log_to_wandb.py")
    assert names["tracked"].summary["steps"] == names["run"].summary["steps"]
