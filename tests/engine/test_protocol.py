"""What an algorithm is shown, and when."""

import threading

import jax
import numpy as np
import pytest
from toys import SMALL, Bandit, Counter, JaxCounter, Tally, Witness, box, train

import fulltilt as ft

LOOPS = pytest.mark.parametrize("source", [Counter, JaxCounter], ids=["stepped", "fused"])


@LOOPS
def test_memory_extras_and_two_kinds_of_stage(source):
    run = train(Witness(), source, 16)
    state = run.policy.arrays
    # The second rollout of episodes that are five steps long.
    expected = {
        "count": [4, 0, 1, 2],
        "first": [0, 1, 0, 0],
        "last_reward": [1, 0, 1, 1],
        "memory": [3, 4, 0, 1],
        "extras": [8, 0, 2, 4],
        "elapsed": [8, 10, 12, 14],
    }
    for name, column in expected.items():
        assert state[f"seen.{name}"].T.tolist() == [column, column], name
    assert state["seen.env_index"].tolist() == [[0, 1]] * 4
    assert state["updates_before_rollout"] == run.summary["updates"] == 16

    actor, seen = run.actor(), np.zeros(2)
    assert [actor.step(seen, 2.0)[0] for _ in range(3)] == pytest.approx([0, 0.2, 0.4])
    actor.reset()
    assert actor.step(seen, 2.0) == 0
    with pytest.raises(ft.InputError, match=r"run\.actor"):
        run.policy(seen)


@LOOPS
@pytest.mark.parametrize(
    ("settings", "steps", "updates"),
    [
        ({"updates_per_step": 0.3, "learning_starts": 10}, 50, 12),
        ({"updates_per_step": 2, "num_envs": 3, "rollout_length": 4}, 60, 120),
        ({"rollout_length": 10, "early": True}, 50, 40),
    ],
)
def test_updates_are_counted_for_each_step_of_any_environment(source, settings, steps, updates):
    run = train(Tally(**settings), source, 50)
    assert (run.summary["steps"], run.summary["updates"]) == (steps, updates)
    assert run.policy.arrays["updates"] == updates


@pytest.mark.parametrize(
    ("source", "lag", "most"),
    [(JaxCounter, None, 0), (Counter, 0, 0), (Counter, 9, 9), (Counter, None, 63)],
)
def test_the_policy_trails_by_no_more_than_the_lag(source, lag, most):
    actions = train(Tally(), source, 200, lag=lag, log_every=13).dataset().actions[:, 0]
    behind = np.arange(200) - np.round(1000 * actions)
    assert (behind.min(), behind.max()) == (0, most)


def test_an_early_stage_runs_while_the_rollout_is_collected_and_never_sees_it():
    meeting, newest = threading.Barrier(2, timeout=20), []

    class Meeting(Counter):
        def step(self, action):
            if self.count in (4, 8):
                meeting.wait()
            return super().step(action)

    class Early(Tally):
        def update(self, state, batch, key):
            jax.debug.callback(
                lambda x: (newest.append(x.max()), meeting.wait()), batch.observation
            )
            return state, {}

    train(Early(rollout_length=4, updates_per_step=0.25, early=True), Meeting(99), 12, lag=0)
    assert len(newest) == 2
    assert newest[0] < 4
    assert newest[1] < 8


def test_a_lag_shorter_than_one_round_of_updates_is_refused():
    with pytest.raises(ft.InputError, match="Use 0 to act and learn in turn, or at least 8"):
        train(Tally(rollout_length=8), Counter, 10, lag=3)


def test_warm_up_actions_are_uniform_within_the_bounds():
    algo = ft.TD3(**{**SMALL, "learning_starts": 900, "buffer_size": 1000}, exploration_noise=0)
    actions = train(algo, Bandit(box(2, 10, 30), lambda *_: 0), 910).dataset().actions
    quartiles = np.quantile(actions[:900], [0, 0.25, 0.5, 0.75, 1], axis=0)
    np.testing.assert_allclose(quartiles.T, [[10, 15, 20, 25, 30]] * 2, atol=1.2)
    assert np.ptp(actions[900:], axis=0).max() < 0.1
