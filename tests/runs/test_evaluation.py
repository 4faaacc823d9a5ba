import forks
import gymnasium as gym
import numpy as np
import pytest
from toys import Bandit, Counter, JaxCounter, Tally, actions_of, assert_same_arrays, box, train

import fulltilt as ft
from fulltilt.runs import evaluation


def peaked():
    """Tally does best here after 20 updates."""
    return Bandit(box(1, -1, 1), lambda _, action: -abs(1000 * action[0] - 20))


def test_the_best_policy_is_kept_beside_the_latest():
    trained = train(Tally(), peaked, 50, eval_every=10, out="run")
    resumed = ft.resume("run", steps=60, source=peaked, algo=Tally(), quiet=True)
    assert ft.evaluate(resumed, peaked).mean == pytest.approx(-40)
    for run in (trained, resumed, ft.load("run", algo=Tally())):
        assert run.summary["best_steps"] == 20
        assert ft.evaluate(run.best(), peaked).mean == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "status", "steps"),
    [
        ({"stop_at_return": -1}, "reached the return", 20),
        ({"callback": lambda row: row["steps"] >= 30}, "stopped by the callback", 30),
        ({"callback": lambda row: np.greater(row["steps"], 29)}, "stopped by the callback", 30),
        ({"max_seconds": 0}, "out of time", 1),
    ],
)
def test_stopping_early(options, status, steps):
    train(Tally(), peaked, 1000, eval_every=10, out="run", **options)
    summary = ft.load("run", algo=Tally()).summary
    assert (summary["status"], summary["steps"]) == (status, steps)


@pytest.mark.fault("endless episode")
def test_an_episode_that_never_ends_is_capped(monkeypatch):
    monkeypatch.setattr(evaluation, "STEP_CAP", 70)
    run = train(Tally(), Counter, 1)
    endless = ft.evaluate(run, Counter(length=-1), episodes=2)
    assert (endless.returns, endless.capped) == ([70, 70], 2)
    assert ft.evaluate(run, Counter(length=-1), max_steps=9).mean == 9
    assert ft.evaluate(run, Counter(), max_steps=5).capped == 0
    assert ft.evaluate(run, JaxCounter(7), episodes=3).lengths == [7, 7, 7]


def test_returns_do_not_depend_on_how_many_episodes_are_played_at_once():
    run = train(Tally(), "CartPole-v1", 1)
    vector = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    results = [
        ft.evaluate(run, env, episodes=20) for env in (None, gym.make("CartPole-v1"), vector)
    ]
    assert results[0] == results[1] == results[2]
    assert results[0].std == pytest.approx(np.std(results[0].returns))
    assert ft.evaluate(run, episodes=20, seed=1).returns != results[0].returns


def test_evaluating_in_the_only_environment_leaves_training_as_it_was():
    plain, evaluated = (train(Tally(), Counter(), 30, eval_every=every) for every in (None, 7))
    assert (plain.summary["best_return"], evaluated.summary["best_return"]) == (None, 5)
    assert evaluated.dataset().checksum() == plain.dataset().checksum()


@pytest.mark.fault("normaliser")
def test_a_normaliser_is_saved_frozen_and_returns_stay_raw():
    env = Bandit(
        box(1, -1, 1), lambda seen, a: -100 * abs(seen[0] - 1000 - a[0]), box(1, 999, 1001)
    )
    settings = {"rollout_length": 128, "minibatch_size": 32, "learning_rate": 3e-3}
    algo = ft.PPO(hidden=(16,), normalise_observations=True, normalise_rewards=True, **settings)
    trained, loaded = train(algo, env, 5000, out="run"), ft.load("run")
    assert -15 < ft.evaluate(loaded, env, episodes=50).mean < -0.5
    seen = np.float32([[999.5], [1000.5]])
    assert (forks.result_of(actions_of, "run", seen) == trained.policy(seen)).all()
    assert_same_arrays(loaded.policy.arrays, trained.policy.arrays)
    assert loaded.policy.arrays["observation_moments.mean"] == pytest.approx([1000], abs=0.1)
    with pytest.raises(ft.InputError, match="no replay"):
        loaded.dataset()


@pytest.mark.parametrize(
    "observation", [np.zeros(3), np.zeros((2, 2, 2)), [0, np.nan], "up", {"x": 1}]
)
def test_the_policy_refuses_what_is_not_an_observation(observation):
    with pytest.raises(ft.InputError, match=r"takes a real observation of shape \(2,\)"):
        train(Tally(), Counter, 1).policy(observation)
