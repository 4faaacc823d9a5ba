"""What each agent learns from, and is scored by, worked by hand."""

import functools

import numpy as np
import pytest
from agent_envs import Shifts, Signal, Sticks
from toys import small, train

import fulltilt as ft


def episodes_in(run):
    """The distinct whole episodes in replay: (observations, next ones, rewards, how it ended)."""
    data, found, start = run.dataset(), set(), 0
    for end in np.flatnonzero(data.terminations | data.truncations) + 1:
        rows = slice(start, end)
        seen = (
            tuple(np.ravel(x[rows]).tolist()) for x in (data.observations, data.next_observations)
        )
        found.add((*seen, tuple(data.rewards[rows].tolist()), bool(data.terminations[end - 1])))
        start = end
    return found


def test_an_agent_that_leaves_early_and_one_that_joins_late():
    rows = []
    run = train(
        small("dqn", buffer_size=400), Shifts, 320, callback=rows.append, info_keys=["time"]
    )
    whole = {
        # The early one terminates, and is paid nothing after.
        ((0, 0, 0, 1), (0, 1, 0, 2), (1, 2), True),
        ((1, 0, 1, 1, 1, 2, 1, 3), (1, 1, 1, 2, 1, 3, 1, 4), (10, 20, 30, 40), False),
        # What the late one gets for joining follows no action of its own.
        ((2, 2, 2, 3), (2, 3, 2, 4), (300, 400), False),
    }
    found = episodes_in(run)
    assert found >= whole
    # Replay may end in the middle of an episode.
    assert all(any(x[2] == y[2][: len(x[2])] for y in whole) for x in found)
    mean = (3 + 100 + 705) / 3
    last = next(row for row in reversed(rows) if "episode_return" in row)
    assert (last["episode_return"], last["episode_length"], last["info/time"]) == pytest.approx(
        (mean, 4, 4)
    )
    assert ft.evaluate(run, episodes=2).returns == pytest.approx([mean] * 2)
    assert ft.evaluate(run, episodes=1, agent="late").mean == 705
    assert ft.evaluate(run, episodes=3, opponent="random").returns == [3, 100, 705]


def test_the_loser_of_a_game_learns_of_its_loss():
    forced = functools.partial(Sticks, sticks=5, most=1)
    run = train(small("dqn", buffer_size=400), forced, 200, self_play=0)
    winner, loser = ((5, 3, 1), (3, 1, 0), (0, 0, 1), True), ((4, 2), (2, 0), (0, -1), True)
    assert {x for x in episodes_in(run) if x[-1]} == {winner, loser}
    assert ft.evaluate(run, episodes=2, opponent="random").returns == [1, -1]
    assert ft.evaluate(run, episodes=2, opponent=run, agent="player_1").returns == [-1, -1]
    assert ft.evaluate(run, episodes=1).mean == 0


@pytest.mark.learns
@pytest.mark.every(3)
def test_values_are_discounted_by_an_agents_own_turns():
    algo = small("dqn", gamma=0.5, learning_rate=0.01, target_period=20, batch_size=32)
    run = train(algo, functools.partial(Sticks, sticks=5, most=1), 3000)
    values = run.q_values(np.array([5, 4, 3, 2, 1]), np.zeros(5, int))
    np.testing.assert_allclose(values, [0.25, -0.5, 0.5, -1, 1], atol=0.05)


QUICK = {"hidden": (16,), "learning_rate": 0.01, "num_envs": 8}
ON_POLICY = QUICK | {"rollout_length": 16, "minibatch_size": 64, "epochs": 4}


@pytest.mark.learns
@pytest.mark.every(6)
@pytest.mark.parametrize(
    "algo",
    [
        ft.PPO(**ON_POLICY),
        ft.MAPPO(**ON_POLICY),
        ft.DQN(**QUICK, learning_starts=200, target_period=50),
        ft.Rainbow(**QUICK, learning_starts=200, target_period=50, buffer_size=5000),
        ft.SAC(**QUICK, learning_starts=200, batch_size=32),
        ft.VTrace(**QUICK, batch_size=8, rollout_length=5),
        ft.R2D2(**QUICK, learning_starts=200, memory_size=8, rollout_length=5, burn_in=2),
    ],
    ids=lambda algo: type(algo).__name__,
)
@pytest.mark.parametrize("env", [Sticks, Signal])
def test_each_algorithm_finds_the_known_answer(algo, env):
    run = train(algo, env, 6000)
    if env is Sticks:
        assert ft.evaluate(run, opponent="random", agent="player_0", episodes=20).mean == 1
    else:
        found = ft.evaluate(run, episodes=20)
        assert (found.mean, found.groups) == (2, {"caller": 4, "walker": 1})
