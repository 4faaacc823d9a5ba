"""The return's bounds, the recommended interval, and the ways to choose among a run's policies."""

import json
from pathlib import Path

import numpy as np
import pytest

import fulltilt as ft
from fulltilt.cli import main
from fulltilt.ope import reliability, verdict
from fulltilt.ope.importance_sampling import Resampled
from fulltilt.ope.results import Estimate
from fulltilt.ope.returns import Return
from fulltilt.runs import decline


def log_of(rewards, length, *, terminates):
    ends = np.arange(len(rewards)) % length == length - 1
    return ft.Dataset.from_arrays(
        observations=np.zeros((len(rewards), 1)),
        next_observations=np.zeros((len(rewards), 1)),
        actions=np.zeros(len(rewards), int),
        rewards=rewards,
        terminations=ends & terminates,
        truncations=ends,
    )


def test_an_outcome_is_bounded_by_itself_and_keeps_its_time():
    found = Return.of(log_of([0, 0, 1, 0, 0, -1], 3, terminates=True), 0.9, None)
    assert (found.horizon, found.keeps_time, found.bounds(3)) == (3, True, (-1, 1))


def test_rewards_on_every_step_are_bounded_by_their_discounted_sum():
    data = log_of([-1, -2, -3, -4], 2, terminates=False)
    assert Return.of(data, 0.5, None).bounds(2) == (-6, -1.5)
    assert Return.of(data, 0.5, 0).bounds(0) == (-8, -2)


@pytest.mark.parametrize(
    ("doubtful", "model", "expected", "is_trusted"),
    [
        ([], (5, 4, 6), (3, 2, 4), True),
        (["doubly_robust"], (5, 4, 6), (4, 1, 6), True),
        (["doubly_robust", "fqe"], (5, 4, 6), (5, 4, 6), True),
        (["doubly_robust"], (9, 8, 10), (6, 1, 10), False),
        (["doubly_robust", "fqe", "model_based"], (5, 4, 6), (4, 1, 6), False),
    ],
)
def test_the_recommended_interval(doubtful, model, expected, is_trusted):
    estimates = {"fqe": (3, 1, 5), "model_based": model, "doubly_robust": (3, 2, 4)}
    found = verdict.recommend(
        {"doubly_robust": Resampled(3, np.repeat([2.0, 4], 100))},
        {name: Estimate(*x) for name, x in estimates.items()},
        dict.fromkeys(doubtful, ("a doubt",)),
        Resampled(1, np.ones(200)),
        logged_deviation=2,
        has_probabilities=True,
    )
    assert (found.estimate, not found.doubts) == (Estimate(*expected), is_trusted)
    assert found.improvement == Estimate(*(x - 1 for x in expected))


def test_rewards_that_the_policy_would_not_have_earned_do_not_count():
    data = log_of(np.arange(100) < 40, 1, terminates=True)
    assert reliability._effective_rewards(data, None) == pytest.approx(40)
    assert reliability._effective_rewards(data, 2.0 * (np.arange(100) >= 37)) == pytest.approx(3)


@pytest.mark.parametrize(
    ("last", "deviation", "warns"), [(110, 5, True), (450, 5, False), (300, 300, False)]
)
def test_a_last_policy_far_below_the_best_is_warned_of(last, deviation, warns):
    rows = [
        {"steps": steps, "eval_return": value, "eval_return_std": deviation}
        for steps, value in enumerate([20, 500, last])
    ]
    assert bool(decline.warning(rows)) == warns


@pytest.mark.learns
@pytest.mark.every(8)
def test_a_raw_table_goes_to_a_judged_model_by_commands_alone(capsys):
    random, lines = np.random.default_rng(0), ["patient_id,step,ward,action,outcome"]
    for patient in range(600):
        wards, doses = random.integers(2, size=(2, 2))
        outcome = "lived" if (wards == doses).all() else "died"
        lines += [f"{patient},{t},{'ab'[wards[t]]}x,{doses[t]},{outcome * t}" for t in (1, 0)]
    Path("log.csv").write_text("\n".join(lines))
    reading = ["--reward", "outcome == 'lived'", "--observation-columns", "ward"]
    flags = "--validation 0.5 --steps 600 --eval-every 300 --keep-policies --history 2 --out run"
    flags += " --hidden 16 --learning-rate 0.01 --tau 0.1 --gamma 1"
    assert main(["train", "cql", "log.csv", *reading, *flags.split()]) == 0
    assert list(ft.load("run").checkpoints()) == [300, 600]
    capsys.readouterr()
    judging = "ope run log.csv --held-out --checkpoints --json --plot ope.png"
    assert main(judging.split()) == 0
    first, last = json.loads(capsys.readouterr().out)["runs"]
    assert (first["run"], last["episodes"]) == ("run at step 300", 300)
    assert last["action_match"] == pytest.approx(0.5, abs=0.07)
    assert last["logged_return"] == pytest.approx(0.25, abs=0.07)
    assert last["improvement"]["low"] > 0.2
    assert main(["export", "run", "--at-step", "300"]) == 0
    assert main(["inspect", "log.csv", *reading, "--plot", "log.png"]) == 0
    assert all(Path(name).stat().st_size for name in ("ope.png", "log.png", "run/policy.onnx"))
